"""Cache entries that are expensive to compute: converted checkpoints and large files' hashes."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from cutline.utils.atomic_io import atomic_write_directory, atomic_write_text
from cutline.utils.cache_directory import get_cache_path, get_lock_path
from cutline.utils.hashing import hash_file_metadata, hash_files, hash_value
from cutline.utils.progress import logger

_CHECKSUM_FILE = ".contents"
_MIN_BYTES_TO_CACHE_HASH = 50_000_000


def get_or_build_directory(
    section: str, key: str, description: str | None, build: Callable[[Path], object]
) -> Path:
    """Return the cache directory `key`. If it is missing or corrupt, `build` fills it first.

    A build is logged if it has a `description`.
    """
    directory = get_cache_path(section, key)
    if _is_intact(directory):
        return directory
    directory = get_cache_path(section, key, writable=True)
    with FileLock(get_lock_path(key)):
        if not _is_intact(directory):
            if description:
                logger.info("Preparing %s. This is done once.", description)
            shutil.rmtree(directory, ignore_errors=True)
            with atomic_write_directory(directory) as temporary_path:
                build(temporary_path)
                (temporary_path / _CHECKSUM_FILE).write_bytes(_compute_checksum(temporary_path))
    return directory


def hash_checkpoint(files: Sequence[Path]) -> str:
    """Return `hash_files(files)`, cached for large files until their metadata changes."""
    statuses = [path.stat() for path in files]
    if sum(status.st_size for status in statuses) < _MIN_BYTES_TO_CACHE_HASH:
        return hash_files(files)
    key = hash_value([hash_file_metadata(files), [status.st_ctime_ns for status in statuses]])
    entry = get_cache_path("tables", f"hash-{key}")
    content_hash, _, checksum = (entry.read_text("latin-1") if entry.is_file() else "").partition(
        " "
    )
    if checksum != hash_value([key, content_hash]):
        content_hash = hash_files(files)
        atomic_write_text(
            get_cache_path("tables", entry.name, writable=True),
            f"{content_hash} {hash_value([key, content_hash])}",
        )
    return content_hash


def _is_intact(directory: Path) -> bool:
    try:
        return (directory / _CHECKSUM_FILE).read_bytes() == _compute_checksum(directory)
    except OSError:  # missing, or being replaced by another process
        return False


def _compute_checksum(directory: Path) -> bytes:
    return hash_checkpoint(sorted(directory.glob("[!.]*"))).encode()
