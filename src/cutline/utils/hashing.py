"""Short SHA-256 hashes of files and JSON values, for cache keys and fingerprints."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from cutline.utils.parallel import parallel_map


def hash_files(files: Iterable[Path], *digests: str) -> str:
    """`digests` are the SHA-256 hashes, in hexadecimal, of further files that are not on disk."""
    joined = "".join([*parallel_map(_hash_file, files), *digests])
    return hashlib.sha256(joined.encode()).hexdigest()[:24]


def hash_file_metadata(files: Iterable[Path]) -> str:
    """Hash each file's path, size and modification time, without reading its content."""
    statuses = [(str(path.resolve()), path.stat()) for path in files]
    return hash_value([(name, status.st_size, status.st_mtime_ns) for name, status in statuses])


def hash_value(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
