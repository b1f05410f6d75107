"""`read_dataset`: find a source's annotations, resolve them to samples, and add extra columns."""

import gc
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cutline.data.caption_source import (
    CAPTION_SOURCE_COLUMN,
    CONFIRMED,
    HUMAN,
    MACHINE,
    remove_machine_captions,
)
from cutline.data.dataset import Dataset, Reading, StrPath
from cutline.data.directories import FileTree
from cutline.data.extra_columns import extract_pattern_columns, join_table
from cutline.data.formats.annotation_file import AnnotationFile
from cutline.data.formats.registry import read_annotations
from cutline.data.in_memory import (
    DataSource,
    InMemoryData,
)
from cutline.data.names import match_column, normalize_name
from cutline.data.opened_source import OpenedSource, open_in_memory, open_path
from cutline.data.resolution.resolver import resolve_samples
from cutline.data.resolution.samples import MAX_CAPTION_LENGTH
from cutline.data.sources.archives import extract_archive, is_archive_name
from cutline.data.summary import format_count, format_summary
from cutline.errors import CutlineError
from cutline.utils.input_guard import record_inputs
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger

__all__ = ["MAX_CAPTION_LENGTH", "load_dataset", "read_dataset", "read_model_dataset"]


@dataclass
class LoadedDataset:
    dataset: Dataset
    summary: str
    messages: list[tuple[int, str]]
    """The logging level and the text of each message about a file that was not read."""


def read_dataset(
    source: DataSource, reading: Reading | None = None, *, find_pictures: bool = True
) -> Dataset:
    """Read a dataset's annotations and locate its images, without decoding them or fetching URLs.

    One line on what was read goes to the `cutline` logger, as does a warning for each file that
    seems to hold captions but was not read.

    Args:
        source: A directory, an annotation file, a zip archive, or a Hugging Face dataset as
            `OWNER/NAME[@REVISION]`, which is downloaded. It may also be a pandas or Polars
            DataFrame, a `datasets.Dataset`, a list of (image, caption) pairs, or a dict of those
            by split. A `Dataset` is returned unchanged.
        reading: Options such as the image directory and the caption column. By default, the
            layout and the columns are detected.
        find_pictures: Whether to search for each record's image file. Pass False to work on
            text alone, so that the directory around an annotation file is not searched.

    Returns:
        The dataset. Rows that match no image are in its `problems`.

    Raises:
        CutlineError: The source does not exist, is malformed or ambiguous, or has no images.
    """
    return read_model_dataset(source, reading or Reading(), None, find_pictures)


def read_model_dataset(
    source: DataSource, reading: Reading, caption_column: str | None, find_images: bool = True
) -> Dataset:
    """Like `read_dataset`, but use a model's `caption_column` if the dataset has it."""
    if isinstance(source, Dataset):
        dataset = source
    else:
        loaded = _load_with_column(source, reading, caption_column, find_images)
        for level, message in [*loaded.messages, (logging.INFO, loaded.summary)]:
            logger.log(level, "%s", message)
        dataset = loaded.dataset
    record_inputs([dataset.source, *dataset.files])
    record_inputs(sample.path for sample in dataset.items)
    return dataset


def _load_with_column(
    data: StrPath | InMemoryData, reading: Reading, column: str | None, find_images: bool
) -> LoadedDataset:
    if not column or reading.caption_column:
        return load_dataset(data, reading, find_images)
    named_reading = replace(reading, caption_column=column)
    try:
        loaded = load_dataset(data, reading, find_images)
    except CutlineError:  # several columns may look like captions
        with suppress(CutlineError):
            return load_dataset(data, named_reading, find_images)
        raise
    dataset = loaded.dataset
    is_read = normalize_name(dataset.caption_column or "") == normalize_name(column)
    if not is_read and match_column(dataset.source, dataset.columns, column):
        with suppress(CutlineError):  # a joined table's column cannot be the caption column
            return load_dataset(data, named_reading, find_images)
    return loaded


def load_dataset(
    data: StrPath | InMemoryData, reading: Reading, find_images: bool = True
) -> LoadedDataset:
    """Read a dataset, and return its messages instead of logging them."""
    option_paths = [Path(name) for name in (*reading.join, reading.images) if name]
    record_inputs(option_paths)
    image_tree = _open_image_tree(Path(reading.images)) if reading.images else None
    if image_tree:
        reading = replace(reading, images=image_tree.root)
    requires_images = find_images or bool(reading.images)
    with _pause_garbage_collection():
        if isinstance(data, str | os.PathLike):
            source = open_path(data, reading, requires_images)
        else:
            reading = replace(reading, allow_outside=True)  # the paths are the caller's own
            source = open_in_memory(data, reading, requires_images)
        tree = image_tree or source.tree
        if machine_count := remove_machine_captions(source.tables):
            source.notes.append(
                f"{format_count(machine_count, 'caption')} left out, as "
                f"{CAPTION_SOURCE_COLUMN} is '{MACHINE}' and not '{HUMAN}' or '{CONFIRMED}'"
            )
        dataset = resolve_samples(
            source.path, source.tables, tree, reading, source.split_lists, source.options
        )
        if not dataset.items:
            causes = [
                *dataset.problems[:1],
                *(message.rstrip(".") for _, message in source.messages),
            ]
            raise CutlineError(
                f"{source.name} holds no images." + "".join(f" {cause}." for cause in causes)
            )
        dataset = _add_columns(dataset, source, reading)
        archives = [tree.root / name for name in tree.mounted_archives]
        source.notes += [f"with {archive.name}" for archive in archives[:3]]
        summary = format_summary(source.name, dataset, source.tables, source.notes)
        dataset = replace(
            dataset,
            caption_column=_find_single_column(table.caption_columns for table in source.tables),
            image_column=_find_single_column(table.image_columns for table in source.tables),
        )
        source.tables.clear()
    files = (*option_paths, *source.files, *archives)
    return LoadedDataset(replace(dataset, files=files), summary, source.messages)


def _find_single_column(groups: Iterable[Sequence[str]]) -> str | None:
    columns = [column for group in groups for column in group]
    return columns[0] if len(set(map(normalize_name, columns))) == 1 else None


def _open_image_tree(path: Path) -> FileTree:
    if path.is_file() and is_archive_name(path.name):
        return FileTree(extract_archive(path))
    if not path.is_dir():
        raise CutlineError(f"{format_parameter('images', str(path))} is not a directory.")
    return FileTree(path)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Rows form no reference cycles, and scanning millions of them for any is slow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _add_columns(dataset: Dataset, source: OpenedSource, reading: Reading) -> Dataset:
    for table in source.joined_tables:
        if any(record.columns for record in table.records[:1]):
            try:
                dataset = join_table(dataset, table, replaces_values=True)
                source.notes.append(f"columns of {table.name}")
            except CutlineError as error:
                source.messages.append((logging.WARNING, f"Not read: {error}"))
    for path in map(Path, reading.join):
        dataset = join_table(
            dataset, read_annotations(AnnotationFile(path, Reading(), is_joined=True))
        )
    for pattern in reading.pattern:
        dataset = extract_pattern_columns(dataset, pattern)
    return dataset
