"""Extraction of zip and tar archives into the cache, within limits on their size."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO

from cutline.data.directories import FileTree, is_image_name, is_system_file
from cutline.data.formats.webdataset import SHARD_SUFFIXES
from cutline.data.names import get_basename
from cutline.data.tables.files import TABLE_SUFFIXES, get_table_suffix
from cutline.errors import CutlineError
from cutline.utils.atomic_io import atomic_write_directory
from cutline.utils.cache_directory import get_cache_path, get_lock_path
from cutline.utils.hashing import hash_file_metadata, hash_value
from cutline.utils.progress import create_progress_bar

ARCHIVE_SUFFIXES = (".zip", *SHARD_SUFFIXES)
MAX_ARCHIVE_BYTES = 100_000_000_000
MAX_ARCHIVE_FILES = 2_000_000
MAX_COMPRESSION_RATIO = 100
"""Applies to an archive that expands to over `_MAX_UNCHECKED_BYTES`."""

_MAX_UNCHECKED_BYTES = 100_000_000
_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    ValueError,
    RuntimeError,  # an encrypted member, or an unknown compression method
    OSError,
)


@dataclass(frozen=True, slots=True)
class _Member:
    name: str
    size: int
    open_stream: Callable[[], IO[bytes] | None]


def is_archive_name(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def is_zip_name(name: str) -> bool:
    return name.lower().endswith(".zip")


def is_directory_archive(path: Path) -> bool:
    """Whether `path` is a packed directory, and not a shard, whose text is named as its images."""
    if is_zip_name(path.name) or not is_archive_name(path.name):
        return is_zip_name(path.name)
    try:
        with tarfile.open(path) as shard:
            names = [member.name.removeprefix("./") for member in shard]
    except _ARCHIVE_ERRORS:
        return False  # the shard's reader reports the error
    keys = {name.partition(".")[0] for name in names if is_image_name(name)}
    texts = [
        name
        for name in names
        if get_table_suffix(name) in TABLE_SUFFIXES and not is_system_file(get_basename(name))
    ]
    unpaired = [name for name in texts if name.partition(".")[0] not in keys]
    return bool(keys and unpaired) and (
        len(unpaired) == len(texts)
        or not all(name.endswith((".txt", ".json")) for name in unpaired)
    )


def list_archive_names(tree: FileTree, name: str) -> list[str]:
    tree.fetch_files([name])
    with _open_members(tree.get_source_path(name)) as members:
        return [member.name for member in members]


def extract_archive(path: Path, top_name: str | None = None) -> Path:
    """Return the archive's content in the cache, without the one directory that may enclose it.

    With `top_name`, only an enclosing directory of that name is omitted.
    """
    from filelock import FileLock  # slow to import

    key = f"archive-{hash_value([str(path.resolve()), hash_file_metadata([path])])[:24]}"
    directory = get_cache_path("pictures", key)
    with _open_members(path) as members, FileLock(get_lock_path(key)):
        sizes = {member.name: member.size for member in members}
        if not _is_complete(directory, sizes):
            directory = get_cache_path("pictures", key, writable=True)
        if not _is_complete(directory, sizes):
            shutil.rmtree(directory, ignore_errors=True)
            if (size := sum(sizes.values())) > shutil.disk_usage(directory.parent).free:
                raise CutlineError(
                    f"{path} expands to {size:,} bytes, more than is free in {directory.parent}. "
                    "Set CUTLINE_CACHE to a directory on a larger disk."
                )
            with atomic_write_directory(directory) as temporary_path:
                _write_members(members, temporary_path)
    top_names = {name.partition("/")[0] for name in sizes}
    if len(top_names) == 1 and not top_names & sizes.keys() and top_name in (None, *top_names):
        return directory / top_names.pop()
    return directory


def mount_archive(tree: FileTree, name: str) -> None:
    """Make the files of `images.zip` appear in `tree` under `images/`."""
    suffix = next(suffix for suffix in ARCHIVE_SUFFIXES if name.lower().endswith(suffix))
    mount_point = name[: -len(suffix)]
    tree.fetch_files([name])
    directory = extract_archive(tree.get_source_path(name), get_basename(mount_point))
    tree.mount_directory(name, mount_point, directory)


def _is_complete(directory: Path, sizes: dict[str, int]) -> bool:
    try:
        return directory.is_dir() and all(
            (directory / name).stat().st_size == size for name, size in sizes.items()
        )
    except OSError:
        return False


def _write_members(members: list[_Member], directory: Path) -> None:
    """Both libraries stop at a member's declared size, which the limits were checked against."""
    with create_progress_bar("Extracting", len(members), "file") as progress_bar:
        for member in members:
            (directory / member.name).parent.mkdir(parents=True, exist_ok=True)
            stream = member.open_stream()
            assert stream is not None
            with stream, (directory / member.name).open("wb") as file:
                shutil.copyfileobj(stream, file)
            progress_bar.update()


@contextmanager
def _open_members(path: Path) -> Iterator[list[_Member]]:
    """Yield the regular files of an archive, except hidden ones. Links are never created."""
    try:
        if is_zip_name(path.name):
            with _open_zip(path) as archive:
                members = (
                    _Member(info.filename, info.file_size, partial(archive.open, info))
                    for info in archive.infolist()
                    if not info.filename.endswith(("/", "\\"))
                )
                yield _check_members(path, members)
        else:
            with tarfile.open(path) as shard:
                members = (
                    _Member(info.name, info.size, partial(shard.extractfile, info))
                    for info in shard
                    if info.isfile()
                )
                yield _check_members(path, members)
    except _ARCHIVE_ERRORS as error:
        raise CutlineError(f"Cannot extract {path} ({error}).") from None


def _open_zip(path: Path) -> zipfile.ZipFile:
    try:  # macOS and Info-ZIP write UTF-8 names without the flag that declares them
        return zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(path)


def _check_members(path: Path, members: Iterator[_Member]) -> list[_Member]:
    max_size = max(_MAX_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size)
    checked, total_size = [], 0
    for count, member in enumerate(members, 1):
        parts = [
            part for part in member.name.replace("\\", "/").split("/") if part not in ("", ".")
        ]
        if ".." in parts or any(PureWindowsPath(part).drive for part in parts if ":" in part):
            raise CutlineError(f"{path} has a member outside its own directory: '{member.name}'.")
        total_size += member.size
        if count > MAX_ARCHIVE_FILES or total_size > min(max_size, MAX_ARCHIVE_BYTES):
            raise CutlineError(
                f"{path} exceeds a limit for an archive: {MAX_ARCHIVE_FILES:,} files, "
                f"{MAX_ARCHIVE_BYTES:,} bytes, or {MAX_COMPRESSION_RATIO} times its own size. "
                "If you trust it, extract it and name the directory."
            )
        if parts and not any(map(is_system_file, parts)):
            checked.append(_Member("/".join(parts), member.size, member.open_stream))
    return checked
