import shutil
from dataclasses import replace

import pytest
from PIL import Image
from support import read_directory_contents, write_jsonl

import cutline
from cutline import CutlineError
from cutline.classification import search
from cutline.classification.training_data import load_training_data


def test_reported_metrics_are_those_of_the_saved_model(head_result, stress_result):
    assert head_result.validation.accuracy.value > 0.8
    assert head_result.test.confusion == stress_result.grades["clean"].confusion
    assert head_result.test.accuracy.count == head_result.pictures["test"]


def test_model_directory_contains_no_report_or_file_name(head_result):
    directory = head_result.model
    assert "Test accuracy" in (directory.parent / "model-report.html").read_text("utf-8")
    assert not list(directory.glob("*.html"))
    assert not any(b"card-0" in content for content in read_directory_contents(directory).values())


def test_copies_of_test_images_are_not_trained_on(deck, tmp_path):
    dataset = cutline.read_dataset(deck)
    train = [replace(sample, split="train") for sample in dataset.items[:30]]
    test = [replace(sample, split="test") for sample in dataset.items[30:40]]
    test[2] = replace(test[2], columns={"type": "only in test"})
    shutil.copy(test[0].path, tmp_path / "identical.jpg")
    Image.open(test[1].path).save(tmp_path / "reencoded.jpg", quality=70)
    copies = [
        replace(sample, name=name, path=tmp_path / name, split="train", source_locations=())
        for sample, name in zip(test, ("identical.jpg", "reencoded.jpg"), strict=False)
    ]
    dataset = dataset.with_items(train + copies + test)
    result = cutline.classify.train(
        dataset, tmp_path / "model", label="type", kind="pixels", augment=False
    )
    assert {skipped.file_name for skipped in result.skipped} == {"identical.jpg", "reencoded.jpg"}
    assert len(cutline.classify.load(result.model).training_hashes) == 30
    assert result.test.accuracy.count == 10
    assert "only in test" not in result.classes


def test_pixel_classifier_keeps_reencoded_copies_in_one_split(deck, tmp_path):
    dataset = cutline.read_dataset(deck)
    originals = [replace(sample, captions=(), source_locations=()) for sample in dataset.items[:20]]
    copies = [replace(sample, path=tmp_path / sample.name) for sample in originals]
    for original, copy in zip(originals, copies, strict=True):
        Image.open(original.path).save(copy.path, quality=70)
    data = load_training_data(dataset, originals + copies, "type", None, False, 0)
    pairs = zip(data.hashed_samples, data.splits, strict=True)
    assert len({(sample.name, split) for (sample, _), split in pairs}) == 20
    assert "validation" in data.splits


def test_class_directories_ignore_letter_case_and_prediction_files(deck, tiny_encoder, tmp_path):
    dataset, paths_by_scene = cutline.read_dataset(deck), {}
    for sample, scene in zip(dataset.items, dataset.get_column("scene"), strict=True):
        if len(paths := paths_by_scene.setdefault(scene, [])) < 5:
            directory = tmp_path / "data" / (scene.upper() if paths else scene)
            directory.mkdir(parents=True, exist_ok=True)
            paths.append(shutil.copy(sample.path, directory))
    rows = [{"file_name": path.name, "label": "x", "confidence": 1} for path in deck.glob("*.jpg")]
    write_jsonl(tmp_path / "data" / "predictions.jsonl", rows)
    result = cutline.classify.train(
        tmp_path / "data", tmp_path / "model", encoder=str(tiny_encoder)
    )
    assert result.classes == {scene.upper(): 5 for scene in paths_by_scene}
    stress_result = cutline.classify.stress(deck, result.model, label="scene", damage=["blurred"])
    assert stress_result.grades["clean"].accuracy.value > 0.55


@pytest.mark.parametrize("kind", ["head", "pixels"])
def test_one_image_per_class_trains_without_validation(deck, tiny_encoder, tmp_path, kind):
    for name in "01":
        (tmp_path / "data" / name).mkdir(parents=True)
        shutil.copy(deck / f"card-00{name}.jpg", tmp_path / "data" / name)
    options = {"encoder": str(tiny_encoder)} if kind == "head" else {"kind": kind}
    result = cutline.classify.train(tmp_path / "data", tmp_path / "model", **options)
    rows = cutline.classify.predict(tmp_path / "data", result.model).predictions
    assert (result.validation, [row.label for row in rows]) == (None, ["0", "1"])
    with pytest.raises(CutlineError, match="none is held out"):
        cutline.classify.stress(tmp_path / "data", result.model)


def test_search_resumes_and_its_best_trials_vote(deck, tmp_path, monkeypatch):
    options = {"label": "type", "kind": "pixels", "trials": 8, "voters": 4, "augment": False}
    options["settings"] = ["layers=1"]
    compute_trial_score, calls = search.compute_trial_score, []

    def interrupt_fourth_trial(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return compute_trial_score(*arguments)

    monkeypatch.setattr(search, "compute_trial_score", interrupt_fourth_trial)
    with pytest.raises(KeyboardInterrupt):
        cutline.classify.train(deck, tmp_path / "model", **options)
    with pytest.raises(CutlineError, match=r"settings\.layers changed from 1 to 2"):
        cutline.classify.train(
            deck, tmp_path / "model", resume=True, **options | {"settings": "layers=2"}
        )
    result = cutline.classify.train(deck, tmp_path / "model", resume=True, **options)
    assert (len(calls), len(result.trial_scores)) == (9, 8)
    assert [member["layers"] for member in result.members] == [1] * 4
    assert result.test.accuracy.value > 0.8
    assert result.validation is None
    cutline.classify.stress(deck, result.model, output=tmp_path / "corrupted")
    rows = cutline.classify.predict(tmp_path / "corrupted", result.model, agreement=1).predictions
    assert {row.label == "unsure" for row in rows} == {True, False}
    assert all((row.label == "unsure") == (row.agreement < 1) for row in rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "colour"}, "no column 'colour'"),
        ({"settings": ["penalty=high"]}, "penalty='high'.* valid number"),
        ({"kind": "pixels", "settings": {"layers": 4}}, "layers=.* less than or equal to 3"),
        ({"kind": "forest"}, "kind must be head or pixels, not 'forest'"),
        ({"voters": 0}, "voters must be at least 1, not 0"),
        ({"agreement": 50}, "agreement must be a fraction from 0 to 1, not 50"),
    ],
)
def test_error_names_the_invalid_parameter(deck, tmp_path, options, message):
    with pytest.raises(CutlineError, match=message):
        cutline.classify.train(deck, tmp_path / "model", **options)
