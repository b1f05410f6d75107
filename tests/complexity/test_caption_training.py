import random

import numpy as np
import pytest
from support import read_jsonl, write_jsonl

import cutline
from cutline import CutlineError, Reading
from cutline.complexity.config import CaptionModelConfig
from cutline.complexity.text_dataset import read_text_dataset
from cutline.complexity.training_data import load_count_dataset

COMPLEX_WORDS = ["market", "crowd", "feast", "<b>fair</b>"]
SIMPLE_WORDS = ["sky", "sea", "snow", "wall"]


@pytest.fixture(scope="module")
def caption_table(tmp_path_factory):
    """Captions and counts, with no images."""
    rng, rows = random.Random(0), []
    for index in range(900):
        is_complex, subject = index % 2, rng.choice(["food", "road"])
        words = COMPLEX_WORDS if is_complex else SIMPLE_WORDS
        captions = [f"a {rng.choice(words)} in the {subject} photo" for _ in range(2)]
        count = rng.randint(60, 120) if is_complex else rng.randint(3, 40)
        rows.append(
            {"id": index, "captions": captions, "distinct_regions": count, "category": subject}
        )
    return write_jsonl(tmp_path_factory.mktemp("captions") / "captions.jsonl", rows)


def test_classes_are_learned_from_content_words(caption_table, tiny_bert, tmp_path):
    model = tmp_path / "model"
    result = cutline.complexity.learn(caption_table, model, encoder=str(tiny_bert), low=30, high=70)
    assert min(result.test.value, result.baseline.value) > 0.95
    masked = result.checks[-1]
    assert max(masked.model.balanced, masked.words.balanced) < 0.65
    assert {check.name for check in result.by_subject} == {"food", "road"}
    assert {"market", "crowd"} <= set(result.complex_words[:6])
    assert "<b>fair" not in (tmp_path / "model-report.html").read_text("utf-8")
    assert not any(b"in the food" in path.read_bytes() for path in model.iterdir())

    (lines := tmp_path / "lines.txt").write_text("a crowd in the road photo\n\n", "utf-16")
    (table := tmp_path / "table.csv").write_text("Text;Note\na sky in the road photo;x\n")
    inputs = ["a feast in the food photo", lines, table]
    cutline.complexity.predict(inputs, model, output=tmp_path / "output.jsonl")
    assert [row["probability"] > 0.5 for row in read_jsonl(tmp_path / "output.jsonl")] == [1, 1, 0]
    with pytest.raises(CutlineError, match="does not exist"):
        cutline.complexity.predict("missing.csv", model)


def test_regression_predicts_region_counts(caption_table, tiny_bert, tmp_path):
    model = tmp_path / "model"
    result = cutline.complexity.learn(caption_table, model, encoder=str(tiny_bert), regress=True)
    assert result.test.value > 0.8
    sentences = ["a feast in the food photo", "a sea in the road photo"]
    complex_row, simple_row = cutline.complexity.predict(sentences, model).predictions
    assert 65 < complex_row["distinct_regions"] < 120
    assert 5 < simple_row["distinct_regions"] < 40


def test_thresholds_come_from_the_subjects_train_split(caption_table, tiny_bert, tmp_path):
    rows = read_jsonl(caption_table)
    for index, row in enumerate(rows):
        row["split"] = ("train", "train", "val", "test")[index // 2 % 4]
        if row["split"] != "train":
            row["distinct_regions"] = 500 * (index % 2)
    table = write_jsonl(tmp_path / "split.jsonl", rows)
    result = cutline.complexity.learn(
        table, tmp_path / "model", encoder=str(tiny_bert), epochs=1, only="FOOD"
    )
    train_rows = [row for row in rows if (row["split"], row["category"]) == ("train", "food")]
    expected = np.percentile([row["distinct_regions"] for row in train_rows], [10, 90])
    assert result.thresholds == tuple(expected)


@pytest.mark.parametrize("regress", [False, True])
def test_rows_without_id_keep_each_image_in_one_split(tmp_path, regress):
    rng = random.Random(0)
    counts = [rng.randint(1, 120) for _ in range(200)]
    rows = [
        {"caption": f"image {image} caption {index}", "distinct_regions": count, "index": index}
        for image, count in enumerate(counts)
        for index in range(5)
    ]
    rng.shuffle(rows)
    dataset = read_text_dataset(write_jsonl(tmp_path / "rows.jsonl", rows), Reading())
    config = CaptionModelConfig(regress=regress)
    data = load_count_dataset(dataset, config, Reading())
    assert len({(sample.captions[0].split()[1], sample.split) for sample in data.samples}) == 200
    targets = data.fit_target_scale(config).encode_counts(data.counts)
    for split in ("train", "validation", "test"):
        split_targets = targets[data.get_split_mask(split)]
        assert np.nanmin(split_targets) < 0.5 < np.nanmax(split_targets)


def test_rows_without_id_and_with_two_counts_are_rejected(tmp_path):
    rows = [{"caption": f"text {index}", "distinct_regions": index % 2} for index in range(100)]
    with pytest.raises(CutlineError, match="Add an 'id' column"):
        cutline.complexity.learn(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "model")


def test_error_names_the_non_numeric_cell(tmp_path):
    rows = [{"caption": "a", "count": cell} for cell in ["3", "", "many"]]
    table = write_jsonl(tmp_path / "rows.jsonl", rows)
    with pytest.raises(CutlineError, match=r"row 3: 'many' in .*'count' is not a number"):
        cutline.complexity.learn(table, tmp_path / "model", column="count")
    assert not (tmp_path / "model").exists()
