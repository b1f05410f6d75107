"""Checks that an output table would not replace or hide human annotations."""

from collections.abc import Collection, Iterable
from os import PathLike
from pathlib import Path

from cutline.data.dataset import Reading
from cutline.data.directories import FileTree
from cutline.data.discovery import discover_annotations, is_metadata_file
from cutline.data.discovery.result_tables import (
    has_only_results,
    has_result_columns,
    is_atlas_table,
)
from cutline.data.formats.registry import is_annotation_name, read_annotation_file
from cutline.data.loading import load_dataset
from cutline.errors import CutlineError
from cutline.utils.atomic_io import check_output_file
from cutline.utils.input_guard import find_contained_path, guard_inputs, record_inputs


def check_table_output(
    path: Path, overwrite: bool, sources: Iterable[object], result_columns: Collection[str] = ()
) -> None:
    """Extend `check_output_file` for a table derived from `sources`. Non-paths are ignored.

    `result_columns` lists the value columns of a command whose results discovery cannot recognize.
    """
    source_paths = [Path(source) for source in sources if isinstance(source, str | PathLike)]
    record_inputs(source_paths)
    directories = [
        source for source in source_paths if source.is_dir() and find_contained_path(source, [path])
    ]
    with guard_inputs():  # a separate scope: files inspected here are not inputs of the command
        replaces_annotations = path.is_file() and (
            _is_user_file(path) if directories else _is_annotation_table(path, result_columns)
        )
        is_discovered = is_metadata_file(path.name) or bool(result_columns)
        shadowed = next(filter(_has_annotations, directories), None) if is_discovered else None
    if replaces_annotations:
        raise CutlineError(
            f"{path} is part of a dataset, and inputs are never changed. Name a new output."
        )
    if shadowed:
        raise CutlineError(
            f"Later commands would read {path} instead of the annotations in {shadowed}. "
            f"Name an output outside {shadowed}."
        )
    check_output_file(path, overwrite)


def _is_user_file(path: Path) -> bool:
    """Return whether a file in an input directory is a table of anything but results."""
    if not path.stat().st_size or not is_annotation_name(path.name) or is_atlas_table(path):
        return False
    try:
        return is_metadata_file(path.name) or (
            bool((table := read_annotation_file(path, Reading())).records)
            and not has_only_results(table)
        )
    except CutlineError:
        return True


def _is_annotation_table(path: Path, result_columns: Collection[str]) -> bool:
    """Return whether a file outside the inputs annotates existing images and is not a result."""
    try:
        table = read_annotation_file(path, Reading()) if is_annotation_name(path.name) else None
        if (
            not table
            or not table.records
            or has_result_columns(table)
            or any(list(table.records[0].columns) == [column] for column in result_columns)
        ):
            return False
        samples = load_dataset(path, Reading(allow_outside=True)).dataset.items
    except CutlineError:
        return False
    return any((sample.captions or sample.columns) and sample.path.is_file() for sample in samples)


def _has_annotations(directory: Path) -> bool:
    try:
        return bool(discover_annotations(FileTree(directory), Reading()).files)
    except CutlineError:  # several tables, or one that needs options
        return True
