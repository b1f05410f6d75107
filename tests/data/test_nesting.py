"""Deeply nested input is refused with a message, never with a RecursionError."""

import io
import tarfile

import pytest

from cutline import CutlineError, read_dataset
from cutline.models.model_directory import CONFIG_FILE, ModelDirectory
from cutline.utils.hub import read_checkpoint_json
from cutline.utils.parsing import MAX_NESTING_DEPTH, parse_json, parse_toml


def build_nested_list(depth):
    return "[" * depth + "]" * depth


def test_limit_is_inclusive():
    text = build_nested_list(MAX_NESTING_DEPTH)
    assert str(parse_json(text)) == text
    with pytest.raises(ValueError, match="100 levels"):
        parse_json(f"[{text}]")


@pytest.mark.parametrize("text", ["a." * 200 + "a = 1", f"a = {build_nested_list(2000)}"], ids=len)
def test_nested_toml(text):
    with pytest.raises(ValueError, match="100 levels"):
        parse_toml(text)


@pytest.mark.parametrize("depth", [2000, 500_000])
@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("rows.jsonl", '{"file_name": "a.jpg", "tags": %s}'),
        ("rows.json", '[{"file_name": "a.jpg", "tags": %s}]'),
        ("coco.json", '{"images": [{"id": 1, "tags": %s}]}'),
        ("shard.tar", '{"tags": %s}'),
    ],
)
def test_nested_dataset(tmp_path, name, template, depth):
    content = (template % build_nested_list(depth)).encode()
    (path := tmp_path / name).write_bytes(content)
    if path.suffix == ".tar":
        with tarfile.open(path, "w") as shard:
            member = tarfile.TarInfo("a.json")
            member.size = len(content)
            shard.addfile(member, io.BytesIO(content))
    with pytest.raises(CutlineError, match=f"{name}.*100 levels"):
        read_dataset(path)


def test_nested_model_files(tmp_path):
    (path := tmp_path / CONFIG_FILE).write_text(build_nested_list(500_000))
    with pytest.raises(CutlineError, match=CONFIG_FILE):
        ModelDirectory.open(tmp_path)
    with pytest.raises(CutlineError, match=CONFIG_FILE):
        read_checkpoint_json(path)
