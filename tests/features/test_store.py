import os
import subprocess
import sys

import numpy as np
import pytest

import cutline
from cutline.features.store import BytesStore, FeatureStore
from cutline.utils.cache_directory import trim_cache

KEYS = [f"{index:032x}" for index in range(400)]


def fill_store(namespace, row_count):
    store = FeatureStore(namespace, (2, 3))
    for index, key in enumerate(KEYS[:row_count]):
        store.add_row(key, np.full((2, 3), index, np.float16))


def read_values(namespace="k"):
    rows = FeatureStore(namespace, (2, 3)).find_rows(KEYS)
    return [int(rows[key][0, 0]) for key in sorted(rows)]


@pytest.mark.parametrize("name", ["rows", "keys"])
def test_a_truncated_file_loses_only_the_last_row(empty_cache, name):
    fill_store("k", 5)
    [file] = empty_cache.rglob(name)
    os.truncate(file, file.stat().st_size - 3)
    assert read_values() == [0, 1, 2, 3]


def test_bytes_store_returns_the_longest_complete_row(empty_cache):
    store = BytesStore("k")
    for key, length in ((0, 3), (1, 0), (0, 9), (0, 5), (2, 4), (2, 7)):
        store.add_row(KEYS[key], np.arange(length))
    [file] = empty_cache.rglob("rows")
    os.truncate(file, file.stat().st_size - 1)
    rows = {key: row.tolist() for key, row in store.find_rows(KEYS).items()}
    assert rows == {KEYS[0]: [*range(9)], KEYS[1]: [], KEYS[2]: [*range(4)]}


def test_a_corrupt_row_counts_as_missing(empty_cache):
    fill_store("k", 3)
    [file] = empty_cache.rglob("rows")
    file.write_bytes(file.read_bytes()[:13] + b"\xff" + file.read_bytes()[14:])
    assert read_values() == [0, 2]


def test_two_processes_write_concurrently(empty_cache):
    program = (
        "import numpy as np; from cutline.features.store import FeatureStore\n"
        "store = FeatureStore('k', (2, 3))\n"
        "for index in range(400): store.add_row(f'{index:032x}', np.full((2, 3), index))"
    )
    processes = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert read_values() == list(range(400))


def test_trimming_evicts_the_least_recently_used_segment_and_no_foreign_file(empty_cache):
    fill_store("old", 100)
    os.utime(next(empty_cache.rglob("old-*")), (0, 0))
    fill_store("new", 100)
    (empty_cache / "foreign.txt").write_text("foreign")
    trim_cache(cutline.cache().bytes - 1)
    assert (len(read_values("old")), len(read_values("new"))) == (0, 100)
    assert cutline.cache(clear=True).bytes == 0
    assert (empty_cache / "foreign.txt").exists()
