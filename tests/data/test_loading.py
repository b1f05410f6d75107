"""`read_dataset` on each supported layout."""

import json
import tarfile
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
from support import write_jsonl, write_random_image

from cutline import CutlineError, Reading, read_dataset
from cutline.utils.atomic_io import atomic_write_directory

CAPTIONS = {"a.jpg": ("A dog.", "A pup."), "b.jpg": ("A cat.",)}
PAIRS = [(name, caption) for name, captions in CAPTIONS.items() for caption in captions]


def write_flickr(directory):
    lines = [f"{name}#{index}\t{caption}\n" for index, (name, caption) in enumerate(PAIRS)]
    (directory / "Flickr8k.token.txt").write_text("".join(lines))


def write_kaggle(directory):
    (directory / "captions.txt").write_text("image,caption\n" + "\n".join(map(",".join, PAIRS)))


def write_metadata_table(directory):
    rows = [
        {"file_name": f"images/{name}", "text": captions} for name, captions in CAPTIONS.items()
    ]
    write_jsonl(directory / "metadata.jsonl", rows)


def write_coco(directory):
    ids = {"a.jpg": 7, "b.jpg": 9}
    content = {
        "images": [{"id": key, "file_name": name} for name, key in ids.items()],
        "annotations": [{"image_id": ids[name], "caption": caption} for name, caption in PAIRS],
    }
    (directory / "annotations").mkdir()
    (directory / "annotations" / "captions.json").write_text(json.dumps(content))


def write_karpathy(directory):
    images = [
        {
            "filepath": "images",
            "filename": name,
            "sentences": [{"raw": caption} for caption in captions],
        }
        for name, captions in CAPTIONS.items()
    ]
    (directory / "dataset.json").write_text(json.dumps({"images": images}))


def write_sidecars(directory):
    for name, captions in CAPTIONS.items():
        (directory / "images" / name).with_suffix(".txt").write_text("\n".join(captions))


def write_parquet(directory):
    embedded = [
        {"bytes": (directory / "images" / name).read_bytes(), "path": name} for name in CAPTIONS
    ]
    table = pyarrow.table({"image": embedded, "caption": list(CAPTIONS.values())})
    pyarrow.parquet.write_table(table, directory / "part-0.parquet")


def write_webdataset(directory):
    with tarfile.open(directory / "shard-0.tar", "w") as shard:
        for name, captions in CAPTIONS.items():
            shard.add(directory / "images" / name, name)
            metadata_path = write_jsonl(directory.parent / "extra.json", [{"caption": captions}])
            shard.add(metadata_path, name.replace("jpg", "json"))


@pytest.fixture
def directory(tmp_path):
    for seed, name in enumerate(CAPTIONS):
        write_random_image(tmp_path / "data" / "images" / name, seed)
    return tmp_path / "data"


@pytest.mark.parametrize(
    "write_layout",
    [
        write_flickr,
        write_kaggle,
        write_metadata_table,
        write_coco,
        write_karpathy,
        write_sidecars,
        write_parquet,
        write_webdataset,
    ],
)
def test_every_layout_is_detected_without_options(directory, write_layout):
    write_layout(directory)
    actual = {sample.path.read_bytes(): sample.captions for sample in read_dataset(directory).items}
    assert actual == {
        (directory / "images" / name).read_bytes(): captions for name, captions in CAPTIONS.items()
    }


def test_token_file_with_csv_quoting(directory):
    (directory / "a.token.txt").write_text('"a.jpg#0";"A ""big"" dog"\nb.jpg#0\t"Hi" , it says\n')
    assert [sample.captions for sample in read_dataset(directory).items] == [
        ('A "big" dog',),
        ('"Hi" , it says',),
    ]


@pytest.mark.parametrize("name", ["Val", " VALID. ", "ｄｅｖ"])
def test_split_names_are_normalized(directory, name):
    write_jsonl(directory / "metadata.jsonl", [{"file_name": "a.jpg", "split": name}])
    assert read_dataset(directory).splits == ["validation"]


def test_directory_names_give_labels_and_splits(tmp_path):
    write_random_image(tmp_path / "train" / "cat" / "1.jpg")
    write_random_image(tmp_path / "val" / "dog" / "1.JPG")
    samples = read_dataset(tmp_path, Reading(caption_column="label")).items
    assert [(sample.split, sample.captions, sample.columns["label"]) for sample in samples] == [
        ("train", ("cat",), "cat"),
        ("validation", ("dog",), "dog"),
    ]


@pytest.mark.parametrize(
    "name", ["../outside.jpg", "images/../../outside.jpg", "..\\outside.jpg", None]
)
def test_path_outside_the_directory_needs_allow_outside(directory, name):
    outside = write_random_image(directory.parent / "outside.jpg")
    write_jsonl(directory / "metadata.jsonl", [{"file_name": name or str(outside), "caption": "x"}])
    with pytest.raises(CutlineError, match=r"row 1.*allow_outside=True"):
        read_dataset(directory)
    assert read_dataset(directory, Reading(allow_outside=True)).items[0].path == outside


def test_cutline_outputs_are_not_read_as_annotations(directory):
    write_kaggle(directory)
    before = read_dataset(directory)
    with atomic_write_directory(directory / "audit") as output:
        write_random_image(output / "images" / "a.jpg")
        write_metadata_table(output)
    write_jsonl(
        directory / "out.jsonl", [{"file_name": "a.jpg", "caption": "x", "confidence": 0.5}]
    )
    write_jsonl(
        directory / "scores.jsonl", [{"file_name": "a.jpg", "caption": "x", "rouge_l": 0.5}]
    )
    assert read_dataset(directory) == before


def test_join_and_pattern_add_columns(directory, tmp_path):
    write_coco(directory)
    (tmp_path / "more.csv").write_text("Image,Owner\nA.JPG,Ann\n")
    instances = {
        "images": [{"id": 7, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 7, "category_id": 1}],
        "categories": [{"id": 1, "name": "dog", "supercategory": "animal"}],
    }
    joins = [tmp_path / "more.csv", write_jsonl(tmp_path / "instances.json", [instances])]
    dataset = read_dataset(directory, Reading(join=joins, pattern=[r"A (?P<pet>\w+)"]))
    assert dataset.get_column("owner") == ["Ann", ""]
    assert dataset.get_column("supercategories") == ["animal", ""]
    assert dataset.get_column("pet") == ["dog", "cat"]


def test_flickr8k_keeps_its_splits(real_data_directory):
    samples = read_dataset(real_data_directory / "flickr8k").items
    assert Counter(sample.split for sample in samples) == {
        "train": 6000,
        "validation": 1000,
        "test": 1000,
        None: 91,
    }
    assert {len(sample.captions) for sample in samples} == {5}
