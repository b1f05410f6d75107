"""Whether several annotation files are parts of one dataset, copies, or competing readings."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

from cutline.data.directories import FileTree
from cutline.data.formats.record import Annotations, EmbeddedImage
from cutline.data.formats.webdataset import is_shard_name
from cutline.data.names import get_basename, get_directory
from cutline.data.split_rule import find_split_word
from cutline.data.tables.files import ARROW_SUFFIXES
from cutline.errors import CutlineError, format_truncated_list
from cutline.utils.parameter_names import format_parameter

_SHARD_NUMBER = re.compile(r"\d[-_]of[-_]\d|(part|shard|chunk)[-_.]?\d|(?<!\d)0\d{3,}(?!\d)")
_RANDOM_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}")


def get_family(name: str) -> str:
    """Remove what differs between shards: the directory, numbers, random ids and split names."""
    basename = _RANDOM_ID.sub("", get_basename(name).lower())
    words = re.findall(r"[^\W\d_]+", basename)
    if len(words) > 2:  # train_a.csv
        words = [word for word in words if len(word) > 1]
    return " ".join(word for word in words if not find_split_word(word))


def select_parts(tree: FileTree, tables: Sequence[Annotations]) -> list[Annotations]:
    """Return `tables` without copies. Raises CutlineError if they are not one dataset."""
    if _are_parts(tree, tables):
        return list(tables)
    distinct = _remove_copies(tables)
    if _are_parts(tree, distinct):
        return distinct
    names = [table.name for table in distinct]
    raise CutlineError(
        f"{tree.root} holds several caption files: {format_truncated_list(names)}. "
        f"Name one of them, or select them with {format_parameter('data_files')}."
    )


def _are_parts(tree: FileTree, tables: Sequence[Annotations]) -> bool:
    """Files of different splits are parts. Others must be named alike, and not overlap."""
    tables_by_split = defaultdict(list)
    for table in tables:
        tables_by_split[table.split].append(table)
    groups = [tables] if None in tables_by_split else tables_by_split.values()
    return all(len(group) == 1 or _are_shards(tree, group) for group in groups)


def _are_shards(tree: FileTree, tables: Sequence[Annotations]) -> bool:
    names = [table.name for table in tables]
    is_family = len(set(map(get_family, names))) == 1
    if not is_family and not all(
        name.lower().endswith(ARROW_SUFFIXES)
        or is_shard_name(name)
        or get_basename(name).lower().startswith("metadata.")
        or ".token" in name.lower()
        for name in names
    ):
        return False
    # Numbered shards in one directory may each have some of an image's captions.
    series = defaultdict(list)
    for table in tables:
        is_numbered = _SHARD_NUMBER.search(get_basename(table.name).lower())
        key = (get_directory(table.name), get_family(table.name)) if is_numbered else table.name
        series[key].append(table)
    seen: set[Hashable] = set()
    for group in series.values() if len(series) > 1 else ():
        images = {image for table in group for image in _list_images(tree, table)}
        if len(images & seen) * 2 > min(len(images), len(seen)):
            return False
        seen |= images
    return True


def _list_images(tree: FileTree, table: Annotations) -> list[Hashable]:
    """Identify each record's image. Tables in two directories may each have their own `0.jpg`."""
    prefix = f"{get_directory(table.name)}/"
    has_images = prefix != "/" and any(
        tree.has_file(f"{prefix}{directory}{record.image}")
        for record in table.records[:20]
        for directory in ("", "images/")
    )
    return [
        record.image.path
        if isinstance(record.image, EmbeddedImage)
        else prefix * has_images + record.image
        for record in table.records
    ]


def _remove_copies(tables: Sequence[Annotations]) -> list[Annotations]:
    """Remove a file with the same captions as another, or as the files of each split together."""
    contents = {
        table: frozenset(
            (get_basename(str(record.image)), caption)
            for record in table.records
            for caption in record.captions or (str(record.columns),)
        )
        for table in tables
    }
    split_content = frozenset[tuple[str, str]]().union(
        *(contents[table] for table in tables if table.split)
    )
    preferred = sorted(
        (table for table in tables if table.split or contents[table] != split_content),
        key=lambda table: (
            not any(record.split for record in table.records),
            table.name.count("/"),
        ),
    )
    first_tables: dict[Hashable, Annotations] = {}
    for table in preferred:
        first_tables.setdefault((table.split, contents[table]), table)
    return [table for table in tables if table in first_tables.values()]
