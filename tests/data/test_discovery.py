"""Which files of a directory are read, which splits they give, and what is said about the rest."""

import logging

import pytest
from dataset_files import (
    build_parquet,
    build_tar,
    build_zip,
    embed_images,
    format_jsonl,
    read_by_content,
    write_files,
)

from cutline import CutlineError, Reading, read_dataset
from cutline.utils.progress import logger

SIDECARS = {"a.txt": "a red cup", "b.txt": "a blue jug"}
TABLE = "image,caption\na.jpg,a red cup\nb.jpg,a blue jug\n"
OTHER_TABLE = "image,caption\na.jpg,une tasse\nb.jpg,un pot\n"
EXPECTED = {"a.jpg": "a red cup", "b.jpg": "a blue jug"}


def format_table(names):
    return "image,caption\n" + "".join(f"{name},about {name}\n" for name in names.split())


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(logger, "propagate", True)
    monkeypatch.setattr(logger, "handlers", [])
    caplog.set_level(logging.INFO, "cutline")
    return lambda level: [record.message for record in caplog.records if record.levelname == level]


LAYOUTS = {
    "scores": (SIDECARS | {"scores.csv": "image,score\na.jpg,5\n"}, None),
    "metadata-without-captions": (SIDECARS | {"metadata.csv": "file_name,size\na.jpg,5\n"}, None),
    "settings": (SIDECARS | {"config.json": {"model": "big one"}, "notes.txt": "To do\n"}, None),
    "backup": (SIDECARS | {"backup.tar": build_tar("a.jpg")}, None),
    "same-captions": (SIDECARS | {"captions.csv": TABLE}, None),
    "two-formats": ({"t.csv": TABLE, "t.json": EXPECTED}, None),
    "json-sidecars": (
        {"a.json": {"caption": "a red cup"}, "b.jpg.json": {"caption": "a blue jug"}},
        None,
    ),
    "confidence": (
        {"t.csv": TABLE.replace("\n", ",0.9,Jo\n").replace("0.9,Jo", "confidence,by", 1)},
        None,
    ),
    "scored": ({"t.csv": "photo,alt,confidence\na.jpg,a red cup,1\nb.jpg,a blue jug,0.5\n"}, None),
    "boxes": ({"t.csv": TABLE, "a.txt": "0 0.5 0.5 0.1 0.1", "b.txt": "1 0.5 0.5 0.1 0.1"}, None),
    "zipped-captions": ({"annotations.zip": build_zip(files={"t.csv": TABLE})}, None),
    "unrelated-table": (SIDECARS | {"shops.csv": "id,description\n7,in town\n"}, "shops.csv"),
    "comments": (SIDECARS | {"review.csv": "image,comment\na.jpg,too dark\n"}, "review.csv"),
    "malformed": (SIDECARS | {"log.csv": "when,what\n1,2\n"}, "log.csv"),
    "keywords": ({"captions.txt": TABLE, "keywords.txt": "a.jpg\tcup red\n"}, "keywords.txt"),
    "plot": ({"t.json": EXPECTED, "t.png": "x"}, None),
    "orphan": (SIDECARS | {"c.txt": "a lost hat"}, "c.txt"),
    "outranked-table": ({"metadata.csv": TABLE, "french.csv": OTHER_TABLE}, "french.csv"),
    "outranked-sidecar": ({"metadata.csv": TABLE, "a.txt": "a mug"}, "a.txt"),
    "unknown-column": (
        {"t.csv": TABLE, "fr.csv": OTHER_TABLE.replace("caption", "titre")},
        "fr.csv",
    ),
    "unsupported": ({"t.csv": TABLE, "captions.pkl": "x"}, "captions.pkl"),
}


@pytest.mark.parametrize(("files", "unread_name"), LAYOUTS.values(), ids=LAYOUTS)
def test_no_file_hides_the_captions_or_is_ignored_in_silence(
    tmp_path, messages, files, unread_name
):
    assert read_by_content(write_files(tmp_path, "a.jpg b.jpg", files)) == EXPECTED
    assert [unread_name in text for text in messages("WARNING")] == [True] * bool(unread_name)


def test_table_without_captions_adds_its_columns_to_sidecars(tmp_path):
    write_files(tmp_path, "x/a.jpg", {"x/a.txt": "a cup", "info.csv": "image,label\na.jpg,cup\n"})
    assert read_dataset(tmp_path).get_column("label") == ["cup"]


