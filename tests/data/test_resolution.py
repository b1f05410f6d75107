"""Matching records to images, and predictions to samples."""

import pytest
from dataset_files import build_tar, build_zip, read_by_content, write_files

from cutline import CutlineError, Reading, read_dataset
from cutline.data.predictions import match_predictions, read_predictions


def format_table(*names, header="image"):
    return f"{header},caption\n" + "".join(
        f"{name},row {index}\n" for index, name in enumerate(names)
    )


@pytest.mark.parametrize(
    "reference",
    [
        "C:\\Users\\me\\set\\cats\\my 1.jpg",
        "/content/drive/cats/my 1.jpg",
        "../old/cats/my 1.jpg",
        "file:///mnt/cats/my%201.jpg",
        "s3://bucket/cats/my 1.jpg",
        "photos/cats/MY 1.JPG",
        "/mnt/cats/my 1",
    ],
)
def test_path_from_another_machine_matches_by_its_longest_suffix(tmp_path, reference):
    write_files(tmp_path, ["cats/my 1.jpg", "dogs/my 1.jpg"], {"t.csv": format_table(reference)})
    assert read_by_content(tmp_path / "t.csv") == {"cats/my 1.jpg": "row 0"}


@pytest.mark.parametrize("prefix", ["", "D:/set/"])
def test_missing_image_does_not_match_a_namesake(tmp_path, prefix):
    table = format_table(f"{prefix}cats/2.jpg", f"{prefix}cats/1.jpg")
    write_files(tmp_path, "cats/2.jpg dogs/1.jpg", {"t.csv": table})
    assert read_by_content(tmp_path) == {
        "cats/2.jpg": "row 0",
        f"missing {prefix}cats/1.jpg": "row 1",
    }


def test_two_paths_for_one_image_are_an_error(tmp_path):
    write_files(tmp_path, "1.jpg", {"t.csv": format_table("/x/cats/1.jpg", "/x/dogs/1.jpg")})
    with pytest.raises(CutlineError, match=r"row 3: .* could both be"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("suffix", [".png", ""])
@pytest.mark.parametrize(
    ("table_name", "directory"),
    [("{}.csv", "{}_images"), ("lists/{}.csv", "img/{}"), ("{}/t.csv", "{}/img"), ("t.csv", "{}")],
)
def test_each_split_keeps_to_its_directory(tmp_path, table_name, directory, suffix):
    """Training image 2 was deleted, and its row must not take test image 2."""
    files = {}
    for split in ("train", "test"):
        files.setdefault(
            name := table_name.format(split), "image,caption" + ",split" * (name == "t.csv")
        )
        for number in "12":
            files[name] += f"\n{number}{suffix},{split} {number}" + f",{split}" * (name == "t.csv")
    expected = {
        f"{directory.format(split)}/{number}.png": f"{split} {number}"
        for split, number in [("train", 1), ("test", 1), ("test", 2)]
    }
    assert read_by_content(write_files(tmp_path, list(expected), files)) == expected
    assert [problem.kind for problem in read_dataset(tmp_path).problems] == ["unmatched_row"]


def test_table_among_its_images_takes_no_namesake_from_the_root(tmp_path):
    write_files(tmp_path, "x/1.png 2.png", {"x/metadata.csv": format_table("1.png", "2.png")})
    assert read_by_content(tmp_path) == {"x/1.png": "row 0"}


def test_split_file_may_name_images_in_any_directory(tmp_path):
    files = {"train.csv": format_table("a.jpg", "b.jpg"), "val.csv": format_table("c.jpg", "d.jpg")}
    write_files(tmp_path, "train/a.jpg val/b.jpg train/c.jpg val/d.jpg", files)
    assert read_by_content(tmp_path, "split") == {
        "train/a.jpg": "train",
        "val/b.jpg": "train",
        "train/c.jpg": "validation",
        "val/d.jpg": "validation",
    }


def test_mask_is_not_the_image(tmp_path):
    files = {"annotations/t.csv": format_table("1.png")}
    write_files(tmp_path, "val/1.png annotations/panoptic_val/1.png", files)
    assert read_by_content(tmp_path) == {"val/1.png": "row 0"}


def test_namesakes_are_ambiguous_unless_they_are_copies(tmp_path):
    files = {"t.csv": format_table("a.jpg"), "x/a.jpg": "same", "x/x/a.jpg": "same"}
    assert read_dataset(write_files(tmp_path, files=files)).items[0].path == tmp_path / "x/a.jpg"
    with pytest.raises(CutlineError, match=r"row 2: 'a.jpg' could be x/a.jpg, x/x/a.jpg"):
        read_dataset(write_files(tmp_path, "x/x/a.jpg"))


@pytest.mark.parametrize(
    "archives",
    [
        {"img.zip": build_zip("a.jpg b.jpg")},
        {
            "1.zip": build_zip(files={"x/a.jpg": "a.jpg"}),
            "2.zip": build_zip("b.jpg"),
            "bad.zip": "x",
        },
        {"data/img.tar": build_tar("a.jpg b.jpg")},
    ],
)
@pytest.mark.parametrize("names", ["img/a.jpg img/b.jpg", "a b"])
def test_images_in_an_archive(tmp_path, archives, names):
    write_files(tmp_path, files=archives | {"t.csv": format_table(*names.split())})
    assert read_by_content(tmp_path / "t.csv") == {"a.jpg": "row 0", "b.jpg": "row 1"}
    assert read_by_content(tmp_path) == {"a.jpg": "row 0", "b.jpg": "row 1"}


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("url,key", "https://x.example/{0}9,{0}"),
        ("image_url,saved", "https://x.example/{0}9,{0}.jpg"),
        ("url", "https://x.example/{0}.jpg?v=1"),
    ],
)
def test_downloaded_file_is_preferred_to_its_url(tmp_path, header, row):
    table = format_table(*map(row.format, "abc"), header=header)
    samples = read_dataset(
        write_files(tmp_path, "0/a.jpg 0/b.jpg", {"t.csv": table}) / "t.csv"
    ).items
    assert [sample.url is None and sample.name for sample in samples] == [
        "0/a.jpg",
        "0/b.jpg",
        False,
    ]


