"""DataFrames, Hugging Face datasets and pairs give the dataset that the same files give."""

import io
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow
import pytest
from PIL import Image
from support import write_random_image

import cutline
from cutline import CutlineError, Reading, read_dataset
from cutline.features.extractor import DEFAULT_ENCODER_SETTINGS

STORED = Path(__file__).parents[1] / "stored"
CAPTIONS = [["A red fox.", "A fox runs."], ["A grey cat."], ["Một bát phở."]]


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [write_random_image(Path("photos", f"{seed}.png"), seed) for seed in range(3)]


def assert_samples_match(dataset, paths, captions=CAPTIONS):
    assert [list(sample.captions) for sample in dataset.items] == captions
    for sample, path in zip(dataset.items, paths, strict=True):
        assert np.array_equal(cutline.load_picture(sample.path), Image.open(path))
    assert not dataset.problems


TABLE_FACTORIES = {
    "pandas": pd.DataFrame,
    "pandas index": lambda columns: pd.DataFrame(columns).set_index("file_name"),
    "pandas from arrow": lambda columns: pyarrow.table(columns).to_pandas(),
    "pandas nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "polars": pl.DataFrame,
    "polars lazy": pl.LazyFrame,
    "arrow": pyarrow.table,
    "datasets": datasets.Dataset.from_dict,
    "iterable": lambda columns: datasets.Dataset.from_dict(columns).to_iterable_dataset(),
    "dicts": lambda columns: pyarrow.table(columns).to_pylist(),
}


@pytest.mark.parametrize("create_table", TABLE_FACTORIES.values(), ids=TABLE_FACTORIES)
def test_table_keeps_its_captions_columns_and_splits(paths, create_table):
    columns = {"file_name": list(map(str, paths)), "caption": CAPTIONS, "size": [38, None, 40]}
    dataset = read_dataset(create_table(columns | {"split": ["train", "val", "test"]}))
    assert_samples_match(dataset, paths)
    assert dataset.get_column("size") == ["38", "", "40"]
    assert dataset.get_column("split") == ["train", "validation", "test"]


IMAGE_LOADERS = {
    "path": lambda path: path,
    "absolute": lambda path: str(path.resolve()),
    "bytes": Path.read_bytes,
    "stream": lambda path: io.BytesIO(path.read_bytes()),
    "lazy pillow": Image.open,
    "pillow": lambda path: Image.open(path).copy(),
    "array": lambda path: np.asarray(Image.open(path)),
}


@pytest.mark.parametrize("load_image", IMAGE_LOADERS.values(), ids=IMAGE_LOADERS)
def test_pairs_and_cells_hold_any_kind_of_image(paths, load_image):
    pairs = [
        (load_image(path), caption)
        for path, captions in zip(paths, CAPTIONS, strict=True)
        for caption in captions
    ]
    assert_samples_match(read_dataset(iter(pairs)), paths)
    assert_samples_match(read_dataset(pd.DataFrame(pairs, columns=["photo", "text"])), paths)


def test_absolute_paths_may_be_outside_the_working_directory(paths, monkeypatch):
    paths = [path.resolve() for path in paths]
    Path("notebooks").mkdir()
    monkeypatch.chdir("notebooks")
    assert_samples_match(read_dataset(zip(paths, CAPTIONS, strict=True)), paths)


def test_modified_pillow_image_is_not_replaced_by_its_file(paths):
    (image := Image.open(paths[0])).thumbnail((10, 10))
    [sample] = read_dataset([(image, "Small.")]).items
    assert cutline.load_picture(sample.path).size == (10, 8)


