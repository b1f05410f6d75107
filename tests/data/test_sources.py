"""Archives, dataset cards, `save_to_disk` and Hub repositories."""

import zipfile

import pytest
from dataset_files import (
    build_parquet,
    build_zip,
    embed_images,
    encode_files,
    read_by_content,
    write_files,
)
from mock_hub import start_mock_hub
from support import write_random_image

import cutline
from cutline import CutlineError, Reading, read_dataset
from cutline.data.sources import archives

CARD = """---
configs:
- config_name: no
  data_files: "no/*.csv"
- config_name: en
  default: true
  data_files:
  - split: train
    path: [en/one.csv, "en/t[w]o.csv"]
  - split: test
    path: en/train-like*
dataset_info:
- config_name: en
  features:
  - name: kind
    dtype: {class_label: {names: {'0': cup, '1': jug}}}
---
"""
IMAGES = "img/a.jpg img/b.jpg img/c.jpg img/d.jpg"
FILES = {
    "README.md": CARD,
    "en/one.csv": "image,text,kind\nimg/a.jpg,one,1\n",
    "en/two.csv": "image,text,kind\nb.jpg,two,0\n",
    "en/train-like.csv": "image,text,kind\nimg/c.jpg,three,-1\n",
    "no/alle.csv": "image,text\nimg/d.jpg,fire\n",
}


@pytest.fixture
def hub(tmp_path):
    with start_mock_hub(tmp_path / "home") as hub:
        yield hub


def test_card_declares_files_splits_and_class_names(tmp_path):
    write_files(tmp_path, IMAGES, FILES)
    assert [
        (sample.captions, sample.split, sample.columns) for sample in read_dataset(tmp_path).items
    ] == [
        (("one",), "train", {"kind": "jug"}),
        (("three",), "test", {"kind": ""}),
        (("two",), "train", {"kind": "cup"}),
    ]
    assert read_by_content(tmp_path, dataset_config="no") == {"img/d.jpg": "fire"}


@pytest.mark.parametrize(
    ("card", "config", "message"),
    [
        (
            CARD.replace("  default: true\n", ""),
            None,
            "configs: no, en. Choose one with dataset_config",
        ),
        ("---\ndataset_info: [config_name: en, config_name: no]\n---", None, "configs: en, no"),
        (CARD, "fr", "declares: no, en"),
        (CARD.replace("no/*", "nb/*"), "no", r"declares nb/\*.csv, but no file matches"),
        (CARD.replace("path:", "paths:"), None, "a split and a path"),
        (CARD.replace("no/*", "*a" * 20), "no", "wildcards, the limit"),
        ("---\nconfigs: [\n---\n", None, "cannot read the YAML header"),
    ],
    ids=range(7),
)
def test_invalid_or_ambiguous_card(tmp_path, card, config, message):
    write_files(tmp_path, IMAGES, FILES | {"README.md": card})
    with pytest.raises(CutlineError, match=message):
        read_dataset(tmp_path, Reading(dataset_config=config))


def test_card_that_lists_images_keeps_their_metadata(tmp_path):
    entries = "[{split: train, path: 'x/*.jpg'}, {split: test, path: 'y/*.jpg'}]"
    card = f"---\nconfigs: [{{config_name: default, data_files: {entries}}}]\n---\n"
    table = "file_name,text\nx/a.jpg,one\ny/b.jpg,two\n"
    write_files(tmp_path, "x/a.jpg y/b.jpg", {"README.md": card, "metadata.csv": table})
    assert read_by_content(tmp_path, "split") == {"x/a.jpg": "train", "y/b.jpg": "test"}
    assert read_by_content(tmp_path) == {"x/a.jpg": "one", "y/b.jpg": "two"}


def test_files_of_the_datasets_library_give_its_rows(tmp_path):
    import datasets

    paths = [str(write_random_image(tmp_path / f"{index}.png", index)) for index in range(4)]
    features = {"image": datasets.Image(), "text": datasets.Value("string")}
    features["tags"] = datasets.List(datasets.ClassLabel(names=["red", "old"]))
    columns = {"image": paths, "text": list("abcd"), "tags": [[0], [1, 0], [], [1]]}
    rows = datasets.Dataset.from_dict(columns, datasets.Features(features))
    parts = datasets.DatasetDict(train=rows.select([0, 1, 2]), holdout=rows.select([3]))
    parts.save_to_disk(tmp_path / "saved", num_shards={"train": 2, "holdout": 1})
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "a cached result"})
    samples = sorted(read_dataset(tmp_path / "saved").items, key=lambda sample: sample.captions)
    assert [(sample.captions, sample.split, sample.columns["tags"]) for sample in samples] == [
        (("a",), "train", "red"),
        (("b",), "train", "old; red"),
        (("c",), "train", ""),
        (("d",), "holdout", "old"),
    ]
    assert samples[3].path.read_bytes() == (tmp_path / "3.png").read_bytes()
    assert len(read_dataset(tmp_path / "saved" / "train")) == 3


