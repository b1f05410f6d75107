"""Reading the files that may hold a directory's annotations, and sorting them by what they hold."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from cutline.data.cells import is_text
from cutline.data.dataset import Reading
from cutline.data.directories import FileTree, is_image_name
from cutline.data.discovery.file_names import (
    get_rank,
    is_candidate_name,
    is_metadata_file,
    may_be_unrelated,
    mentions_captions,
)
from cutline.data.discovery.result_tables import (
    has_only_results,
    has_result_columns,
    is_atlas_table,
)
from cutline.data.discovery.sharding import get_family
from cutline.data.downloads import is_url
from cutline.data.formats.record import Annotations, EmbeddedImage
from cutline.data.formats.registry import read_annotation_file
from cutline.data.formats.webdataset import is_shard_name
from cutline.data.names import casefold_path, get_basename, get_stem, parse_image_number
from cutline.data.split_rule import find_split_word
from cutline.errors import CutlineError, format_truncated_list

SAMPLE_SIZE = 200

_MAX_UNRELATED_FILES = 40
_MAX_PROBED_BYTES = 20_000_000


class Candidates:
    """The files of a directory that have been read, other than those with the best captions."""

    def __init__(self, tree: FileTree, reading: Reading) -> None:
        self._tree, self._reading = tree, reading
        self._unrelated_count = 0
        self.uncaptioned: list[Annotations] = []
        self.results: list[Annotations] = []
        """The tables that Cutline may have written."""
        self.errors: dict[str, CutlineError] = {}
        self.messages: list[tuple[int, str]] = []

    def read_best_rank(self, names: Sequence[str]) -> list[Annotations]:
        """Return the captioned files of the best rank that has any, and report the others."""
        names_by_rank = defaultdict(list)
        for name in filter(is_candidate_name, names):
            names_by_rank[get_rank(name)].append(name)
        best: list[Annotations] = []
        for _, rank_names in sorted(names_by_rank.items()):
            if best:
                self._report_outranked(rank_names, best[0])
            else:
                best = self._remove_strays(self._read_files(rank_names))
        return best

    def report_unread(
        self, names: Iterable[str], reason: str, level: int = logging.WARNING
    ) -> None:
        if paths := [self._tree.root / name for name in names]:
            self.messages.append(
                (level, f"Not read, as {reason}: {format_truncated_list(paths, 3)}.")
            )

    def names_local_images(self, table: Annotations) -> bool:
        """Whether a sample of the records names an image that is embedded or in the directory."""
        for record in table.records[:: max(1, len(table.records) // SAMPLE_SIZE)]:
            if isinstance(record.image, EmbeddedImage):
                return True
            name = get_basename(casefold_path(record.image))
            keys = (name, get_stem(name), f"{name}_1", name.lstrip("0"))
            if not is_url(record.image) and not self._image_keys.isdisjoint(keys):
                return True
        return False

    def names_any_image(self, table: Annotations) -> bool:
        has_urls = any(is_url(str(record.image)) for record in table.records[:SAMPLE_SIZE])
        return has_urls or self.names_local_images(table)

    @cached_property
    def _image_keys(self) -> set[str | None]:
        tree = FileTree(Path(self._reading.images)) if self._reading.images else self._tree
        stems = {casefold_path(get_stem(name)) for name in tree.image_names}
        return {*stems, *(parse_image_number(name, 6) for name in tree.image_names)}

    def _read_files(self, names: Sequence[str]) -> list[Annotations]:
        """Return the files with captions, in the order of `names`."""
        captioned, unexamined = {}, []
        self._tree.fetch_files(name for name in names if not may_be_unrelated(name))
        for name in sorted(names, key=lambda name: (not mentions_captions(name), name.count("/"))):
            if may_be_unrelated(name) and self._unrelated_count >= _MAX_UNRELATED_FILES:
                unexamined.append(name)
            elif (table := self._read_file(name)) is None:
                self._unrelated_count += 1
            elif (has_only_results if is_metadata_file(name) else has_result_columns)(table):
                self.results.append(table)
            elif table.has_captions:
                captioned[name] = table
            else:
                self.uncaptioned.append(table)
                self._unrelated_count += may_be_unrelated(name)
        self.report_unread(
            unexamined, f"{_MAX_UNRELATED_FILES} others had no captions", logging.INFO
        )
        return [captioned[name] for name in names if name in captioned]

    def _read_file(self, name: str) -> Annotations | None:
        self._tree.fetch_files([name])
        path = self._tree.get_source_path(name)
        is_empty = not path.is_file() or not path.stat().st_size
        if (is_empty and not is_metadata_file(name)) or is_atlas_table(path):
            return None
        try:
            table = read_annotation_file(path, self._reading)
        except CutlineError as error:
            if not may_be_unrelated(name) or mentions_captions(name):
                self.errors[name] = error
            return None
        table.name = name
        if may_be_unrelated(name) and not self._is_plausible(table):
            if table.has_captions and mentions_captions(name):
                self.report_unread([name], "it names none of the images")
            return None
        return table

    def _is_plausible(self, table: Annotations) -> bool:
        """Notes and settings can parse as a table, but as one that names no image."""
        records = table.records[:SAMPLE_SIZE]
        if any(is_image_name(str(record.image)) or record.id for record in records):
            return True
        if not self._image_keys:
            return len(records) > 1 and all(is_text(list(record.captions)) for record in records)
        return self.names_any_image(table)

    def _remove_strays(self, tables: list[Annotations]) -> list[Annotations]:
        """A table of other things has no claim beside one that names the directory's images."""
        if any(mentions_captions(table.name) for table in tables):
            # As with ROCO's keywords.txt, a second column need not hold captions.
            others = [
                table.name
                for table in tables
                if table.name.lower().endswith(".txt")
                and not mentions_captions(table.name)
                and not find_split_word(get_basename(table.name))
            ]
            self.report_unread(others, "another file is named for captions")
            tables = [table for table in tables if table.name not in others]
        if len(tables) < 2 or not any(map(self.names_local_images, tables)):
            return tables
        families = {get_family(table.name) for table in tables if self.names_any_image(table)}
        strays = [table for table in tables if get_family(table.name) not in families]
        self.report_unread([table.name for table in strays], "it names none of the images")
        return [table for table in tables if table not in strays]

    def _report_outranked(self, names: Sequence[str], best: Annotations) -> None:
        """Read the small files, to report only those with captions. Judge the others by name."""
        paths = {name: self._tree.get_path(name) for name in names}
        small = {
            name: None
            for name, path in paths.items()
            if path.is_file() and path.stat().st_size <= _MAX_PROBED_BYTES
        }
        unread = [table.name for table in self._read_files(list(small))]
        unread += [
            name
            for name in names
            if name not in small
            and (mentions_captions(name) or not (may_be_unrelated(name) or is_shard_name(name)))
        ]
        self.report_unread(unread, f"{best.name} takes precedence")