@pytest.mark.parametrize(
    ("files", "names", "pattern"),
    [
        ({"v1.csv": OTHER_TABLE, "v2.csv": TABLE}, "v1.csv, v2.csv", "v2.csv"),
        ({"t.csv": OTHER_TABLE} | SIDECARS, r"t.csv.*a\.txt", "**/*.txt"),
        ({"fr/train.csv": OTHER_TABLE, "en/train.csv": TABLE}, "en/train.csv, fr/train.csv", "en"),
        (
            {
                f"{language}/{name}": text
                for language in ("en", "fr")
                for name, text in SIDECARS.items()
            },
            "en, fr",
            "en/**",
        ),
        (
            {
                f"{language}/train-00000-of-00001.parquet": build_parquet(
                    image=embed_images("a.jpg b.jpg"), caption=captions
                )
                for language, captions in {"en": list(EXPECTED.values()), "fr": ["x", "y"]}.items()
            },
            "en/train.*fr/train",
            "en/*",
        ),
    ],
)
def test_two_readings_are_an_error_that_an_option_resolves(tmp_path, files, names, pattern):
    write_files(tmp_path, "a.jpg b.jpg", files)
    with pytest.raises(CutlineError, match=f"{names}.*data_files"):
        read_dataset(tmp_path)
    assert read_by_content(tmp_path, data_files=[pattern]) == EXPECTED


@pytest.mark.parametrize(
    ("images", "texts"),
    [
        ("a.jpg b.jpg", "text/a.txt text/b.jpg.txt"),
        ("img/a.jpg img/b.jpg", "a.txt b.txt"),
        ("train/img/0.jpg test/img/0.jpg", "train/txt/0.txt test/txt/0.txt"),
        ("img/cat/0.jpg img/dog/0.jpg", "txt/cat/0.txt txt/dog/0.txt"),
        ("train/a.jpg val/b.jpg masks/a.png", "captions/a.txt captions/b.txt"),
    ],
)
def test_captions_in_a_parallel_directory(tmp_path, images, texts):
    files = {
        name: f"about {image}" for name, image in zip(texts.split(), images.split(), strict=False)
    }
    write_files(tmp_path, images, files | {"labels/a.txt": "0 0.5 0.5 0.1 0.1"})
    captioned = {name: text for name, text in read_by_content(tmp_path).items() if text}
    assert captioned == {text.removeprefix("about "): text for text in files.values()}


def test_directory_of_captions_with_the_images_option(tmp_path):
    write_files(tmp_path / "text", files=SIDECARS)
    images = write_files(tmp_path / "photos", "a.jpg b.jpg")
    assert read_by_content(tmp_path / "text", images=images) == EXPECTED


SPARK_NAME = "part-0000{}-0a1b2c3d-1111-2222-3333-0123456789ab-c000"
SHARDS = {
    "numbered": {"batch_1.csv": format_table("a.jpg"), "batch_2.csv": format_table("b.jpg")},
    "directories": {"x/t.csv": format_table("a.jpg"), "y/t.csv": format_table("b.jpg")},
    "spark-csv": {
        f"out.csv/{SPARK_NAME.format(0)}.csv": "a.jpg,about a.jpg\n",
        f"out.csv/{SPARK_NAME.format(1)}.csv": "",
        f"out.csv/{SPARK_NAME.format(2)}.csv": "b.jpg,about b.jpg\n",
        "out.csv/_SUCCESS": "",
    },
    "spark-json": {
        f"out.json/{SPARK_NAME.format(index)}.json": format_jsonl(
            {"image": name, "text": f"about {name}"}
        )
        for index, name in enumerate(["a.jpg", "b.jpg"])
    },
}


@pytest.mark.parametrize("files", SHARDS.values(), ids=SHARDS)
def test_shards_are_one_dataset(tmp_path, files):
    write_files(tmp_path, "a.jpg b.jpg", files)
    for source in (tmp_path, *tmp_path.glob("out.*")):
        assert read_by_content(source) == {name: f"about {name}" for name in EXPECTED}


def test_spark_escapes_quotes_with_a_backslash(tmp_path):
    write_files(tmp_path, "a.jpg", {"part-00000.csv": 'image,text\na.jpg,"a \\"big\\" cup, red"\n'})
    assert read_by_content(tmp_path) == {"a.jpg": 'a "big" cup, red'}


def test_malformed_shard_is_an_error(tmp_path):
    write_files(tmp_path, "a.jpg b.jpg", {"s-1.csv": TABLE, "s-2.csv": 'image,caption\nc.jpg,"x'})
    with pytest.raises(CutlineError, match=r"s-2\.csv, row 2"):
        read_dataset(tmp_path)


