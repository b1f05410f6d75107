"""A synthetic image dataset and a tiny text encoder, shared by the complexity tests."""

import functools

import numpy as np
import pytest
from PIL import Image
from support import write_jsonl
from tiny_models import save_tiny_bert

from cutline.complexity.config import SegmentationConfig


@pytest.fixture(autouse=True)
def small_segmentation(monkeypatch):
    """Count the regions that models learn from at a quarter of the default area."""
    create_config = functools.partial(SegmentationConfig, size=280)
    monkeypatch.setattr("cutline.complexity.regions.SegmentationConfig", create_config)


@pytest.fixture(scope="session")
def mosaics(tmp_path_factory):
    """Images with a growing number of tiles. The rating, with a decimal comma, grows with it."""
    directory, rows = tmp_path_factory.mktemp("mosaics"), []
    for index in range(50):
        name, row_count = f"{index:02}.png", 1 + index // 4
        shape = row_count, row_count + index % 4, 3
        tiles = np.random.default_rng(index).integers(256, size=shape, dtype="u1")
        Image.fromarray(tiles).resize((160, 120), Image.Resampling.NEAREST).save(directory / name)
        rows.append({"file_name": name, "caption": f"tiles {index}", "rated": f"{row_count},5"})
    write_jsonl(directory / "metadata.jsonl", rows)
    return directory


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    vocabulary = "market crowd feast <b>fair</b> sky sea snow wall a the in of food road photo"
    return save_tiny_bert(tmp_path_factory.mktemp("bert"), vocabulary)
