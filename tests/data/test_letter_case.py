"""File names and SKUs that differ only in letter case."""

import os

import pytest

from cutline import CutlineError, Reading, read_dataset
from cutline.data.dataset import Sample
from cutline.data.predictions import Prediction, match_predictions


@pytest.fixture
def create_files(tmp_path):
    (tmp_path / ".probe").touch()
    if (tmp_path / ".PROBE").exists():
        pytest.skip("the file system is case-insensitive")

    def create_files(names):
        for name in names.split():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(name)

    return create_files


def write_table(path, names, column="caption"):
    path.write_text(f"sku,{column}\n" + "".join(f"{name},{name}\n" for name in names.split()))
    return path


def read_captions(source):
    return {sample.path.name: "+".join(sample.captions) for sample in read_dataset(source).items}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("IMG.jpg img.jpg img.txt", {"IMG.jpg": "", "img.jpg": "img.txt"}),
        ("IMG.jpg img.jpg IMG.txt img.txt", {"IMG.jpg": "IMG.txt", "img.jpg": "img.txt"}),
        ("IMG.jpg IMG.txt img.jpg.txt", {"IMG.jpg": "IMG.txt"}),
        ("IMG.jpg IMG.png img.txt", {"IMG.jpg": "img.txt", "IMG.png": "img.txt"}),
    ],
)
def test_sidecar_matching(create_files, tmp_path, files, expected):
    create_files(files)
    assert read_captions(tmp_path) == expected


@pytest.mark.parametrize("files", ["IMG.jpg Img.jpg img.txt", "Img.jpg IMG.txt img.txt"])
def test_ambiguous_sidecar_is_an_error(create_files, tmp_path, files):
    create_files(files)
    with pytest.raises(CutlineError, match="differ only in letter case"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("files", "rows", "expected"),
    [
        ("ab.jpg AB.jpg", "ab AB", {"ab.jpg": "ab", "AB.jpg": "AB"}),
        ("ab_1.jpg AB_1.jpg", "ab AB", {"ab_1.jpg": "ab", "AB_1.jpg": "AB"}),
        ("ab_1.jpg", "AB ab", {"ab_1.jpg": "ab"}),
        ("ab_1.jpg ab_2.jpg", "AB", {"ab_1.jpg": "AB", "ab_2.jpg": "AB"}),
        ("ab.jpg ab_1.jpg", "AB AB_1", {"ab.jpg": "AB", "ab_1.jpg": "AB_1"}),
        ("x/a.jpg x/A.jpg", "a.jpg A.jpg", {"a.jpg": "a.jpg", "A.jpg": "A.jpg"}),
        ("a.jpg", "a.jpg A.jpg", {"a.jpg": "a.jpg", "A.jpg": "A.jpg"}),  # A.jpg is missing
        ("a.jpg", "A.JPG A.JPG", {"a.jpg": "A.JPG+A.JPG"}),
    ],
)
def test_table_matching(create_files, tmp_path, files, rows, expected):
    create_files(files)
    assert read_captions(write_table(tmp_path / "table.csv", rows)) == expected


@pytest.mark.parametrize(
    ("files", "rows"),
    [
        ("ab.jpg AB.jpg", "Ab"),
        ("ab.jpg AB.jpg", "Ab.jpg"),
        ("ab_1.jpg", "AB Ab"),
        ("ab.jpg", "AB.jpg Ab.jpg"),
    ],
)
def test_ambiguous_row_is_an_error(create_files, tmp_path, files, rows):
    create_files(files)
    with pytest.raises(CutlineError, match=r"row 2: .* differ only in letter case"):
        read_dataset(write_table(tmp_path / "table.csv", rows))


def test_exact_match_wins_on_a_case_insensitive_file_system(tmp_path, monkeypatch):
    (tmp_path / "a.jpg").touch()
    monkeypatch.setattr(os.path, "isfile", lambda path: str(path).lower().endswith("a.jpg"))
    samples = read_dataset(write_table(tmp_path / "table.csv", "a.jpg A.jpg")).items
    assert [(sample.path.name, sample.captions) for sample in samples] == [
        ("a.jpg", ("a.jpg",)),
        ("A.jpg", ("A.jpg",)),
    ]


@pytest.mark.parametrize(
    ("rows", "expected"), [("ab AB CD", ["AB", "ab", "CD"]), ("ab", [None, "ab", None])]
)
def test_join_matching(create_files, tmp_path, rows, expected):
    create_files("images/AB.jpg images/ab.jpg images/cd.jpg")
    reading = Reading(join=[write_table(tmp_path / "join.csv", rows, "brand")])
    samples = read_dataset(tmp_path / "images", reading).items
    assert [sample.columns.get("brand") for sample in samples] == expected


def match_names(image_names, predicted_names, tmp_path):
    samples = [Sample(name, tmp_path / name) for name in image_names.split()]
    predictions = [Prediction((name,), name, "row 1") for name in predicted_names.split()]
    return match_predictions(predictions, samples)[0]


@pytest.mark.parametrize(
    ("images", "predictions", "expected"),
    [
        ("x/ab.jpg x/AB.jpg", "AB.jpg ab.jpg", {0: "ab.jpg", 1: "AB.jpg"}),
        ("ab.jpg AB.jpg", "x/AB.jpg ab", {0: "ab", 1: "x/AB.jpg"}),
        ("ab.jpg", "AB.jpg ab.jpg", {0: "ab.jpg"}),
        ("ab.jpg", "x/AB.JPG", {0: "x/AB.JPG"}),
    ],
)
def test_prediction_matching(tmp_path, images, predictions, expected):
    assert match_names(images, predictions, tmp_path) == expected


def test_ambiguous_prediction_is_an_error(tmp_path):
    with pytest.raises(CutlineError, match="differ only in letter case"):
        match_names("ab.jpg AB.jpg", "Ab.jpg", tmp_path)


def test_ambiguous_column_is_an_error(tmp_path):
    (table := tmp_path / "table.csv").write_text("file_name,Title,TITLE\na.jpg,x,y\n")
    assert read_dataset(table, Reading(caption_column="TITLE")).items[0].captions == ("y",)
    with pytest.raises(CutlineError, match="could be Title, TITLE"):
        read_dataset(table, Reading(caption_column="title"))