def test_images_option_takes_an_archive(tmp_path):
    write_files(tmp_path, files={"x/t.csv": format_table("a.jpg"), "y.zip": build_zip("a.jpg")})
    assert read_by_content(tmp_path / "x", images=tmp_path / "y.zip") == {"a.jpg": "row 0"}


def test_row_number_does_not_name_a_downloaded_file(tmp_path):
    table = format_table(
        *(f"{number},https://x.example/p{number}" for number in (1, 2, 3)), header="id,url"
    )
    write_files(tmp_path, "0.jpg 1.jpg 2.jpg", {"t.csv": table})
    assert all(sample.url for sample in read_dataset(tmp_path).items)


def match_files(directory, references, predictions, column=None):
    write_files(directory, files={"references.csv": references, "predictions.csv": predictions})
    samples = read_dataset(directory / "references.csv", Reading(), find_pictures=False).items
    matched, _ = match_predictions(read_predictions(directory / "predictions.csv", column), samples)
    return [matched.get(index) for index in range(len(samples))]


@pytest.mark.parametrize(
    ("header", "references", "key_column", "keys"),
    [
        ("id,image_id,file", "1,2,x.jpg 2,1,y.jpg", "image_id", "2 1"),
        ("id,image_id,file", "1,2,x.jpg 2,1,y.jpg", "id", "1 2"),
        ("id,sku,file", "1,2,x.jpg 2,1,y.jpg", "sku", "2 1"),
        ("id,file", "1,000002.jpg 2,000007.jpg", "image_id", "2 7"),
        (
            "image",
            "val/COCO_val2014_000000000007.jpg val/COCO_val2014_000000002014.jpg",
            "image_id",
            "7 2014",
        ),
        ("url,key", "https://x.example/1,k1 https://x.example/2,k2", "file", "0/k1.jpg 0/k2.jpg"),
        ("image_id", "7 8", "file_name", "COCO_val2014_000000000007.jpg 8.jpg"),
    ],
)
def test_predictions_match_by_the_right_id(tmp_path, header, references, key_column, keys):
    references = format_table(*references.split(), header=header)
    predictions = format_table(*keys.split(), header=key_column)
    assert match_files(tmp_path, references, predictions) == ["row 0", "row 1"]


def test_row_id_that_contradicts_the_file_names_is_an_error(tmp_path):
    references = format_table("1,2.jpg", "2,1.jpg", header="id,file")
    with pytest.raises(CutlineError, match="'id' column, or the number in their file names"):
        match_files(tmp_path, references, format_table("1", "2", header="image_id"))


@pytest.mark.parametrize(
    "header",
    ["caption,pred", "text,model_output", "reference,caption", "gt,response", "caption,generated"],
)
def test_prediction_column_is_not_the_references(tmp_path, header):
    predictions = f"image,{header}\na.jpg,a red cup,a mug\n"
    assert match_files(tmp_path, "image,text\na.jpg,a red cup\n", predictions) == ["a mug"]


def test_copied_references_beside_another_column_are_an_error(tmp_path):
    references, predictions = (
        "image,text\na.jpg,A red cup.\n",
        "image,caption,blip\na.jpg,a red cup,a mug\n",
    )
    with pytest.raises(CutlineError, match="caption, blip with prediction_column"):
        match_files(tmp_path, references, predictions)
    assert match_files(tmp_path, references, predictions, "blip") == ["a mug"]
