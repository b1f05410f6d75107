import csv
import shutil

import numpy as np
import pyarrow.parquet
import pytest
from support import write_random_image

import cutline
from cutline.inspection.embedder import Embedder


def test_embeddings_match_transformers(tiny_checkpoints, tmp_path):
    import torch
    from transformers import AutoModel

    encoder = tiny_checkpoints["encoder"]
    path = write_random_image(tmp_path / "a.png", size=(48, 48))
    pixels = np.asarray(cutline.load_picture(path)) / 255
    pixels = torch.tensor((pixels - (0.4, 0.5, 0.6)) / (0.2, 0.3, 0.4)).float().permute(2, 0, 1)
    [tokens] = AutoModel.from_pretrained(encoder)(pixels[None]).last_hidden_state.detach().numpy()
    for embedding_type, expected in (("summary", tokens[0]), ("mean", tokens[1:].mean(0))):
        [vector] = cutline.embed(path, encoder, embedding=embedding_type, device="cpu").vectors
        assert vector == pytest.approx(expected, abs=0.05)


def test_every_format_names_its_rows_and_skips_a_corrupt_image(model, deck, tmp_path):
    shutil.copytree(deck, data := tmp_path / "data")
    (data / "card-001.jpg").write_bytes(b"corrupt")
    for suffix in ("npy", "npz", "parquet"):
        result = cutline.embed(data, model, output=tmp_path / f"out.{suffix}")
    assert [sample.file_name for sample in result.skipped] == ["card-001.jpg"]
    assert result.vectors.shape == (149, 64)
    with (tmp_path / "out.rows.csv").open() as file:
        assert [row["file_name"] for row in csv.DictReader(file)] == result.file_names
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    archive = np.load(tmp_path / "out.npz")
    assert table["file_name"] == archive["file_names"].tolist() == result.file_names
    types = {sample.name: sample.columns["type"] for sample in cutline.read_dataset(deck).items}
    assert table["type"] == [types[name] for name in result.file_names]
    assert table["image"][0].startswith("data:image/jpeg;base64,")
    for stored in (np.load(tmp_path / "out.npy"), archive["embeddings"], table["embedding"]):
        assert np.array_equal(stored, result.vectors)


def test_uncached_embeddings_match_cached_ones(model, deck, tmp_path):
    """Ray workers use `embed_files`."""
    paths, embedder = sorted(deck.glob("*.jpg"))[:2], Embedder.load(model, "cpu")
    for embedding_type in embedder.embedding_types:
        first, error, second = embedder.embed_files(
            [paths[0], tmp_path / "missing.jpg", paths[1]], embedding_type
        )
        expected = cutline.embed(paths, model, embedding=embedding_type, device="cpu").vectors
        assert isinstance(error, cutline.PictureError)
        np.testing.assert_allclose([first, second], expected, atol=1e-5)
