import json

import pytest
from huggingface_hub import constants

from cutline import CutlineError
from cutline.utils.hub import download_snapshot, list_weight_files

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def create_checkpoint(directory, file_names, indexed_names=None):
    for name in (*file_names, "model_old.safetensors", "model (1).safetensors"):
        (directory / name).touch()
    if indexed_names is not None:
        weight_map = {f"tensor{index}": name for index, name in enumerate(indexed_names)}
        index_path = directory / "model.safetensors.index.json"
        index_path.write_text(json.dumps({"weight_map": weight_map}))
    return directory


@pytest.mark.parametrize(
    ("file_names", "indexed_names", "expected"),
    [
        (["model.safetensors", *SHARDS], SHARDS, ["model.safetensors"]),
        ([*SHARDS, "model-00003-of-00003.safetensors"], SHARDS * 2, SHARDS),
        (["part.safetensors"], ["part.safetensors"], ["part.safetensors"]),
        (SHARDS, None, SHARDS),
    ],
)
def test_stray_weight_files_are_ignored(tmp_path, file_names, indexed_names, expected):
    directory = create_checkpoint(tmp_path, file_names, indexed_names)
    assert [path.name for path in list_weight_files(directory)] == expected


@pytest.mark.parametrize(
    ("file_names", "indexed_names", "message"),
    [
        ([], None, "has no model.safetensors"),
        (SHARDS[:1], None, "no complete set of shards"),
        (SHARDS[:1], SHARDS, SHARDS[1]),
        (SHARDS, ["../model.safetensors"], "not in its directory"),
        (SHARDS, [], "no 'weight_map'"),
    ],
)
def test_incomplete_checkpoint_is_rejected(tmp_path, file_names, indexed_names, message):
    with pytest.raises(CutlineError, match=message):
        list_weight_files(create_checkpoint(tmp_path, file_names, indexed_names))


def test_download_limits_the_metadata_timeout_and_restores_it(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    timeouts = []

    def record_timeout(name, **_):
        timeouts.append(constants.HF_HUB_ETAG_TIMEOUT)
        return name

    monkeypatch.setattr("huggingface_hub.snapshot_download", record_timeout)
    download_snapshot("owner/name", "dataset", None)
    assert timeouts[0] * 1000 < 2**31
    assert constants.HF_HUB_ETAG_TIMEOUT == 1_500_000_000
