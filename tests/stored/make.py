"""Write one of each stored format, tiny and from synthetic cards, into a new directory: v1, v2, ...

Run it from `tests` as `python -m stored.make stored/v2` when a format's version goes up.
Never write an earlier directory again.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

from PIL import Image
from scans import create_photo, train_on_marked_scans, write_marked_scans
from support import read_jsonl, save_tiny_encoder, write_jsonl
from tiny_models import save_tiny_bert, save_tiny_smolvlm

import cutline
from cutline.data.synthetic import write_deck
from cutline.reviewing.answers import AnswerFile
from cutline.reviewing.questions import QuestionSet
from cutline.reviewing.session import ExportOptions, ReviewSession
from cutline.training import loop
from cutline.training.compact import reranking

RECIPE = """
encoder = { name = "encoder", grid = 2, merges = [0, 4] }
text = { read = "never" }
decoder = { width = 16, layers = 1, heads = 2 }
regularisation = { dropout = 0.0, feature_dropout = 0.0, feature_noise = 0.0, region_dropout = 0.0 }
training = { epochs = 30, least_steps = 60, batch_captions = 8, rate = 1e-2, patience = 30 }
"""


def draw_cards():
    rows, cards = [], write_deck(directory := Path("cards"), 60)
    (directory / "metadata.csv").unlink()
    for path, card in zip(sorted(directory.iterdir()), cards, strict=True):
        if card.type not in ("Ember", "Tide", "Spark") or card.style != "framed":
            path.unlink()
            continue
        Image.open(path).resize((30, 42)).save(path)
        split = ("train", "validation", "test")[len(rows) % 3]
        values = {"caption": f"A {card.type} card.", "label": card.type, "split": split}
        rows.append({"file_name": path.name, "distinct_regions": 20 * len(card.type), **values})
    write_jsonl(directory / "metadata.jsonl", rows)
    return rows


def interrupt_training():
    def interrupt(config, state, module):
        if len(state.history) == 3:
            history.extend(state.history[:2])
            raise KeyboardInterrupt

    history, callback = [], mock.Mock(on_epoch_end=interrupt)
    with (
        mock.patch.object(loop, "_get_checkpoint_interval", return_value=0),
        mock.patch(
            "cutline.training.train.open_trackers", return_value=contextlib.nullcontext([callback])
        ),
        contextlib.suppress(KeyboardInterrupt),
    ):
        cutline.train("cards", "stopped", recipe="recipe.toml")
    return history


def record_answers():
    write_jsonl(
        Path("other.jsonl"), [row | {"caption": "A"} for row in read_jsonl(Path("captions.jsonl"))]
    )
    files = ["captions.jsonl", "other.jsonl"]
    questions = QuestionSet.from_dataset(cutline.read_dataset("cards"), files)
    answers = AnswerFile(Path("answers.jsonl"))
    session = ReviewSession.open(questions, answers, None, ExportOptions())
    for mode, value in (("rate", 4), ("compare", 1)):
        question = session.queue.list_questions(mode)[0]
        session.queue.record_answer(question, "script", question.captions, value)
    entry = session.corrections.entries[0]
    session.corrections.save_caption(entry, "script", entry.text, "A corrected card.", entry.text)


def write_model_variants(scratch):
    """A model that uses OCR and one that erases a nuisance, with their outputs for a few cards.

    The two PP-OCR graphs are removed: they are large, and RapidOCR ships the same files.
    """
    cards = write_deck(deck := scratch / "named", 100, named_captions=True)
    names = {card.name for card in cards}
    write_deck(unseen := scratch / "unseen", 3, seed=1, named_captions=True, excluded_names=names)
    images = [
        shutil.copy(path, Path(f"named-{path.name}")) for path in sorted(unseen.glob("*.jpg"))
    ]
    common = {"decoder.width": 32, "epochs": 30, "rate": 6e-3}
    variants = {
        "ocr": {"text": "always", "text.size": 320},
        "erasure": {"nuisance": "style", "keep": "type"},
    }
    expected = {}
    for name, settings in variants.items():
        cutline.train(deck, name, recipe="recipe.toml", settings=common | settings, device="cpu")
        captions = cutline.load(name, device="cpu", precision="float").caption(images)
        expected[name] = {
            "captions": captions,
            "confidences": [caption.confidence for caption in captions],
            "embeddings": cutline.embed(images, name, device="cpu").vectors.tolist(),
        }
    for graph in ("line-finder.onnx", "line-reader.onnx"):
        Path("ocr", graph).unlink()
    Path("variants.json").write_text(json.dumps(expected) + "\n")


def write_other_kinds(scratch):
    """An adapter, with a copy of its base, and a retrieval model, with their captions."""
    (base := scratch / "smolvlm").mkdir()
    save_tiny_smolvlm(base)
    settings = {"encoder": "encoder", "grid": 2, "merges": [0, 4]}
    kinds = {"adapter": {"adapter": base, "rank": 4, "epochs": 30, "rate": 1e-2}, "retrieval": {}}
    expected, images = {}, sorted(Path("cards").glob("*.jpg"))
    for kind, kind_settings in kinds.items():
        cutline.train("cards", kind, recipe=kind, settings=settings | kind_settings, device="cpu")
        expected[kind] = cutline.load(kind, device="cpu", precision="float").caption(images)
    Path("kinds.json").write_text(json.dumps(expected) + "\n")


def write_column_model():
    """A model with an input column, checks and a reranker, with its outputs for each card."""
    samples = cutline.read_dataset("cards").items
    rows = [{"owner": ("Ana", "Luis")[index % 2]} for index in range(len(samples))]
    dataset = cutline.read_dataset("cards").with_items(
        replace(
            sample,
            captions=(f"{sample.captions[0]} By {row['owner']}.",),
            columns={**sample.columns, **row},
        )
        for sample, row in zip(samples, rows, strict=True)
    )
    with (
        mock.patch("cutline.training.compact.trainer.MIN_VALIDATION_IMAGES", 1),
        mock.patch("cutline.training.assessment.check_calibration._MIN_CALIBRATION_IMAGES", 1),
        mock.patch.object(reranking, "_MIN_SCORE_RATIO", 0),
    ):
        cutline.train(dataset, "columns", input_columns=["owner"], recipe="recipe.toml")
    model = cutline.load("columns", device="cpu", precision="float")
    captions = model.caption(
        sorted(Path("cards").glob("*.jpg")), columns={"owner": "Ana", "label": "Tide"}
    )
    outputs = [
        [text, text.confidence, text.error_probability, text.review_reasons] for text in captions
    ]
    Path("columns.json").write_text(json.dumps(outputs) + "\n")


def write_scan_classifier(scratch):
    """A classifier with a rectifier and a mark network, with its outputs for a few photos."""
    deck, photos = write_marked_scans(scratch / "marked"), []
    for index, sample in enumerate(cutline.read_dataset(deck).items[::50]):
        photos.append(Path(f"photo-{index}.jpg"))
        create_photo(sample.path, index)[0].reduce(2).save(photos[-1], quality=70)
    train_on_marked_scans(deck, "scans", "encoder")
    predictions = cutline.classify.load("scans").predict(photos)
    outputs = [[prediction.top_class, prediction.confidence] for prediction in predictions]
    Path("scans.json").write_text(json.dumps(outputs) + "\n")


def main(scratch):
    rows = draw_cards()
    Path("recipe.toml").write_text(RECIPE)
    save_tiny_encoder(Path("encoder"), "vit")
    cutline.train("cards", "model", recipe="recipe.toml")
    cutline.export("model", "export", most_cost=10)
    values = cutline.caption("cards", "model", output="captions.jsonl").captions
    expected = {"captions": [row.caption for row in values]}
    expected["scores"] = cutline.evaluate("model", "cards", split="train").scores
    classifier_options = {
        "head": {"encoder": "encoder"},
        "pixels": {"settings": {"layers": 1, "units1": 5}},
    }
    for kind, options in classifier_options.items():
        cutline.classify.train("cards", kind, kind=kind, **options)
        expected[kind] = [row.label for row in cutline.classify.predict("cards", kind).predictions]
    bert = save_tiny_bert(scratch / "bert", " ".join(row["caption"] for row in rows), 16)
    cutline.complexity.learn("cards", "complexity", regress=True, encoder=str(bert))
    count_rows = cutline.complexity.predict("cards", "complexity").predictions
    expected["counts"] = [row["distinct_regions"] for row in count_rows]
    tuned = cutline.tune(
        "cards", "tuned", recipe="recipe.toml", search=["rate=1e-3..1e-2"], trials=1
    )
    expected |= {"trials": [tuned.best.value], "history": interrupt_training()}
    record_answers()
    write_model_variants(scratch)
    write_other_kinds(scratch)
    write_column_model()
    write_scan_classifier(scratch)
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    for page in [*Path().glob("*/report.html"), *Path().glob("*-report.html")]:
        page.unlink()


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir()
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(target):
        os.environ["CUTLINE_CACHE"] = temporary
        main(Path(temporary))
