import os
import time

from cutline.utils import cached_artifacts
from cutline.utils.cached_artifacts import hash_checkpoint
from cutline.utils.hashing import hash_files


def test_large_checkpoint_is_hashed_once_until_it_changes(tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr(cached_artifacts, "_MIN_BYTES_TO_CACHE_HASH", 0)
    (path := tmp_path / "weights").write_bytes(b"old")
    original_hash, status = hash_checkpoint([path]), path.stat()
    with monkeypatch.context() as patch:
        patch.delattr(cached_artifacts, "hash_files")
        assert hash_checkpoint([path]) == original_hash
    time.sleep(0.02)
    path.write_bytes(b"new")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert hash_checkpoint([path]) == hash_files([path]) != original_hash
