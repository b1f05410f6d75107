"""The choice among a directory's tables, sidecar files, archives and plain images."""

import itertools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cutline.data.dataset import Reading
from cutline.data.directories import FileTree, is_image_name
from cutline.data.discovery.candidates import SAMPLE_SIZE, Candidates
from cutline.data.discovery.file_names import (
    Rank,
    get_rank,
    is_metadata_file,
    is_unsupported_caption_file,
    may_be_unrelated,
    mentions_captions,
)
from cutline.data.discovery.result_tables import has_only_results
from cutline.data.discovery.sharding import get_family, select_parts
from cutline.data.formats.image_directory import read_image_directory, read_json_sidecars
from cutline.data.formats.record import Annotations
from cutline.data.formats.registry import is_annotation_name
from cutline.data.formats.sidecar_files import (
    SIDECAR_SUFFIXES,
    find_caption_files,
    find_sidecar_files,
    holds_only_numbers,
)
from cutline.data.formats.table_columns import is_weak_caption_name
from cutline.data.formats.webdataset import is_shard_name
from cutline.data.names import get_directory, get_stem
from cutline.data.sources.archives import (
    is_directory_archive,
    is_zip_name,
    list_archive_names,
    mount_archive,
)
from cutline.data.sources.declared_files import Selection, select_files
from cutline.data.sources.hub import HubTree
from cutline.data.sources.split_lists import is_split_list_name
from cutline.data.split_rule import find_file_splits, find_split_word
from cutline.data.tables.files import get_table_suffix
from cutline.errors import CutlineError, format_truncated_list
from cutline.utils.parameter_names import format_parameter

_MIN_JSON_SIDECARS = 5
_NOTES_NAME = re.compile(r"(readme|licen[cs]e|notes|requirements|classes)\w*", re.IGNORECASE)


@dataclass
class Discovery:
    selection: Selection
    messages: list[tuple[int, str]]
    """The logging level and the text of each message about a file that was not read."""
    parts: list[Annotations] = field(default_factory=list)
    """The annotations that make up the dataset."""
    files: list[str] = field(default_factory=list)
    """The tables or sidecar files that hold the user's annotations."""
    result_files: list[str] = field(default_factory=list)
    """The `metadata.*` tables of Cutline's results, which are read only if `files` is empty."""
    side_tables: list[Annotations] = field(default_factory=list)
    """The other tables without captions, which may list the splits."""
    joined_tables: list[Annotations] = field(default_factory=list)
    """Those of `side_tables` that would be the dataset if it had no captions."""

    @property
    def has_captions(self) -> bool:
        return any(part.has_captions for part in self.parts)


def discover_annotations(tree: FileTree, reading: Reading) -> Discovery:
    """Read a directory. Its zip archives are opened if they are declared, or it has no captions."""
    selection = select_files(tree, reading)
    archives = list(filter(is_zip_name, selection.names))
    is_declared = bool(archives) and bool(selection.declaration or reading.data_files)
    discovery = None if is_declared else _Search(tree, selection, reading).run()
    if discovery and discovery.has_captions:
        return discovery
    shards = [name for name in (discovery.files if discovery else ()) if is_shard_name(name)]
    archives += [name for name in shards if is_directory_archive(tree.get_path(name))]
    loose_image_count = 0 if is_declared else len(tree.image_names)
    warnings = [_mount_if_needed(tree, name, selection, loose_image_count) for name in archives]
    if tree.mounted_archives or not discovery:
        discovery = _Search(tree, selection, reading).run()
    discovery.messages += [(logging.WARNING, text) for text in warnings if text]
    return discovery


def _mount_if_needed(
    tree: FileTree, archive: str, selection: Selection, loose_image_count: int
) -> str | None:
    """Mount an archive unless it seems to be a backup of the images. Return any warning."""
    try:
        members = list_archive_names(tree, archive)
    except CutlineError as error:
        if not loose_image_count:
            raise
        return f"Not read: {error}"
    image_count = sum(map(is_image_name, members))
    has_annotations = any(map(is_annotation_name, members))
    if image_count > 2 * loose_image_count or (has_annotations and not image_count):
        mount_archive(tree, archive)
        selection.names.remove(archive)
        selection.names += (names := tree.mounted_archives[archive])
        if split := selection.splits.get(archive):
            selection.splits |= dict.fromkeys(names, split)
    elif has_annotations:
        return f"Not read, as the images are also outside it: {tree.root / archive}."
    return None


