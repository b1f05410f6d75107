import itertools
import os

import pytest

from cutline.utils import parallel


@pytest.mark.parametrize(
    ("cgroup_files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "1600000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_core_count_follows_the_cgroup_quota(tmp_path, monkeypatch, cgroup_files, expected):
    (tmp_path / "cpu").mkdir()
    for name, content in cgroup_files.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(parallel, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert parallel._count_available_cores.__wrapped__() == expected


def test_parallel_map_keeps_order_and_bounds_its_read_ahead():
    inputs = itertools.count()
    results = parallel.parallel_map(lambda number: 2 * number, inputs, worker_count=2)
    assert list(itertools.islice(results, 5)) == [0, 2, 4, 6, 8]
    assert next(inputs) <= 5 + 4 * 2
