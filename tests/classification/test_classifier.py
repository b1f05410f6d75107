import json
import shutil

import pytest
from support import open_browser_page, read_jsonl, run_cli, start_server, write_jsonl

import cutline
from cutline import CutlineError, Reading


def test_prediction_is_accurate_and_imports_no_training_library(head_result, deck, tmp_path):
    output = tmp_path / "predictions.jsonl"
    arguments = "classify", "predict", deck, "-m", head_result.model, "-o", output
    import_log = run_cli(*arguments, python=["-X", "importtime"]).stderr
    assert " onnxruntime\n" in import_log
    training_modules = "torch", "sklearn", "cutline.training.settings"
    assert not [name for name in training_modules if f" {name}\n" in import_log]
    rows, dataset = read_jsonl(output), cutline.read_dataset(deck)
    assert sum(map(str.__eq__, [row["label"] for row in rows], dataset.get_column("scene"))) > 130
    single = cutline.classify.load(head_result.model).predict(dataset.items[7].path.read_bytes())
    assert single.label == rows[7]["label"]
    assert single.confidence == pytest.approx(rows[7]["confidence"], abs=2e-4)


def test_agreement_disables_the_confidence_threshold(head_result, stress_result, stress_directory):
    assert stress_result.grades["damaged"].unsure > 0
    rows = cutline.classify.predict(stress_directory, head_result.model, agreement=0).predictions
    assert {row.label for row in rows} <= set(head_result.classes)


def test_select_held_out_returns_the_test_split_with_its_labels(head_result, deck):
    dataset, classifier = cutline.read_dataset(deck), cutline.classify.load(head_result.model)
    samples, hashes, labels = zip(
        *classifier.select_held_out(dataset, None, Reading()), strict=True
    )
    assert len(samples) == head_result.pictures["test"]
    assert list(hashes) == sorted(set(hashes) - classifier.training_hashes)
    assert list(labels) == dataset.get_column("scene", samples)


def test_quiz_scores_rater_and_classifier_on_the_same_images(
    head_result, stress_result, stress_directory, tmp_path
):
    answers_path = tmp_path / "answers.jsonl"
    directory = shutil.copytree(stress_directory, tmp_path / "quiz")
    metadata = read_jsonl(directory / "metadata.jsonl")
    write_jsonl(directory / "metadata.jsonl", [row | {"split": "test"} for row in metadata])
    arguments = "review", directory, "--quiz", head_result.model, "--answers", answers_path
    with (
        start_server(*arguments, "--json", log_line_count=1) as (url, server),
        open_browser_page(url) as page,
    ):
        page.fill("#rater", "first")
        page.keyboard.press("Enter")
        for remaining in range(6 * stress_result.pictures, 0, -1)[:5]:
            page.get_by_text(f"{remaining} left", exact=True).wait_for()
            page.keyboard.press("2")
        page.get_by_text(f"{remaining - 1} left", exact=True).wait_for()
    [score] = json.loads(server.final_stdout)["quiz"]
    names = [answer["file_name"] for answer in read_jsonl(answers_path)[1:]]
    labels = {row["file_name"]: row["Scene"] for row in metadata}
    expected, classifier = (
        [labels[name] for name in names],
        cutline.classify.load(head_result.model),
    )
    predicted = [classifier.predict(directory / name).label for name in names]
    assert score["person"]["value"] == expected.count(classifier.classes[1]) / 5
    assert score["machine"]["value"] == sum(map(str.__eq__, predicted, expected)) / 5


@pytest.mark.parametrize(
    ("change", "message"), [({"classes": ["a"]}, "is damaged"), ({"format_version": 3}, "Upgrade")]
)
def test_load_rejects_an_inconsistent_or_newer_model(head_result, tmp_path, change, message):
    config_path = shutil.copytree(head_result.model, tmp_path / "copy") / "classifier.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | change))
    with pytest.raises(CutlineError, match=message):
        cutline.classify.load(config_path.parent)
