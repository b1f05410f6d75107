"""The audit keeps distinct images, and its output does not depend on the cache."""

import shutil
import tarfile

import pytest
from product_shots import draw_bottle
from support import write_jsonl

import cutline
from cutline.utils.cache_directory import get_cache_root

VOLUMES = ("750 ml", "200 ml", "250 ml")
TITLES = [f"brand{index} sample{index} line{index}" for index in range(30)]

pytestmark = pytest.mark.usefixtures("default_encoder")


@pytest.fixture
def rows(tmp_path):
    """Five series of three shots in `tmp_path / "data"`, with unrelated titles."""
    (tmp_path / "data").mkdir()
    rows = [{"file_name": f"{index}.jpg", "caption": TITLES[index]} for index in range(15)]
    for index, row in enumerate(rows):
        image = draw_bottle(index // 3, VOLUMES[index % 3], 128, 8)
        image.save(tmp_path / "data" / row["file_name"], quality=90)
    return rows


def run_audit(directory, rows):
    write_jsonl(directory / "data" / "metadata.jsonl", rows)
    result = cutline.audit(directory / "data", directory / "clean", fit=False)
    return result, cutline.read_dataset(directory / "clean").items


@pytest.mark.parametrize("caption", [None, "", "a bottle"])
def test_look_alikes_are_kept_in_one_split(tmp_path, rows, caption):
    rows = rows if caption is None else [row | {"caption": caption} for row in rows]
    _, samples = run_audit(tmp_path, rows)
    assert ["".join(sample.captions) for sample in samples] == [row["caption"] for row in rows]
    assert len({(index // 3, sample.split) for index, sample in enumerate(samples)}) == 5
    assert len({sample.split for sample in samples}) == 3


def test_look_alikes_across_given_splits_are_reported(tmp_path, rows):
    rows = [row | {"split": "train" if index else "test"} for index, row in enumerate(rows)]
    result, _ = run_audit(tmp_path, rows)
    assert (result.kept, result.counts) == (15, {"look_alike": 2})
    assert {finding.other for finding in result.findings} == {"0.jpg"}


def test_look_alikes_of_a_placeholder_are_not_blank(tmp_path, rows):
    for index in (15, 16):
        shutil.copy(tmp_path / "data" / "0.jpg", tmp_path / "data" / f"{index}.jpg")
        rows.append({"file_name": f"{index}.jpg", "caption": TITLES[index]})
    result, samples = run_audit(tmp_path, rows)
    assert result.counts["blank"] == 3
    assert [sample.name for sample in samples] == [f"{index}.jpg" for index in range(1, 15)]


def test_link_copies_images_stored_in_the_cache(tmp_path, rows):
    with tarfile.open(tmp_path / "shard.tar", "w") as archive:
        for row in rows[:3]:
            archive.add(tmp_path / "data" / row["file_name"], row["file_name"])
    for source, expect_symlink in (("shard.tar", False), ("data", True)):
        output = tmp_path / f"clean-{expect_symlink}"
        cutline.audit(tmp_path / source, output, link=True, fit=False)
        paths = list(output.rglob("*.jpg"))
        assert {path.is_symlink() for path in paths} == {expect_symlink}
        assert not any(path.resolve().is_relative_to(get_cache_root()) for path in paths)
