import os
from pathlib import Path

import numpy as np
import pytest
from support import read_directory_contents

from cutline.features.store import FeatureStore
from cutline.utils import cache_directory as cache
from cutline.utils.cached_artifacts import get_or_build_directory


@pytest.fixture(autouse=True)
def reset_temporary_roots(monkeypatch):
    monkeypatch.setattr(cache, "_temporary_roots", [])


def write_weights(directory):
    (directory / "weights").write_text("intact")


def test_read_only_cache_serves_entries_and_is_never_written(empty_cache, monkeypatch):
    FeatureStore("kind", (2,)).add_row("old", np.ones(2))
    intact, damaged = (
        get_or_build_directory("models", key, key, write_weights) for key in ("a", "b")
    )
    (damaged / "weights").write_text("damaged")
    expected_files = read_directory_contents(empty_cache)
    # Permission bits do not stop root.
    monkeypatch.setattr(os, "access", lambda path, _: not Path(path).is_relative_to(empty_cache))

    FeatureStore("kind", (2,)).add_row("new", np.zeros(2))
    assert set(FeatureStore("kind", (2,)).find_rows(["old", "new"])) == {"old", "new"}
    assert get_or_build_directory("models", "a", "a", pytest.fail) == intact
    rebuilt = get_or_build_directory("models", "b", "b", write_weights)
    assert (rebuilt / "weights").read_text() == "intact"
    assert cache.is_cached_path(rebuilt)
    assert read_directory_contents(empty_cache) == expected_files


def test_cache_that_cannot_be_created_uses_a_temporary_directory(empty_cache):
    empty_cache.touch()
    FeatureStore("kind", (2,)).add_row("new", np.ones(2))
    assert FeatureStore("kind", (2,)).find_rows(["new"])["new"].tolist() == [1, 1]


def test_segments_hold_no_file_descriptors(empty_cache):
    resource = pytest.importorskip("resource")
    keys = [str(index) for index in range(300)]
    for index, key in enumerate(keys):
        FeatureStore("kind", (2,)).add_row(key, np.full(2, index))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        rows = FeatureStore("kind", (2,)).find_rows(keys)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [rows[key][0] for key in keys] == list(range(300))
