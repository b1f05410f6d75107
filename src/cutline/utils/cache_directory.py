"""The cache directory: its location, its entries and its size limit."""

import atexit
import contextlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from cutline.errors import CutlineError
from cutline.utils.progress import logger

DEFAULT_LIMIT_GB = 20.0
SECTIONS = ("features", "encoders", "models", "graphs", "pictures", "tables")

# CUTLINE_CACHE may name a directory that has other files, so the cache is one level down.
_CACHE_SUBDIRECTORY = "cutline-cache"
_CACHEDIR_TAG = (
    "Signature: 8a477f597d28d172789f06886806bc55\n# Cutline can rebuild everything here.\n"
)
_MAX_WRITE_SECONDS = 3600
"""A hidden entry that is younger than this may still be in the middle of an atomic write."""

_temporary_roots: list[Path] = []
_temporary_root_lock = threading.Lock()


@dataclass(frozen=True)
class CacheEntry:
    section: str
    path: Path
    size: int
    last_used: float


def get_cache_root() -> Path:
    if parent := os.environ.get("CUTLINE_CACHE"):
        return Path(parent).expanduser() / _CACHE_SUBDIRECTORY
    return platformdirs.user_cache_path("cutline")


def get_cache_limit_bytes() -> int:
    setting = os.environ.get("CUTLINE_CACHE_GB") or DEFAULT_LIMIT_GB
    try:
        return int(float(setting) * 1e9)
    except (ValueError, OverflowError):
        raise CutlineError(f"CUTLINE_CACHE_GB must be a number, not '{setting}'.") from None


def list_cache_roots() -> list[Path]:
    """Return the cache, and this process's temporary directory if a read-only cache needed one."""
    return [get_cache_root(), *_temporary_roots]


def is_cached_path(path: Path) -> bool:
    return any(path.resolve().is_relative_to(root.resolve()) for root in list_cache_roots())


def get_cache_path(section: str, name: str, writable: bool = False) -> Path:
    """Return the path of the entry `name`, and mark it as recently used.

    A read-only cache still serves its entries. Any other entry, or one that must be `writable`,
    goes in a temporary directory that is removed when the process exits.
    """
    path = get_cache_root() / section / name
    if _prepare_section(path.parent) or (not writable and os.path.exists(path)):
        with contextlib.suppress(OSError):
            os.utime(path)
        return path
    (directory := _get_temporary_root() / section).mkdir(exist_ok=True)
    return directory / name


def iterate_cache_paths(section: str, names: Iterable[str]) -> Iterator[Path]:
    """Yield `get_cache_path` of each of many names, with no system call for an absent entry."""
    directory = get_cache_root() / section
    if not _prepare_section(directory):
        yield from (get_cache_path(section, name) for name in names)
        return
    parent, entries = str(directory), set(os.listdir(directory))
    for name in names:
        yield get_cache_path(section, name) if name in entries else Path(parent, name)


def get_lock_path(name: str) -> Path:
    return get_cache_path("locks", name, writable=True)


def _prepare_section(directory: Path) -> bool:
    """Create `directory` if possible, and return whether it is writable."""
    with contextlib.suppress(OSError):
        if not directory.is_dir():
            directory.mkdir(parents=True, exist_ok=True)
            (directory.parent / "CACHEDIR.TAG").write_text(_CACHEDIR_TAG)
    return os.access(directory, os.W_OK)


def _get_temporary_root() -> Path:
    with _temporary_root_lock:
        if not _temporary_roots:
            logger.warning(
                "The cache %s is not writable, so new entries last for this run only. "
                "Set CUTLINE_CACHE to keep them.",
                get_cache_root(),
            )
            _temporary_roots.append(Path(tempfile.mkdtemp(prefix="cutline-")))
            atexit.register(shutil.rmtree, _temporary_roots[0], ignore_errors=True)
        return _temporary_roots[0]


@contextlib.contextmanager
def trim_cache_on_exit() -> Iterator[None]:
    """Trim the cache after a job, which may exceed the limit while it runs."""
    get_cache_limit_bytes()  # reject an invalid limit before the work
    try:
        yield
    finally:
        trim_cache()


def list_cache_entries() -> Iterator[CacheEntry]:
    for section in SECTIONS:
        for path in (get_cache_root() / section).glob("*"):
            with contextlib.suppress(FileNotFoundError):  # another process removed it
                files = list(path.rglob("*")) if path.is_dir() else [path]
                size = sum(file.stat().st_size for file in files if not file.is_dir())
                yield CacheEntry(section, path, size, path.stat().st_mtime)


def trim_cache(max_bytes: int | None = None) -> None:
    """Evict the least recently used entries until the cache fits `max_bytes`, or its limit."""
    entries = sorted(list_cache_entries(), key=lambda entry: entry.last_used)
    limit = get_cache_limit_bytes() if max_bytes is None else max_bytes
    excess_bytes = sum(entry.size for entry in entries) - limit
    for entry in entries:
        is_being_written = (
            entry.path.name.startswith(".") and time.time() - entry.last_used < _MAX_WRITE_SECONDS
        )
        if excess_bytes > 0 and not is_being_written:
            excess_bytes -= entry.size
            if entry.path.is_dir():
                shutil.rmtree(entry.path, ignore_errors=True)
            else:
                with contextlib.suppress(OSError):  # Windows does not remove an open file
                    entry.path.unlink()


@dataclass(frozen=True)
class CacheUsage:
    """The result of `cache`."""

    path: Path
    """The cache directory."""
    bytes: int
    """The total size of the entries."""
    cap_bytes: int
    """The size limit, which `CUTLINE_CACHE_GB` sets."""
    sections: dict[str, int]
    """The size of each section in bytes."""


def cache(*, clear: bool = False) -> CacheUsage:
    """Report the cache's location and size. Trained models do not depend on the cache.

    Args:
        clear: Remove every entry first.

    Returns:
        The cache's path, size and size limit.

    Raises:
        CutlineError: If `CUTLINE_CACHE_GB` is not a number.
    """
    if clear:
        trim_cache(max_bytes=-1)
    sections = dict.fromkeys(SECTIONS, 0)
    for entry in list_cache_entries():
        sections[entry.section] += entry.size
    return CacheUsage(get_cache_root(), sum(sections.values()), get_cache_limit_bytes(), sections)
