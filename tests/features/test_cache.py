import numpy as np
import pytest
from support import write_random_image

from cutline.data.images import hash_image_file
from cutline.features.cache import get_cached_features
from cutline.features.extractor import FeatureExtractor, load_feature_extractor
from cutline.features.text_embeddings import TextEmbedder
from cutline.utils.devices import DeviceConfig

DEVICE_CONFIG = DeviceConfig("cpu", "int8")


@pytest.fixture(scope="module")
def extractor(tiny_encoder):
    return load_feature_extractor(str(tiny_encoder), 0, 2, (0, 4))


def test_features_are_keyed_by_content(extractor, tmp_path, monkeypatch):
    path = write_random_image(tmp_path / "a.jpg")
    key = hash_image_file(path)
    expected = get_cached_features({key: path}, extractor, DEVICE_CONFIG)[key]
    monkeypatch.delattr(FeatureExtractor, "load_backend")
    path = path.rename(tmp_path / "b.jpg")
    rows = get_cached_features({hash_image_file(path): path}, extractor, DEVICE_CONFIG)
    assert np.array_equal(rows[key], expected)


def test_the_cache_key_depends_on_precision_and_token_merging(extractor, tiny_encoder):
    unmerged = load_feature_extractor(str(tiny_encoder), 0, 2, ())
    key = extractor.get_cache_key("int8")
    assert len({key, extractor.get_cache_key("float"), unmerged.get_cache_key("int8")}) == 3


def test_captions_are_cached_singly_and_words_by_list(extractor, empty_cache, monkeypatch):
    calls = []

    def embed_lengths(self, texts, are_words):
        calls.append(texts)
        return (np.full(extractor.config.vision.hidden_size, len(text)) for text in texts)

    monkeypatch.setattr(TextEmbedder, "_compute_embeddings", embed_lengths)
    embedder = TextEmbedder(extractor, "cpu")
    for embed in (embedder.embed_captions, embedder.embed_words):
        assert embed(["a", "BB", "bb"])[:, 0].tolist() == [1, 2, 2]
        for _ in range(2):
            assert embed(["bb", "ccc"])[:, 0].tolist() == [2, 3]
    assert calls == [["a", "bb"], ["ccc"], ["a", "bb"], ["bb", "ccc"]]
