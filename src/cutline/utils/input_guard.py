"""Enforces that no output of a command is, or contains, one of its inputs or other outputs.

Readers call `record_inputs`, and the output checks in `atomic_io` call `record_output`. Whichever
call comes second raises, so a command may read and check in any order.
"""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from cutline.errors import CutlineError

MANIFEST_FILE = ".cutline-files"
"""Lists the files that Cutline wrote in a directory, so that no other is replaced or removed."""


@dataclass
class _CommandPaths:
    inputs: list[Path] = field(default_factory=list)
    outputs: list[Path] = field(default_factory=list)


_command_paths: ContextVar[_CommandPaths | None] = ContextVar("command_paths", default=None)


@contextmanager
def guard_inputs() -> Iterator[None]:
    """Decorates every command that writes. A nested command has its own inputs and outputs."""
    token = _command_paths.set(_CommandPaths())
    try:
        yield
    finally:
        _command_paths.reset(token)


def record_inputs(paths: Iterable[Path]) -> None:
    """Record files or directories that the current command reads. Outside one, do nothing."""
    if command := _command_paths.get():
        paths = list(paths)
        command.inputs += paths
        for output in command.outputs:
            _check_output_excludes_inputs(output, paths)


def record_model_input(directory: Path) -> None:
    """Record a model's files: those in its manifest, or all of them if it has none."""
    manifest = directory / MANIFEST_FILE
    files = (
        [directory / name for name in manifest.read_text("utf-8", "replace").splitlines()]
        if manifest.is_file()
        else directory.glob("*")
    )
    record_inputs([directory, *files])


def record_output(path: Path) -> None:
    command = _command_paths.get()
    if command is None:
        raise RuntimeError(f"The command that writes {path} must be decorated with guard_inputs().")
    _check_output_excludes_inputs(path, command.inputs)
    for other in command.outputs:
        if do_paths_overlap([other, path]):
            raise CutlineError(f"The outputs {other} and {path} overlap. Give them separate paths.")
    command.outputs.append(path)


def do_paths_overlap(paths: Iterable[Path]) -> bool:
    """Whether any of `paths` is, or is inside, another."""
    pairs = itertools.pairwise(sorted(path.resolve() for path in paths))
    return any(later.is_relative_to(earlier) for earlier, later in pairs)


def find_contained_path(container: Path, paths: Iterable[Path]) -> Path | None:
    """Return the first of `paths` that is `container`, or reaches it by a parent or symlink.

    Comparing inodes also matches hard links, and aliases on case-insensitive file systems.
    """
    if not os.path.exists(container):
        return None
    container_status, visited = container.stat(), set[str]()
    for path in paths:
        pending = [os.path.abspath(path)]
        while pending:
            if (current := pending.pop()) in visited:
                continue
            visited.add(current)
            pending.append(parent := os.path.dirname(current))
            with suppress(OSError, ValueError):  # a missing file, or an invalid name in a table
                if os.path.samestat(os.stat(current), container_status):
                    return path
                if os.path.islink(current):
                    target = os.path.join(os.path.realpath(parent), os.readlink(current))
                    pending.append(os.path.normpath(target))
    return None


def _check_output_excludes_inputs(output: Path, inputs: Iterable[Path]) -> None:
    if (source := find_contained_path(output, inputs)) is not None:
        relation = f"holds the input {source}" if output.is_dir() else "is an input"
        raise CutlineError(f"{output} {relation}, and inputs are never changed. Name a new output.")
