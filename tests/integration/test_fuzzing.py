"""For any file content, a reader returns a result or raises `CutlineError`.

CUTLINE_TEST_ROUNDS multiplies the number of cases.
"""

import contextlib
import io
import json
import os
import random
import tarfile
import unicodedata

import openpyxl
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from dataset_files import build_zip
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write_random_image

import cutline
from cutline import CutlineError
from cutline.complexity.text_dataset import read_text_dataset
from cutline.data.predictions import read_predictions
from cutline.evaluation.metrics.ptb_tokenizer import tokenize
from cutline.reviewing.answers import AnswerFile
from cutline.training.recipe_loader import RecipeLayers

CASE_COUNT = 150 * int(os.environ.get("CUTLINE_TEST_ROUNDS", "1"))
ROWS = [
    {"file_name": f"{stem}.jpg", "caption": f"A café, {stem}", "split": "train"} for stem in "ab"
]
COCO = {
    "images": [{"id": 1, "file_name": "a.jpg"}],
    "annotations": [{"image_id": 1, "caption": "A dog", "category_id": 2}],
    "categories": [{"id": 2, "name": "dog", "supercategory": "animal"}],
}
KARPATHY = {"images": [{"filename": "a.jpg", "split": "val", "sentences": [{"raw": "A dog"}]}]}
TASKS = [
    {
        "data": {"image": "a.jpg"},
        "annotations": [{"result": [{"from_name": "caption", "value": {"text": ["A dog"]}}]}],
    }
]
CHATS = [
    {
        "messages": [
            {"role": "user", "content": [{"image_url": {"url": "a.jpg"}}]},
            {"role": "assistant", "content": "A dog"},
        ]
    }
]
NESTED = {"train": {"a": {"meta": {"captions": [{"text": "A dog"}]}}, "b": {"meta": {}}}}
INVALID_VALUES = [
    None,
    True,
    -1,
    1e400,
    2**70,
    "",
    "\0",
    "\ud800",
    "../x",
    "a" * 300,
    [],
    [[]],
    {},
    {"a": {}},
]
SPECIAL_BYTES = [
    b'"',
    b"\0",
    b"\n",
    b"\r",
    b",",
    b"\t",
    b"\xff\xfe",
    b"[",
    b"{",
    b"#",
    b"=",
    b"\\ud800",
]


def write_to_bytes(write):
    write(content := io.BytesIO())
    return content.getvalue()


def write_workbook(file):
    workbook = openpyxl.Workbook()
    for row in (ROWS[0], *(row.values() for row in ROWS)):
        workbook.active.append(list(row))
    workbook.save(file)


def write_shard(file):
    with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in (("a.jpg", b"jpeg"), ("a.txt", b"A dog"), ("a.json", b'{"n": 1}')):
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    file.truncate(3584)


FILES = {
    "metadata.csv": b'file_name,caption,split\na.jpg,"A dog, wet",train\nb.jpg,A cat,test\n',
    "metadata.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS).encode(),
    "coco.json": json.dumps(COCO).encode(),
    "Flickr8k.token.txt": b"a.jpg#0\tA dog\nb.jpg#0\tA cat\n",
    "stock.xlsx": write_to_bytes(write_workbook),
    "rows.parquet": write_to_bytes(
        lambda file: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), file)
    ),
    "shard.tar": write_to_bytes(write_shard),
    "rows.arrow": write_to_bytes(
        lambda file: pyarrow.feather.write_feather(pyarrow.Table.from_pylist(ROWS), file)
    ),
    "packed.zip": build_zip("a.jpg", {"a.txt": "A dog"}),
    "README.md": b"---\nconfigs:\n- config_name: a\n  data_files: [{split: b, path: '*'}]\n---",
    "recipe.toml": b"[encoder]\nmerges = [1, 2]\n[[by_size]]\n"
    b"up_to_captions = 9\ntraining.rate = 1.0\n",
    "answers.jsonl": b'{"cutline_answers": 1}\n{"question": "q", "rater": "r", "mode": "rate", '
    b'"file_name": "a", "captions": ["c"], "value": 3, "time": ""}\n',
}


