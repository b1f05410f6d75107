"""Reading the annotations of a file, a directory, an archive, a repository or a DataFrame."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cutline.data.dataset import Reading, StrPath, normalize_split_name
from cutline.data.directories import FileTree, is_image_name, is_system_file
from cutline.data.discovery import discover_annotations
from cutline.data.formats.annotation_file import AnnotationFile
from cutline.data.formats.record import Annotations
from cutline.data.formats.registry import read_annotation_file, read_annotations
from cutline.data.in_memory import (
    InMemoryData,
    build_tables,
    format_source_name,
)
from cutline.data.object_storage import reject_remote_source
from cutline.data.resolution.resolver import ResolutionOptions
from cutline.data.sources.archives import extract_archive, is_directory_archive
from cutline.data.sources.hub import HubDatasetId, HubTree
from cutline.data.sources.split_lists import read_split_lists
from cutline.data.split_rule import SplitLists, find_split_word
from cutline.data.tables import TABLE_SUFFIXES
from cutline.errors import CutlineError
from cutline.utils.input_guard import record_inputs
from cutline.utils.parameter_names import format_parameter


@dataclass
class OpenedSource:
    """What a source holds, before its images are located."""

    path: Path
    name: str
    tables: list[Annotations]
    tree: FileTree
    options: ResolutionOptions
    split_lists: SplitLists = field(default_factory=SplitLists)
    joined_tables: Sequence[Annotations] = ()
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    messages: list[tuple[int, str]] = field(default_factory=list)


def open_path(source: StrPath, reading: Reading, requires_images: bool) -> OpenedSource:
    reject_remote_source(source)
    if dataset_id := HubDatasetId.parse(source):
        tree: FileTree = HubTree(dataset_id)
        if dataset_id.path and not reading.data_files:
            reading = replace(reading, data_files=[dataset_id.path])
        name = f"{dataset_id.name}@{tree.root.name[:7]}"
        return _open_directory(tree.root, name, tree, reading, requires_images)
    if not os.path.exists(path := Path(source)):
        raise CutlineError(f"{path} does not exist.")
    record_inputs([path])
    if path.is_dir() or is_directory_archive(path):
        tree = FileTree(path if path.is_dir() else extract_archive(path))
        return _open_directory(path, str(path), tree, reading, requires_images)
    for option in ("dataset_config", "data_files"):
        if getattr(reading, option):
            raise CutlineError(
                f"{format_parameter(option)} needs a directory, but {path} is a file."
            )
    table = read_annotation_file(path, reading)
    options = ResolutionOptions(requires_images, looks_up_files=requires_images)
    opened = OpenedSource(
        path, str(path), [table], FileTree(_find_image_root(path.parent)), options
    )
    # A file that is named for one split has no others.
    if not find_split_word(path.name):
        directory = FileTree(path.parent)
        names = [
            name
            for name in sorted(directory.list_entries(""))
            if name != path.name and not is_system_file(name)
        ]
        opened.split_lists = read_split_lists(directory, names, [], reading)
    return opened


def _open_directory(
    path: Path, name: str, tree: FileTree, reading: Reading, requires_images: bool
) -> OpenedSource:
    discovery = discover_annotations(tree, reading)
    selection, annotation_names = discovery.selection, {*discovery.files, *discovery.result_files}
    other_names = [
        name for name in selection.names if name not in annotation_names and not is_image_name(name)
    ]
    split_lists = read_split_lists(tree, other_names, discovery.side_tables, reading)
    for image in filter(is_image_name, selection.splits):
        split_lists.add_names([image], selection.splits[image])
    for table in discovery.parts:
        _apply_class_names(table, selection.class_names)
    files = [
        *discovery.files,
        *discovery.result_files,
        *(table.name for table in discovery.joined_tables),
    ]
    paths = list(map(tree.get_source_path, files))
    if not tree.image_names and path.is_dir() and (root := _find_image_root(path)) != path:
        tree = FileTree(root)
    notes = [selection.declaration] if selection.declaration else []
    options = ResolutionOptions(requires_images)
    return OpenedSource(
        path,
        name,
        discovery.parts,
        tree,
        options,
        split_lists,
        discovery.joined_tables,
        paths,
        notes,
        discovery.messages,
    )


def open_in_memory(data: InMemoryData, reading: Reading, requires_images: bool) -> OpenedSource:
    tables = []
    for table, split in build_tables(data, reading.picture_column):
        annotations = read_annotations(AnnotationFile.from_table(table, reading))
        annotations.split = split and normalize_split_name(split)
        tables.append(annotations)
    options = ResolutionOptions(
        requires_images, requires_images, searches_tree=bool(reading.images)
    )
    path = format_source_name(data)
    return OpenedSource(path, str(path), tables, FileTree(Path()), options)


def _find_image_root(directory: Path) -> Path:
    """COCO's `annotations/` and Spark's output are beside the images, not above them."""
    name = directory.resolve().name
    is_spark_output = name.lower().endswith(TABLE_SUFFIXES) or (directory / "_SUCCESS").exists()
    is_beside = name == "annotations" or is_spark_output
    return directory.resolve().parent if is_beside else directory


def _apply_class_names(table: Annotations, class_names: dict[str, dict[str, str]]) -> None:
    """Replace class indices with the names that a dataset card gives them."""
    for column, names in class_names.items():
        values = {record.columns[column] for record in table.records if column in record.columns}
        is_caption = list(table.caption_columns) == [column]
        if is_caption:
            values = {caption for record in table.records for caption in record.captions}
        if not values <= {*names, "", "-1"} or values <= set(names.values()):
            continue  # the file's own schema has named them
        for record in table.records:
            if is_caption:
                record.captions = tuple(names.get(index, "") for index in record.captions)
            elif column in record.columns:
                record.columns = {**record.columns, column: names.get(record.columns[column], "")}
