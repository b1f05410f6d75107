"""Atomic writes of files and directories, and the checks that an output may be written."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cutline.errors import CutlineError, format_truncated_list
from cutline.utils.input_guard import MANIFEST_FILE, record_output
from cutline.utils.parameter_names import format_parameter

EXCLUDED_DIRECTORY_MARKERS = frozenset({MANIFEST_FILE, "CACHEDIR.TAG"})
"""A directory that contains one of these files is never searched for data."""

_REPORT_SIGNATURE = " · Cutline</title>".encode()
_URL_SCHEME = re.compile(r"(s3|gs|gcs|abfss?|https?):/")


@contextmanager
def atomic_write_file(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    With `durable`, the content is flushed to disk before the rename.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _create_temporary_path(path)
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        with explain_replace_errors(path):
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def atomic_write_text(path: Path, text: str) -> None:
    with atomic_write_file(path) as temporary_path:
        temporary_path.write_text(text, "utf-8", "backslashreplace", newline="")


@contextmanager
def atomic_write_directory(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary directory, and rename it to `path` if the block succeeds."""
    path = path.resolve()
    temporary_path, backup_path = _create_temporary_path(path), _create_temporary_path(path)
    with acquire_write_lock(path, "folder"):
        # The lock is held, so any other temporary directory was left by a killed process.
        for stale_path in path.parent.glob(f"{_get_temporary_prefix(path)}*"):
            shutil.rmtree(stale_path, ignore_errors=True)
        temporary_path.mkdir(parents=True)
        try:
            yield temporary_path
            manifest = "\n".join(_list_files(temporary_path))
            (temporary_path / MANIFEST_FILE).write_text(manifest, "utf-8", "replace")
            _check_replaceable_directory(path, overwrite)
            with explain_replace_errors(path):
                if path.exists():
                    path.rename(backup_path)
                try:
                    temporary_path.rename(path)
                except BaseException:
                    if backup_path.exists():
                        backup_path.rename(path)
                    raise
            shutil.rmtree(backup_path, ignore_errors=True)
        finally:
            shutil.rmtree(temporary_path, ignore_errors=True)


@contextmanager
def explain_replace_errors(path: Path) -> Iterator[None]:
    """Explain Windows' refusal to replace an open file, or a directory that contains one."""
    try:
        yield
    except PermissionError:
        raise CutlineError(
            f"Cannot replace {path}. If another program has it open, close that and try again."
        ) from None


@contextmanager
def acquire_write_lock(path: Path, lock_name: str) -> Iterator[None]:
    """Lock `path` without blocking. The lock file is beside it, so it is independent of caches."""
    from filelock import FileLock, Timeout  # slow to import

    resolved = path.resolve()
    lock_file = resolved.with_name(f".cutline-{lock_name}-{_hash_name(resolved)}.lock")
    try:
        lock = FileLock(lock_file).acquire(blocking=False)
    except Timeout:
        raise CutlineError(f"Another process is writing {path}.") from None
    with lock:
        try:
            yield
        finally:
            # FileLock rejects an unlinked inode. On Windows it removes the file on release.
            with suppress(OSError):
                lock_file.unlink()


def check_output_file(path: Path, overwrite: bool) -> None:
    """Raise CutlineError if `path` may not be written. Call this before the work starts."""
    if path.is_dir():
        raise CutlineError(f"{path} is a directory. Name a file.")
    record_output(path)
    if path.exists() and path.stat().st_size and not overwrite:
        raise _create_exists_error(path)
    _check_output_location(path)


def check_output_directory(path: Path, overwrite: bool) -> None:
    """Raise CutlineError if `path` may not be written. Only Cutline's outputs are replaced."""
    _check_replaceable_directory(path, overwrite)
    record_output(path)


def get_report_path(model_directory: Path) -> Path:
    """A report shows training data, so it is outside the model directory, which may be shared."""
    if model_directory.name in ("", ".."):
        model_directory = model_directory.resolve()
    return model_directory.parent / f"{model_directory.name}-report.html"


def check_report(model_directory: Path) -> Path:
    """Return the model's report path. Only an earlier Cutline report may be replaced there."""
    path = get_report_path(model_directory)
    if path.is_file() and _REPORT_SIGNATURE not in path.read_bytes():
        raise CutlineError(
            f"The report for {model_directory} would replace {path}, which Cutline did not write. "
            "Move it, or name a new output."
        )
    check_output_file(path, overwrite=True)
    return path


def _check_replaceable_directory(path: Path, overwrite: bool) -> None:
    _check_output_location(path)
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not (manifest := path / MANIFEST_FILE).is_file():
        raise CutlineError(
            f"{path} already exists, and Cutline did not write it. Name a new directory."
        )
    if not overwrite:
        raise _create_exists_error(path)
    replaceable_names = {MANIFEST_FILE, ".DS_Store", *manifest.read_text("utf-8").split("\n")}
    if user_files := [name for name in _list_files(path) if name not in replaceable_names]:
        raise CutlineError(
            f"{path} holds files that replacing it would lose: "
            f"{format_truncated_list(user_files)}. Move them, or name a new directory."
        )


def _check_output_location(path: Path) -> None:
    if _URL_SCHEME.match(path.as_posix()):
        raise CutlineError(f"Cannot write to {path.parts[0]}//. Outputs go on this machine's disk.")
    if Path.cwd().is_relative_to(path.resolve()):
        raise CutlineError(f"{path} is or contains the working directory. Name a new output.")
    ancestor = next(parent for parent in path.resolve().parents if parent.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise CutlineError(f"Cannot write {path}: {ancestor} is not a writable directory.")


def _create_exists_error(path: Path) -> CutlineError:
    overwrite = format_parameter("overwrite", True)
    return CutlineError(f"{path} already exists. Pass {overwrite} to replace it.")


def _create_temporary_path(path: Path) -> Path:
    return path.with_name(f"{_get_temporary_prefix(path)}{uuid.uuid4().hex[:8]}{path.suffix}")


def _get_temporary_prefix(path: Path) -> str:
    return f".cutline-{_hash_name(path)[:10]}-"


def _hash_name(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path.name)).hexdigest()[:24]


def _list_files(directory: Path) -> list[str]:
    files = (path for path in directory.rglob("*") if not path.is_dir())
    return sorted(path.relative_to(directory).as_posix() for path in files)