TWO_SPLITS = {
    "directories": ("train2017/a.jpg test2017/b.jpg", {"t.csv": TABLE}),
    "sidecar-directories": ("seg_train/x/a.jpg seg_test/x/b.jpg", {}),
    "inner-directory": ("dev/train/a.jpg dev/test/b.jpg", {}),
    "class-in-split": ("train/test/a.jpg test/bus/b.jpg", {}),
    "column-values": ("a.jpg b.jpg", {"t.csv": "image,text,group\na.jpg,x,Train\nb.jpg,y,TEST\n"}),
    "column-wins": ("test/a.jpg train/b.jpg", {"t.csv": "image,split\na.jpg,train\nb.jpg,test\n"}),
    "lists": ("a.jpg b.jpg", {"t.csv": TABLE, "train.txt": "a.jpg\n", "test_ids.txt": "b\n"}),
    "lists-win": (
        "val/a.jpg train/b.jpg",
        {"sets/train.txt": "x/a.jpg", "sets/test.txt": "x/b.jpg"},
    ),
    "json-lists": ("a.jpg b.jpg", {"t.csv": TABLE, "splits.json": {"train": ["a"], "test": ["b"]}}),
    "table-lists": ("a.jpg b.jpg", {"t.csv": TABLE, "train.csv": "id\na\n", "test.csv": "id\nb\n"}),
    "json-by-split": ("a.jpg b.jpg", {"t.json": {"train": {"a.jpg": "x"}, "test": {"b.jpg": "y"}}}),
    "shared-word": (
        "a.jpg b.jpg",
        {
            "training_set_train.csv": format_table("a.jpg"),
            "training_set_test.csv": format_table("b.jpg"),
        },
    ),
    "outer-word": (
        "a.jpg b.jpg",
        {"test_run/train.csv": format_table("a.jpg"), "test_run/test.csv": format_table("b.jpg")},
    ),
    "whole-and-parts": (
        "a.jpg b.jpg",
        {
            "all.csv": format_table("a.jpg b.jpg"),
            "train.csv": format_table("a.jpg"),
            "test.csv": format_table("b.jpg"),
        },
    ),
    "partitions": (
        "a.jpg b.jpg",
        {
            "split=train/part-00000.csv": format_table("a.jpg"),
            "split=test/part-00000.csv": format_table("b.jpg"),
        },
    ),
    "tar-members": ("", {"s.tar": build_tar("train/a.jpg test/b.jpg")}),
    "archives": ("", {"train.zip": build_zip("a.jpg"), "test.zip": build_zip("b.jpg")}),
}


@pytest.mark.parametrize(("images", "files"), TWO_SPLITS.values(), ids=TWO_SPLITS)
def test_declared_splits_are_kept(tmp_path, images, files):
    splits = read_by_content(write_files(tmp_path, images, files), "split")
    assert {name[-5:]: split for name, split in splits.items()} == {
        "a.jpg": "train",
        "b.jpg": "test",
    }


def test_list_of_test_images_does_not_claim_their_namesakes(tmp_path):
    files = {"captions.csv": format_table("train/0.jpg"), "test.csv": "image\n0.jpg\n"}
    assert read_dataset(write_files(tmp_path, "train/0.jpg test/0.jpg", files)).splits == []


@pytest.mark.parametrize("classes", ["valid invalid", "train tram", "train_station test_tube bus"])
def test_class_named_like_a_split_is_a_label(tmp_path, classes):
    dataset = read_dataset(write_files(tmp_path, [f"{name}/1.jpg" for name in classes.split()]))
    assert (dataset.splits, dataset.get_column("label")) == ([], sorted(classes.split()))


@pytest.mark.parametrize(
    ("name", "images"),
    [("karpathy_train.csv", "train2014/a.jpg val2014/b.jpg"), ("t.csv", "train/a.jpg train/b.jpg")],
)
def test_image_directories_that_declare_no_split(tmp_path, name, images):
    assert read_dataset(write_files(tmp_path, images, {name: TABLE}) / name).splits == []


def test_one_line_says_what_was_read(tmp_path, messages):
    files = {"train.csv": format_table("a.jpg b.jpg a.jpg"), "dev.csv": format_table("c.jpg")}
    read_dataset(read_dataset(write_files(tmp_path, "a.jpg b.jpg c.jpg", files)))
    assert messages("INFO") == [
        f"Read dev.csv, train.csv in {tmp_path} (table; image column: image; caption column: "
        "caption): 3 images, 4 captions; train 2, validation 1."
    ]


def test_line_names_the_text_columns_of_a_table_without_captions(tmp_path, messages):
    read_dataset(
        write_files(tmp_path, files={"t.csv": TABLE.replace("caption", "title")}), Reading()
    )
    assert "no caption column; caption_column can name title" in messages("INFO")[0]
