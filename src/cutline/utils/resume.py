"""Resuming an interrupted run: its checkpoint directory, its lock and its fingerprint."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cutline.errors import CutlineError, check_format_version, format_truncated_list
from cutline.utils.atomic_io import acquire_write_lock, check_output_directory
from cutline.utils.parameter_names import PARENT_MODEL_LABEL, format_parameter
from cutline.utils.serialization import serialize

CHECKPOINT_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Fingerprint:
    """Everything that must be unchanged for a run to resume."""

    hashes: Mapping[str, str]
    """A hash for each component, by a label such as "the dataset". The labels are stored."""
    parameters: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For some labels, the hashed values by parameter name. They only explain a mismatch."""

    def serialize(self) -> dict[str, Any]:
        return {
            **self.hashes,
            "format_version": str(CHECKPOINT_FORMAT_VERSION),
            "parameters": serialize(self.parameters),
        }

    def check(self, stored: Mapping[str, Any]) -> None:
        """Raise CutlineError unless `stored`, from an earlier run's `serialize`, matches."""
        version = int(stored.get("format_version", 1))
        check_format_version("The interrupted run", version, CHECKPOINT_FORMAT_VERSION)
        for label, expected_hash in self.hashes.items():
            if stored.get(label) != expected_hash:
                # Version 0.1.0 stored no parameters.
                previous = stored.get("parameters", {}).get(label, {})
                changes = list(_list_changes(previous, serialize(self.parameters.get(label, {}))))
                parent_model = f"the model in {format_parameter('from_model')}"
                subject = parent_model if label == PARENT_MODEL_LABEL else label
                cause = format_truncated_list(changes) or f"{subject} changed since the run began"
                raise CutlineError(
                    f"Cannot resume: {cause}. Change it back, or {format_restart_advice()}."
                )


def _list_changes(
    previous: Mapping[str, Any], current: Mapping[str, Any], prefix: str = ""
) -> Iterator[str]:
    for name, value in current.items():
        previous_value = previous.get(name, value)
        if isinstance(value, dict) and isinstance(previous_value, dict):
            yield from _list_changes(previous_value, value, f"{prefix}{name}.")
        elif previous_value != value:
            yield f"{format_parameter(prefix + name)} changed from {previous_value!r} to {value!r}"


def format_restart_advice() -> str:
    overwrite, resume = format_parameter("overwrite", True), format_parameter("resume", True)
    return f"pass {overwrite} without {resume} to start again"


def create_corrupt_checkpoint_error(path: Path | str, error: Exception) -> CutlineError:
    return CutlineError(f"{path} is damaged ({error}). You can {format_restart_advice()}.")


def get_checkpoint_directory(output: Path) -> Path:
    """Return the hidden directory that holds a run's progress until `output` is written."""
    output = output.resolve()
    return output.with_name(f".{output.name}.checkpoint")


def check_resumable_output(output: Path, resume: bool, overwrite: bool) -> None:
    """Check an output directory, and refuse to discard an interrupted run without `overwrite`."""
    check_output_directory(output, overwrite)
    if get_checkpoint_directory(output).exists() and not (resume or overwrite):
        raise CutlineError(
            f"A run for {output} was interrupted, or is still running. "
            f"Pass {format_parameter('resume', True)} to continue it, "
            f"or {format_parameter('overwrite', True)} to start again."
        )


@contextmanager
def open_resumable_run(output: Path, resume: bool) -> Iterator[Path]:
    """Lock `output` and yield its checkpoint directory, which the first checkpoint must create.

    The directory is removed first unless `resume` is set, and again if the block succeeds.
    """
    directory = get_checkpoint_directory(output)
    with acquire_write_lock(output, "run"):
        if not resume:
            shutil.rmtree(directory, ignore_errors=True)
        yield directory
        shutil.rmtree(directory, ignore_errors=True)