def mutate_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        offset, replacement = (
            rng.randrange(len(content) + 1),
            rng.choice([*SPECIAL_BYTES, rng.randbytes(2)]),
        )
        content[offset : offset + rng.choice([0, 1, len(replacement), len(replacement), 20])] = (
            replacement
        )
    return bytes(content)


def mutate_json(value, rng):
    """Replace one nested value with a value of another type, keeping the JSON valid."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        copy = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[key] = mutate_json(value[key], rng)
        return copy
    return rng.choice(INVALID_VALUES)


def count_successful_reads(path, valid_table):
    """Run each reader that applies to `path`, and count those that accept it."""
    readers = {
        "recipe.toml": [lambda: RecipeLayers.load(str(path), ()).resolve(5)],
        "README.md": [lambda: cutline.read_dataset(path.parent)],
        "answers.jsonl": [AnswerFile(path).read],
    }.get(path.name) or [
        lambda: cutline.read_dataset(path),
        lambda: read_text_dataset(path, cutline.Reading()),
        lambda: cutline.read_dataset(valid_table, cutline.Reading(join=[path])),
        lambda: read_predictions(path),
    ]
    success_count = 0
    for reader in readers:
        with contextlib.suppress(CutlineError):
            reader()
            success_count += 1
    return success_count


@pytest.fixture
def valid_table(tmp_path):
    for name in "ab":
        write_random_image(tmp_path / f"{name}.jpg")
    (path := tmp_path / "valid.json").write_text(json.dumps(ROWS))
    return path


@pytest.mark.parametrize("name", FILES)
def test_corrupt_files(name, valid_table):
    rng, path = random.Random(name), valid_table.with_name(name)
    path.write_bytes(FILES[name])
    assert count_successful_reads(path, valid_table)
    for _ in range(CASE_COUNT):
        path.write_bytes(mutate_bytes(FILES[name], rng))
        count_successful_reads(path, valid_table)


@pytest.mark.parametrize(
    "content",
    [ROWS, COCO, KARPATHY, TASKS, CHATS, NESTED],
    ids=["rows", "coco", "karpathy", "tasks", "chats", "nested"],
)
def test_json_with_wrong_types(content, valid_table):
    rng, path = random.Random(0), valid_table.with_name("data.json")
    success_count = 0
    for _ in range(CASE_COUNT):
        path.write_text(json.dumps(mutate_json(content, rng)))
        success_count += count_successful_reads(path, valid_table)
    assert 0 < success_count < 4 * CASE_COUNT


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "gif", "bmp", "tif", "avif", "ppm"])
def test_corrupt_images(suffix, tmp_path):
    rng = random.Random(suffix)
    content = write_random_image(tmp_path / f"a.{suffix}", size=(12, 9)).read_bytes()
    for _ in range(CASE_COUNT * (15 if suffix == "tif" else 1)):  # any tag can hold any type
        with contextlib.suppress(cutline.PictureError):
            assert cutline.load_picture(mutate_bytes(content, rng)).mode == "RGB"


TEXT_FRAGMENTS = [
    *"aZé猫 \n.,'’\"-$1&<>/@:\u0301\u200b\ud800",
    "n't",
    "http://",
    "U.S.",
    "&amp;",
    "...",
]


@settings(max_examples=CASE_COUNT)
@given(st.lists(st.sampled_from(TEXT_FRAGMENTS) | st.characters(), max_size=40).map("".join))
def test_ptb_tokens_are_single_spaced_and_keep_every_letter(text):
    tokens = tokenize(text)
    assert tokens == " ".join(filter(None, tokens.split(" ")))
    assert "\n" not in tokens
    assert tokens.count("z") >= unicodedata.normalize("NFC", text).count("Z")
