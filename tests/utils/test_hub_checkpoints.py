"""Downloading transformers checkpoints from a mock hub, and reading their processors."""

import json
from pathlib import Path

import pytest
from mock_hub import start_mock_hub

from cutline import CutlineError
from cutline.utils.hub import (
    is_hub_model_id,
    parse_model_id,
    read_processor_config,
    resolve_checkpoint_directory,
)


@pytest.mark.parametrize(
    ("text", "revision"),
    [
        ("owner/name", None),
        ("owner/name@v1.0", "v1.0"),
        ("owner/name@refs/pr/2", "refs/pr/2"),
        ("hf://owner/name@dev", "dev"),
        ("https://huggingface.co/owner/name/", None),
        ("https://huggingface.co/owner/name/tree/dev", "dev"),
    ],
)
def test_model_id_survives_conversion_to_a_path(text, revision):
    assert is_hub_model_id(Path(text))
    assert parse_model_id(Path(text).as_posix()) == ("owner/name", revision)


def test_local_paths_are_not_model_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    for text in ("model", "models/typo", "models/typo@1", "a/b/tree/c", "/a/b", "../a"):
        assert not is_hub_model_id(Path(text))


def test_processor_saved_by_transformers_is_read(tmp_path):
    import transformers
    from tokenizers import Tokenizer, models

    tokenizer = transformers.TokenizersBackend(tokenizer_object=Tokenizer(models.BPE()))
    image_processor = transformers.SiglipImageProcessorPil(image_mean=[0.1, 0.2, 0.3], resample=1)
    transformers.SiglipProcessor(image_processor, tokenizer).save_pretrained(tmp_path)
    assert not (tmp_path / "preprocessor_config.json").exists()
    config = read_processor_config(tmp_path)
    assert (config["image_mean"], config["resample"]) == ([0.1, 0.2, 0.3], 1)


def test_only_the_required_files_of_a_revision_are_downloaded(tmp_path):
    required = {
        "config.json": b"{}",
        "model.safetensors": b"weights",
        "processor_config.json": json.dumps({"image_processor": {"resample": 3}}).encode(),
    }
    unused = dict.fromkeys(["pytorch_model.bin", "model_old.safetensors", "onnx/model.onnx"], b"x")
    with start_mock_hub(tmp_path) as hub:
        hub.add_repository("owner/name", {"config.json": b"{}"}).add_commit(required | unused, "v2")
        directory = resolve_checkpoint_directory("owner/name@v2")
        assert read_processor_config(directory) == {"resample": 3}
        assert sorted(hub.downloads) == sorted(required)
        hub.requests.clear()
        assert resolve_checkpoint_directory("owner/name@v2") == directory
        assert not hub.requests
        with pytest.raises(CutlineError, match=r"has no preprocessor_config\.json"):
            read_processor_config(resolve_checkpoint_directory("owner/name"))
