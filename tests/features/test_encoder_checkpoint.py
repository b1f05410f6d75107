"""Each tower of a SigLIP checkpoint is downloaded alone, and gives the whole file's results."""

import shutil

import numpy as np
import pytest
from mock_hub import start_mock_hub
from safetensors.numpy import load_file
from support import read_directory_contents

from cutline import CutlineError
from cutline.features.extractor import load_default_extractor
from cutline.features.text_embeddings import TextEmbedder
from cutline.utils import remote_weights

NAME, WEIGHTS = "owner/siglip", "model.safetensors"


@pytest.fixture
def checkpoint(hub):
    [directory] = hub.glob("models--google--siglip*/snapshots/*")
    return directory


@pytest.fixture
def mock_hub(checkpoint, tmp_path, empty_cache):
    with start_mock_hub(tmp_path / "home") as server:
        server.add_repository(NAME, checkpoint)
        yield server


def read_converted_files(extractor):
    return {path.name: data for path, data in read_directory_contents(extractor.directory).items()}


def test_towers_are_downloaded_on_demand_and_then_work_offline(
    mock_hub, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr(remote_weights, "_CHUNK_BYTES", 30_001)
    weights, file_size = load_file(checkpoint / WEIGHTS), (checkpoint / WEIGHTS).stat().st_size
    text_size = sum(weights[name].nbytes for name in weights if name.startswith("text_model."))
    extractor = load_default_extractor(NAME)
    embedder = TextEmbedder(extractor, "cpu")
    assert embedder.is_available
    assert mock_hub.range_byte_count == pytest.approx(file_size - text_size, abs=16)
    embeddings = embedder.embed_captions(["a card", "of type"])
    assert mock_hub.range_byte_count == pytest.approx(file_size, abs=16)
    assert WEIGHTS not in mock_hub.downloads

    mock_hub.requests.clear()
    TextEmbedder(load_default_extractor(NAME), "cpu").embed_captions(["a new caption"])
    assert mock_hub.requests == []

    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "other-cache"))
    expected = load_default_extractor(str(checkpoint))
    assert extractor.get_cache_key("int8") == expected.get_cache_key("int8")
    assert read_converted_files(extractor) == read_converted_files(expected)
    expected_embeddings = TextEmbedder(expected, "cpu").embed_captions(["a card", "of type"])
    np.testing.assert_array_equal(embeddings, expected_embeddings)


def test_server_without_ranges_sends_the_whole_file(mock_hub, checkpoint):
    mock_hub.supports_ranges = False
    revision = load_default_extractor(NAME).config.revision
    assert revision == load_default_extractor(str(checkpoint)).config.revision


def test_sharded_checkpoint_is_downloaded_whole(mock_hub, checkpoint, tmp_path):
    directory = shutil.copytree(checkpoint, tmp_path / "sharded")
    (directory / WEIGHTS).rename(directory / (shard := "model-00001-of-00001.safetensors"))
    mock_hub.add_repository(NAME, directory)
    load_default_extractor(NAME)
    assert shard in mock_hub.downloads


def test_truncated_file_is_an_error_and_is_not_cached(mock_hub, checkpoint, empty_cache):
    files = mock_hub.repositories["model", NAME].get_files()
    files[WEIGHTS] = files[WEIGHTS][:-100]
    with pytest.raises(CutlineError, match=r"downloading it .* failed.*received [\d,]+ bytes"):
        load_default_extractor(NAME)
    assert not list(empty_cache.rglob("*.safetensors"))
