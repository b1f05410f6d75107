"""What each release stored still opens, whole. `tests/stored/make.py` wrote each directory."""

import importlib.metadata
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import cutline
from cutline import CutlineError

STORED_DIRECTORIES = sorted(path for path in (Path(__file__).parents[1] / "stored").glob("v*"))


@pytest.fixture(params=STORED_DIRECTORIES, ids=lambda path: path.name)
def recorded_outputs(request, tmp_path, monkeypatch):
    """The outputs of the release that wrote the directory, which becomes the working directory."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_bytes())


def test_models_give_the_recorded_outputs(recorded_outputs):
    cards = sorted(Path("cards").glob("*.jpg"))
    for name, options in (("model", {}), ("model", {"precision": "float"}), ("export", {})):
        assert (
            cutline.load(name, device="cpu", **options).caption(cards)
            == recorded_outputs["captions"]
        )
    for name in ("head", "pixels"):
        assert [
            entry.label for entry in cutline.classify.load(name).predict(cards)
        ] == recorded_outputs[name]
    rows = cutline.complexity.predict("cards", "complexity").predictions
    assert [row["distinct_regions"] for row in rows] == pytest.approx(
        recorded_outputs["counts"], rel=0.02
    )
    assert cutline.evaluate("model", "cards", split="train").scores == pytest.approx(
        recorded_outputs["scores"]
    )


@pytest.mark.parametrize("name", ["ocr", "erasure"])
def test_model_variants_give_the_recorded_outputs(recorded_outputs, name):
    expected = json.loads(Path("variants.json").read_bytes())[name]
    images = sorted(Path().glob("named-*.jpg"))
    rapidocr = importlib.metadata.distribution("rapidocr")
    for graph, kind in (("line-finder", "det"), ("line-reader", "rec")) if name == "ocr" else ():
        source = rapidocr.locate_file(f"rapidocr/models/PP-OCRv6_{kind}_small.onnx")
        shutil.copyfile(source, f"ocr/{graph}.onnx")
    captions = cutline.load(name, device="cpu", precision="float").caption(images)
    assert captions == expected["captions"]
    confidences = [caption.confidence for caption in captions]
    assert confidences == pytest.approx(expected["confidences"], abs=0.01)
    # The embeddings come from the torch weights, and the captions from the ONNX graphs.
    vectors = cutline.embed(images, name, device="cpu").vectors
    np.testing.assert_allclose(vectors, expected["embeddings"], atol=0.05)


@pytest.mark.parametrize("directory", STORED_DIRECTORIES[1:], ids=lambda path: path.name)
@pytest.mark.parametrize("precision", ["int8", "float"])
def test_other_kinds_give_the_recorded_outputs(directory, precision):
    """Format 1 had only compact models."""
    for kind, expected in json.loads((directory / "kinds.json").read_bytes()).items():
        model = cutline.load(directory / kind, device="cpu", precision=precision)
        captions = model.caption(sorted(directory.glob("cards/*.jpg")))
        # In int8, another CPU's rounding can break a near tie.
        assert np.mean(np.array(captions) == expected) >= (1 if precision == "float" else 0.8)


def test_model_with_columns_gives_the_recorded_outputs():
    directory = Path(__file__).parents[1] / "stored" / "v2"
    model = cutline.load(directory / "columns", device="cpu", precision="float")
    assert model.directory.config.has_reranker
    captions = model.caption(
        sorted(directory.glob("cards/*.jpg")), columns={"owner": "Ana", "label": "Tide"}
    )
    recorded = json.loads((directory / "columns.json").read_bytes())
    for caption, (text, *numbers, reasons) in zip(captions, recorded, strict=True):
        assert (caption, list(caption.review_reasons)) == (text, reasons)
        assert [caption.confidence, caption.error_probability] == pytest.approx(numbers, abs=0.01)


def test_classifier_of_scans_gives_the_recorded_outputs():
    directory = Path(__file__).parents[1] / "stored" / "v2"
    classifier = cutline.classify.load(directory / "scans")
    predictions = classifier.predict(sorted(directory.glob("photo-*.jpg")))
    assert [[row.top_class, pytest.approx(row.confidence, abs=0.03)] for row in predictions] == (
        json.loads((directory / "scans.json").read_bytes())
    )


def test_answers_still_belong_to_their_questions(recorded_outputs):
    files = ["captions.jsonl", "other.jsonl"]
    summary = cutline.review(
        "cards", files, answers="answers.jsonl", summary=True, output="corrected"
    )
    assert "A corrected card." in Path("corrected/metadata.jsonl").read_text("utf-8")
    assert (summary.raters, summary.corrected, summary.other_answers) == (["script"], 1, 0)
    assert None not in (summary.ratings, summary.comparisons)


def test_interrupted_runs_resume(recorded_outputs):
    run = cutline.train("cards", "stopped", recipe="recipe.toml", resume=True, device="cpu")
    assert run.history[: len(recorded_outputs["history"])] == recorded_outputs["history"]
    assert len(run.history) > len(recorded_outputs["history"])
    options = {"recipe": "recipe.toml", "search": ["rate=1e-3..1e-2"], "device": "cpu"}
    tuned = cutline.tune("cards", "tuned", trials=2, resume=True, **options)
    assert [entry.value for entry in tuned.trials][:1] == recorded_outputs["trials"]


def replace_first(path, old, new):
    Path(path).write_bytes(Path(path).read_bytes().replace(old.encode(), new.encode(), 1))


def test_a_newer_format_is_refused(recorded_outputs):
    for name in ("model/cutline", "export/cutline", "head/classifier", "complexity/complexity"):
        replace_first(f"{name}.json", '"format_version": ', '"format_version": 9')
    replace_first("answers.jsonl", '"cutline_answers": ', '"cutline_answers": 9')
    replace_first("tuned/study.jsonl", '"format_version":"', '"format_version":"9')
    for path in Path(".stopped.checkpoint").iterdir():
        replace_first(path, r"\"format_version\": \"1", r"\"format_version\": \"9")
    for open_stored in (
        lambda: cutline.load("model"),
        lambda: cutline.load("export"),
        lambda: cutline.classify.load("head"),
        lambda: cutline.complexity.predict("A card", "complexity"),
        lambda: cutline.review("cards", answers="answers.jsonl", summary=True),
        lambda: cutline.tune("cards", "tuned", recipe="recipe.toml", resume=True),
        lambda: cutline.train("cards", "stopped", recipe="recipe.toml", resume=True),
    ):
        with pytest.raises(CutlineError, match=r"format 9.*Upgrade Cutline"):
            open_stored()