def test_dataset_dict_declares_splits_and_label_names(paths):
    features = datasets.Features(
        image=datasets.Image(),
        mask=datasets.Image(),
        text=datasets.List(datasets.Value("string")),
        pet=datasets.ClassLabel(names=["cat", "fox"]),
    )
    images = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    columns = {"image": images, "mask": images[::-1], "text": CAPTIONS, "pet": [1, 0, -1]}
    source = datasets.Dataset.from_dict(columns, features)
    dataset = read_dataset(
        datasets.DatasetDict(train=source.select([2, 0]), test=source.select([1]))
    )
    order = [2, 0, 1]
    assert_samples_match(dataset, [paths[i] for i in order], [CAPTIONS[i] for i in order])
    assert [sample.name for sample in dataset.items] == ["2.png", "0.png", "1.png"]
    assert dataset.get_column("pet") == ["", "fox", "cat"]
    assert dataset.get_column("split") == ["train", "train", "test"]
    masks = read_dataset(source, Reading(picture_column="mask"))
    assert_samples_match(masks, paths[::-1])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (42, "Expected a path, a pandas or Polars DataFrame.*not int"),
        (None, "not NoneType"),
        ([], "has no rows"),
        (pd.DataFrame({"image": [], "caption": []}), "has no rows"),
        ([("a.png", "A", "B")], "row 1: expected an .image, caption. pair, not 3 values"),
        ([("A cat.", Image.new("RGB", (8, 8)))], "row 1: the second value is an image"),
        ([(np.zeros((8, 8)), "A"), (np.zeros((8, 8, 8)), "B")], r"row 2: .*shape \(8, 8, 8\)"),
        ({"a.png": "A cat."}, r"\.items\(\)"),
        (pd.DataFrame([["a.png", "A", "B"]], columns=["image", "text", "text"]), "'text'"),
    ],
)
def test_invalid_data_is_rejected_with_its_cause(data, message):
    with pytest.raises(CutlineError, match=message):
        read_dataset(data)


def test_dataset_converts_to_a_dataframe_and_back(paths):
    dataset = read_dataset(zip(paths, CAPTIONS, strict=True))
    for frame in (dataset.to_pandas(), dataset.to_polars()):
        assert_samples_match(read_dataset(frame), paths)


def test_caption_and_evaluate_give_the_results_of_the_files(tmp_path):
    cards, model = STORED / "v1" / "cards", cutline.load(STORED / "v2" / "model")
    frame = pd.read_json(cards / "metadata.jsonl", lines=True)
    frame["file_name"] = [shutil.copy(cards / name, tmp_path) for name in frame["file_name"]]
    expected = cutline.evaluate(model, cards, samples=0)
    assert cutline.evaluate(model, frame, samples=0).scores == expected.scores
    assert cutline.caption({"test": frame.drop(columns="split")}, model).count == len(frame)
    arrays = [np.asarray(Image.open(cards / row.file_name)) for row in expected.per_picture]
    for inputs in (arrays, np.stack(arrays), ((array, "") for array in arrays)):
        assert cutline.caption(inputs, model).to_polars()["caption"].to_list() == model.caption(
            arrays
        )


def test_train_and_audit_accept_pairs(deck, recipe, tiny_encoder, tmp_path, monkeypatch):
    samples = read_dataset(deck).items[:30]
    pairs = [(np.asarray(Image.open(sample.path).reduce(4)), sample.captions) for sample in samples]
    training = cutline.train(
        iter(pairs), tmp_path / "model", recipe=recipe, settings={"epochs": 1}, device="cpu"
    )
    assert sum(training.pictures.values()) == len(pairs)
    assert "validation.loss" in training.to_pandas()

    monkeypatch.setitem(DEFAULT_ENCODER_SETTINGS, "name", str(tiny_encoder))
    monkeypatch.setitem(DEFAULT_ENCODER_SETTINGS, "grid", 2)
    monkeypatch.setitem(DEFAULT_ENCODER_SETTINGS, "merges", (0, 4))
    frame = pd.DataFrame([*pairs, (b"<html>", "An error page.")], columns=["image", "caption"])
    audit = cutline.audit(frame, tmp_path / "clean", fit=False, device="cpu")
    assert "row 31" in audit.to_pandas().set_index("kind").loc["unreadable", "detail"]
    assert len(read_dataset(tmp_path / "clean")) == audit.kept > 0
