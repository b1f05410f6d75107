import functools
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cutline.data.images import load_square_pixels
from cutline.errors import CutlineError, PictureError
from cutline.features.duplicates.detection import ImageComparer
from cutline.utils import process_pool

load_pixels = functools.partial(load_square_pixels, size=8)


@pytest.fixture(autouse=True)
def patch_thresholds(monkeypatch):
    for name, value in {"_MIN_CORES": 1, "_MIN_INPUTS": 1, "_MAX_WORKERS": 1}.items():
        monkeypatch.setattr(process_pool, name, value)
    monkeypatch.setattr(process_pool, "_BATCH_SIZE", 3)


def test_workers_give_the_pixels_and_errors_of_threads(deck, tmp_path):
    paths = sorted(deck.rglob("*.jpg"))[:7]
    sources = [*paths[:4], tmp_path / "missing.jpg", *paths[4:], Image.new("RGB", (9, 9), "red")]
    results = list(process_pool.map_image_files(load_pixels, sources, len(sources)))
    error = results.pop(4)
    assert isinstance(error, PictureError)
    assert error.reason == "the file is missing"
    np.testing.assert_array_equal(results, list(map(load_pixels, sources[:4] + sources[5:])))


def test_reused_worker_follows_the_working_directory(tmp_path, monkeypatch):
    for level in (10, 200):
        (directory := tmp_path / str(level)).mkdir()
        Image.new("L", (8, 8), level).save(directory / "a.png")
        monkeypatch.chdir(directory)
        (pixels,) = process_pool.map_image_files(load_pixels, [Path("a.png")], 1)
        assert (pixels == level).all()


def test_workers_select_the_look_alikes_of_threads(deck, tmp_path):
    paths = sorted(deck.rglob("*.jpg"))[:1]
    Image.open(paths[0]).save(tmp_path / "copy.jpg", quality=60)
    Image.effect_mandelbrot((128, 128), (-2, -1, 1, 1), 50).save(tmp_path / "other.png")
    comparer = ImageComparer(
        [*paths, tmp_path / "copy.jpg", tmp_path / "other.png"], np.ones((3, 2))
    )
    assert comparer.select_look_alikes([(0, 2), (1, 0), (1, 2)]) == [(1, 0)]


def test_killed_worker_is_a_clear_error():
    with pytest.raises(CutlineError, match="was killed"):
        list(process_pool.map_image_files(lambda _: os._exit(9), ["a.jpg"], 1))