def test_hub_downloads_only_the_files_of_the_config(hub):
    hub.add_repository("someone/cups", encode_files(IMAGES, FILES | {"video.mp4": "x"}), "dataset")
    assert read_by_content("someone/cups", dataset_config="no") == {"img/d.jpg": "fire"}
    assert sorted(hub.downloads) == ["README.md", "img/d.jpg", "no/alle.csv"]
    hub.downloads.clear()
    assert len(read_dataset("hf://datasets/someone/cups", find_pictures=False)) == 3
    assert sorted(hub.downloads) == ["en/one.csv", "en/train-like.csv", "en/two.csv"]


def test_hub_revision_path_and_offline_use(hub, monkeypatch):
    def build_files(caption):
        return {
            f"{name}/train.parquet": build_parquet(
                image=embed_images("a.jpg"), text=[name + caption]
            )
            for name in "xy"
        }

    hub.add_repository("someone/cups", build_files("1"), "dataset").add_commit(
        build_files("2"), "next"
    )
    assert read_by_content("hf://datasets/someone/cups@next/y") == {"a.jpg": "y2"}
    assert read_by_content("https://huggingface.co/datasets/someone/cups/tree/main/x") == {
        "a.jpg": "x1"
    }
    assert hub.downloads == ["y/train.parquet", "x/train.parquet"]
    with pytest.raises(CutlineError, match="no branch, tag or commit 'old'"):
        read_dataset("someone/cups@old")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert read_by_content("someone/cups@next", data_files=["y/*"]) == {"a.jpg": "y2"}


@pytest.mark.parametrize(
    "files",
    [
        {"a.jpg": "a.jpg", "a.txt": "a cup"},
        {"t.csv": "image,text\na.jpg,a cup\n", "images.zip": build_zip("a.jpg")},
        {"data/all.zip": build_zip("a.jpg", {"a.txt": "a cup"})},
    ],
)
def test_hub_repository_without_a_card(hub, files):
    hub.add_repository("someone/cups", encode_files(files=files), "dataset")
    assert read_by_content("someone/cups") == {"a.jpg": "a cup"}


def test_gated_dataset_says_to_log_in(hub):
    hub.add_repository("someone/cups", encode_files(IMAGES, FILES), "dataset", gated=True)
    with pytest.raises(CutlineError, match=r"gated.*log in"):
        read_dataset("someone/cups")


def test_zip_is_read_like_its_directory_and_repaired_in_the_cache(tmp_path, empty_cache):
    files = encode_files(IMAGES, FILES)
    members = {f"export/{name}": content for name, content in files.items()}
    write_files(tmp_path, files={"d.zip": build_zip(files=members | {"__MACOSX/._a.jpg": "x"})})
    expected = read_by_content(write_files(tmp_path / "plain", files=files))
    read_dataset(tmp_path / "d.zip").items[0].path.write_text("truncated text")
    assert read_by_content(tmp_path / "d.zip") == expected
    assert cutline.cache().sections["pictures"] >= sum(map(len, files.values()))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (build_zip("a.jpg ../b.jpg"), "outside its own directory"),
        (build_zip("a.jpg x\\..\\..\\b.jpg"), "outside its own directory"),
        (build_zip(files={"a.jpg": bytes(200_000)}), "100 times its own size"),
        (build_zip("a.jpg b.jpg c.jpg d.jpg"), "3 files"),
        (build_zip("a.jpg a.jpg/b.jpg"), "Cannot extract"),
        (build_zip("a.jpg")[:-30], "Cannot extract"),
    ],
    ids=range(6),
)
def test_invalid_zip_is_refused(tmp_path, empty_cache, monkeypatch, content, message):
    monkeypatch.setattr(archives, "_MAX_UNCHECKED_BYTES", 1000)
    monkeypatch.setattr(archives, "MAX_ARCHIVE_FILES", 3)
    with pytest.raises(CutlineError, match=message):
        read_dataset(write_files(tmp_path, files={"d.zip": content}) / "d.zip")
    assert not list(tmp_path.rglob("*.jpg"))


def test_zip_with_undeclared_utf8_names(tmp_path):
    content = build_zip("cafXX.jpg").replace(b"cafXX", "café".encode())
    write_files(tmp_path, files={"d.zip": content})
    assert zipfile.ZipFile(tmp_path / "d.zip").namelist() != ["café.jpg"]
    assert read_dataset(tmp_path / "d.zip").items[0].name == "café.jpg"