class _Search:
    """One pass over the selected files of a directory."""

    def __init__(self, tree: FileTree, selection: Selection, reading: Reading) -> None:
        self._tree, self._selection, self._reading = tree, selection, reading
        self._candidates = Candidates(tree, reading)
        self._candidates.messages += [(logging.WARNING, text) for text in selection.warnings]
        self._discovery = Discovery(selection, self._candidates.messages)

    def run(self) -> Discovery:
        names, candidates, discovery = self._selection.names, self._candidates, self._discovery
        sidecars, sidecar_error = {}, None
        try:
            sidecars = find_caption_files(self._tree, names)
        except CutlineError as error:  # it matters only if no table has the captions
            sidecar_error = error
        json_sidecars = find_sidecar_files(names, (".json",))
        if len(json_sidecars) * 2 < min(len(self._tree.image_names), _MIN_JSON_SIDECARS * 2):
            json_sidecars = {}  # such as captions.json beside captions.png
        claimed = {*sidecars.values(), *json_sidecars.values()}
        if holds_only_numbers(self._tree, list(sidecars.values())):
            candidates.report_unread(sidecars.values(), "it holds coordinates", logging.INFO)
            sidecars = {}
        other_names = [name for name in names if name not in claimed and not is_image_name(name)]
        tables = candidates.read_best_rank(other_names)
        if tables and sidecar_error:
            candidates.messages.append((logging.WARNING, f"Not read: {sidecar_error}"))
        elif sidecar_error:
            raise sidecar_error
        if tables and (not sidecars or self._prefers_tables(tables, sidecars)):
            self._choose_tables(tables)
        else:
            candidates.report_unread(
                [table.name for table in tables], "the images have caption files"
            )
            self._choose_directory(sidecars, json_sidecars)
            self._report_unpaired_texts(other_names, sidecars, tables)
        self._check_errors()
        self._report_other_files(other_names)
        discovery.side_tables = [
            table for table in candidates.uncaptioned if table not in discovery.parts
        ]
        return discovery

    def _prefers_tables(self, tables: Sequence[Annotations], sidecars: dict[str, str]) -> bool:
        """Decide between tables and sidecar files. Raises CutlineError if both are plausible."""
        candidates, first_name = self._candidates, tables[0].name
        if not any(map(candidates.names_any_image, tables)):
            return False
        records = [record for table in tables for record in table.records if any(record.captions)]
        image_count = len({record.image for record in records})
        sample = dict(itertools.islice(sidecars.items(), SAMPLE_SIZE))
        sampled = read_image_directory(
            self._tree, list(sample), sample, Reading(encoding=self._reading.encoding)
        )
        is_copy = {
            " ".join(text.split()) for record in sampled.records for text in record.captions if text
        } <= {" ".join(text.split()) for record in records for text in record.captions}
        is_minority = len(sidecars) * 2 < image_count
        if is_copy and not any(map(candidates.names_local_images, tables)):
            return is_minority  # the table is the index of a download
        if is_copy and len(sidecars) <= image_count:
            return True
        is_declared = bool(self._reading.named_columns or self._selection.declaration)
        if is_minority or is_declared or get_rank(first_name) < Rank.TABLE:
            candidates.report_unread(
                sorted(set(sidecars.values())), f"{first_name} takes precedence"
            )
            return True
        if all(
            table.caption_columns and is_weak_caption_name(table.caption_columns[0])
            for table in tables
        ):
            return False
        example = next(iter(sidecars.values()))
        is_text_table = get_table_suffix(first_name) == ".txt"
        directory = get_directory(example) if is_text_table else "**"
        pattern = f"{directory}/*{get_table_suffix(example)}".lstrip("/")
        table_names = [table.name for table in tables]
        raise CutlineError(
            f"{self._tree.root} has captions in {format_truncated_list(table_names)}, and "
            f"different ones in files such as {example}. Choose with "
            f"{format_parameter('data_files', table_names[:5])} or "
            f"{format_parameter('data_files', [pattern])}."
        )

    def _choose_tables(self, tables: list[Annotations]) -> None:
        rank, families = get_rank(tables[0].name), {get_family(table.name) for table in tables}
        directories = {get_directory(table.name) for table in tables}
        is_listed = bool(self._reading.data_files or self._selection.splits)

        def is_uncaptioned_part(name: str) -> bool:
            """Such as a test set, if its name or the user says that it belongs."""
            if rank == Rank.METADATA:
                return is_metadata_file(name) and get_directory(name) not in directories
            return get_family(name) in families and (is_listed or rank == Rank.SHARD)

        tables += [
            table for table in self._candidates.uncaptioned if is_uncaptioned_part(table.name)
        ]
        self._set_parts(tables)
        self._discovery.joined_tables = [
            table
            for table in self._list_column_tables()
            if get_rank(table.name) <= min(rank, Rank.METADATA) and table not in tables
        ]

    def _choose_directory(self, sidecars: dict[str, str], json_sidecars: dict[str, str]) -> None:
        """No table has captions: read sidecar files, a table without captions, or only images."""
        discovery, reading, names = self._discovery, self._reading, self._selection.names
        images = list(filter(is_image_name, names))
        if reading.images and not images and not self._candidates.uncaptioned:
            texts = [name for name in names if name.lower().endswith(SIDECAR_SUFFIXES)]
            sidecars = {name.rpartition(".")[0]: name for name in texts}
            images = list(sidecars)
        directory = read_image_directory(self._tree, images, sidecars, reading)
        is_other_column = (reading.caption_column or "caption").casefold() not in (
            "caption",
            "label",
        )
        if json_sidecars and (not sidecars or is_other_column):
            try:
                if annotations := read_json_sidecars(self._tree, directory, json_sidecars, reading):
                    directory, sidecars = annotations, json_sidecars
            except CutlineError as error:
                if is_other_column and not self._candidates.uncaptioned:
                    raise
                self._candidates.messages.append((logging.WARNING, f"Not read: {error}"))
        discovery.parts = [directory]
        if sidecars:
            discovery.files = sorted(set(sidecars.values()))
            discovery.joined_tables = self._list_column_tables()
        else:
            self._choose_last_resort(directory)

    def _choose_last_resort(self, directory: Annotations) -> None:
        """Read a table that only resembles a result, photo metadata, or an uncaptioned table."""
        discovery, results = self._discovery, self._candidates.results
        tables = [
            table
            for table in self._candidates.uncaptioned
            if table.records and not may_be_unrelated(table.name)
        ]
        resembling = [
            result
            for result in results
            if not has_only_results(result)
            and not any(_is_filled_copy(result, table) for table in tables)
        ]
        tables = (
            resembling or [table for table in tables if not is_shard_name(table.name)] or tables
        )
        if not resembling and self._choose_photo_library(directory, bool(tables)):
            return
        if tables:
            best_rank = min(get_rank(table.name) for table in tables)
            self._set_parts([table for table in tables if get_rank(table.name) == best_rank])
        elif tables := [table for table in results if is_metadata_file(table.name)]:
            self._set_parts(tables)
            discovery.files, discovery.result_files = [], discovery.files
            _apply_directory_labels(discovery.parts, directory)

    def _choose_photo_library(self, directory: Annotations, has_table: bool) -> bool:
        """Read the images' own metadata, unless they are on the hub and not yet downloaded."""
        from cutline.data.formats.photo_metadata import read_photo_library  # it imports Pillow

        discovery, names = self._discovery, self._selection.names
        has_table = has_table or any(
            is_metadata_file(table.name) for table in self._candidates.results
        )
        if isinstance(self._tree, HubTree) or not (
            library := read_photo_library(self._tree, directory, names, self._reading, has_table)
        ):
            return False
        discovery.parts, discovery.files = [library.annotations], library.sidecars
        discovery.joined_tables = self._list_column_tables()
        if library.errors:
            message = (
                f"Not read, as its XMP is invalid: {format_truncated_list(library.errors, 3)}."
            )
            self._candidates.messages.append((logging.WARNING, message))
        return True

    def _list_column_tables(self) -> list[Annotations]:
        return [
            table
            for table in self._candidates.uncaptioned
            if not may_be_unrelated(table.name)
            and not is_shard_name(table.name)
            and self._candidates.names_local_images(table)
        ]

    def _set_parts(self, tables: list[Annotations]) -> None:
        tables_by_name, declared = {table.name: table for table in tables}, self._selection.splits
        tables = [tables_by_name[name] for name in self._selection.names if name in tables_by_name]
        splits = find_file_splits(tables_by_name)
        for table in tables:
            table.split = declared.get(table.name) or splits[table.name]
        is_listed = tables_by_name.keys() <= {*declared, *self._reading.data_files}
        parts = tables if is_listed else select_parts(self._tree, tables)
        copies = [table.name for table in tables if table not in parts]
        self._candidates.report_unread(copies, "it repeats the captions", logging.INFO)
        self._discovery.parts, self._discovery.files = parts, [table.name for table in parts]

    def _check_errors(self) -> None:
        """Raise the error of a file that is, or may be, part of the dataset. Report the others."""
        parts = self._discovery.parts
        for name, error in self._candidates.errors.items():
            is_part = name in self._selection.splits or any(
                get_family(name) == get_family(part.name)
                or (
                    part.split
                    and find_split_word(name)
                    and get_table_suffix(name) == get_table_suffix(part.name)
                )
                for part in parts
            )
            outranks = get_rank(name) < min(Rank.SHARD, get_rank(parts[0].name))
            is_likelier = (
                mentions_captions(name)
                and not may_be_unrelated(name)
                and get_rank(parts[0].name) == Rank.TABLE
                and not mentions_captions(parts[0].name)
            )
            if is_part or outranks or is_likelier or not self._discovery.has_captions:
                raise error
            self._candidates.messages.append((logging.WARNING, f"Not read: {error}"))

    def _report_other_files(self, names: Sequence[str]) -> None:
        candidates, parts = self._candidates, self._discovery.parts
        candidates.report_unread(
            [table.name for table in candidates.results if table not in parts],
            "it looks like Cutline's output",
            logging.INFO if self._discovery.has_captions else logging.WARNING,
        )
        candidates.report_unread(
            [
                table.name
                for table in candidates.uncaptioned
                if table.text_columns and table not in parts
            ],
            "it has text but no caption column",
        )
        unsupported = [name for name in names if is_unsupported_caption_file(name)]
        candidates.report_unread(
            [name for name in unsupported if not is_zip_name(name)], "its format is not supported"
        )
        candidates.report_unread(
            [
                name
                for name in unsupported
                if is_zip_name(name)
                and name not in self._tree.mounted_archives
                and self._discovery.has_captions
            ],
            "there are captions outside it",
        )

    def _report_unpaired_texts(
        self, names: Sequence[str], sidecars: dict[str, str], tables: Sequence[Annotations]
    ) -> None:
        candidates, directories = self._candidates, set(map(get_directory, sidecars.values()))
        known = {*candidates.errors, *self._discovery.files}
        known |= {table.name for table in (*tables, *candidates.uncaptioned, *candidates.results)}
        texts = [
            name
            for name in names
            if name.lower().endswith(SIDECAR_SUFFIXES)
            and name not in known
            and not is_split_list_name(name)
            and not _NOTES_NAME.fullmatch(get_stem(name))
        ]
        candidates.report_unread(
            [
                name
                for name in texts
                if get_directory(name) in directories
                or mentions_captions(get_directory(name))
                or not name.lower().endswith(".txt")
            ],
            "it is paired with no image",
        )


def _is_filled_copy(result: Annotations, table: Annotations) -> bool:
    return table.records[0].columns.keys() <= result.records[0].columns.keys()


def _apply_directory_labels(results: Sequence[Annotations], directory: Annotations) -> None:
    """Override `results` with the labels and splits in directory names, which are annotations."""
    annotations = {record.image: record for record in directory.records}
    for table in results:
        table.directory_splits = directory.directory_splits
        prefix = f"{get_directory(table.name)}/"
        for index, result in enumerate(table.records):
            annotation = annotations.get(f"{prefix}{result.image}") or annotations.get(
                result.image, result
            )
            table.records[index] = replace(
                result,
                captions=annotation.captions or result.captions,
                columns={**result.columns, **annotation.columns},
            )
