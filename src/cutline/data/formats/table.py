"""Reader for a table with a row for each image, caption or product."""

import base64
import binascii
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cutline.data.cells import LIST_PREFIXES, parse_string_list, split_image_references
from cutline.data.columns import (
    CAPTION_COLUMN_NAMES,
    IMAGE_COLUMN_NAMES,
    KNOWN_COLUMN_NAME,
    SPLIT_COLUMN_NAMES,
    find_candidate_columns,
)
from cutline.data.dataset import Reading
from cutline.data.formats import table_columns
from cutline.data.formats.annotation_file import AnnotationFile
from cutline.data.formats.record import (
    Annotations,
    EmbeddedImage,
    Match,
    Record,
    cache_embedded_image,
)
from cutline.data.names import match_column, normalize_name
from cutline.data.tables import Table, format_cell, format_cells
from cutline.errors import CutlineError

_REJECTION_FLAGS = r"(is|was)?(rejected|precanned|spam)|(review|annotation|caption)?status"
_TRUE_VALUES = frozenset({"true", "1", "yes", "y", "t"})
_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,")
_REFERENCE_MARKERS = ",;|\n#[{( "
_REFERENCE_MARKER = re.compile(f"[{re.escape(_REFERENCE_MARKERS)}]")


@dataclass(frozen=True)
class _Roles:
    table: Table
    """With the nested columns flattened that hold images or captions."""
    image_columns: list[str]
    caption_columns: list[str]


def match(file: AnnotationFile) -> Match:
    return Match.GENERIC if file.is_table else Match.NONE


def read(file: AnnotationFile) -> Annotations:
    return read_rows(file.table, file.reading, is_joined=file.is_joined)


def read_rows(
    table: Table, reading: Reading, format_name: str = "table", is_joined: bool = False
) -> Annotations:
    """Detect the columns that `reading` does not name, and convert each row to records."""
    if not table.row_numbers:
        return Annotations(table.path, [], format_name)
    roles = _detect_roles(table_columns.decode_nested_cells(table), reading, is_joined)
    table, used_columns = roles.table, [*roles.image_columns, *roles.caption_columns]
    split_column = table_columns.find_split_column(table, used_columns)
    other_cells = {
        name: _share_repeated_values(format_cells(values))
        for name, values in table.cells.items()
        if name not in used_columns
        and not (name == split_column and find_candidate_columns([name], SPLIT_COLUMN_NAMES))
    }

    def iterate_text(column: str | None) -> Iterable[str]:
        if column is None:
            return itertools.repeat("")
        return other_cells.get(column) or _share_repeated_values(format_cells(table.cells[column]))

    prefix = table.format_location(0).removesuffix("0")
    locations = [f"{prefix}{number}" for number in table.row_numbers]
    captions = _read_captions(table, roles.caption_columns, locations)
    rejected_count = _remove_rejected_captions(table, captions)
    keys = (key or None for key in iterate_text(table_columns.find_key_column(table)))
    images, extra_images = _read_images(table, roles.image_columns, locations)
    rows = _transpose_cells(other_cells, len(locations))
    records = list(map(Record, images, captions, locations, rows, iterate_text(split_column), keys))
    if extra_images:
        records = [
            replace(record, image=image)
            for index, record in enumerate(records)
            for image in (record.image, *extra_images.get(index, ()))
        ]
    key_columns = [
        name
        for pattern in IMAGE_COLUMN_NAMES[3:]
        for name in find_candidate_columns(table.columns, [pattern])
    ]
    return Annotations(
        table.path,
        records,
        format_name,
        roles.image_columns,
        roles.caption_columns,
        [] if roles.caption_columns else table_columns.list_text_columns(table, used_columns),
        [*table_columns.list_file_name_columns(table), *key_columns],
        [format_rejection_note(rejected_count)] if rejected_count else [],
    )


def parse_captions(value: Any, location: str) -> list[str]:
    """Return the captions in a cell: a string, a list, or a list that was saved as text."""
    values = value if isinstance(value, list) else [value]
    if any(isinstance(element, dict | list) for element in values):
        raise CutlineError(f"{location}: a caption must be a string or a list of strings.")
    if isinstance(value, str) and (elements := parse_string_list(format_cell(value))) is not None:
        values = elements
    return list(map(format_cell, values))


def list_rejection_flags(fields: Iterable[str]) -> list[str]:
    """Return the fields by which a dataset marks a caption as spam or as a stock sentence."""
    return find_candidate_columns(list(fields), [_REJECTION_FLAGS])


def is_rejection(flag: str, value: object) -> bool:
    rejecting_values = {"rejected", "spam"} if flag.lower().endswith("status") else _TRUE_VALUES
    return bool(value) and format_cell(value).lower() in rejecting_values


def format_rejection_note(count: int) -> str:
    return f"{count:,} flagged as rejected and left out"


def _detect_roles(table: Table, reading: Reading, is_joined: bool) -> _Roles:
    """Look in nested fields only if the top-level columns lack the images or the captions."""

    def detect_in(table: Table) -> _Roles:
        image_columns = table_columns.find_image_columns(table, reading.picture_column)
        caption_columns = (
            find_candidate_columns(table.columns, CAPTION_COLUMN_NAMES)
            if is_joined
            else table_columns.find_caption_columns(table, reading.caption_column, image_columns)
        )
        return _Roles(table, image_columns, caption_columns)

    if not (nested := table_columns.list_nested_columns(table)):
        return detect_in(table)
    if any(match_column(table.path, table.columns, name) is None for name in reading.named_columns):
        return detect_in(table_columns.flatten_columns(table, nested))
    known = [name for name in nested if KNOWN_COLUMN_NAME.fullmatch(normalize_name(name))]
    try:
        roles = detect_in(table_columns.flatten_columns(table, known))
    except table_columns.MissingImageColumnError:
        return detect_in(table_columns.flatten_columns(table, nested))
    if roles.caption_columns or is_joined:
        return roles
    flat_table = table_columns.flatten_columns(table, nested)
    columns = table_columns.find_caption_columns(flat_table, None, roles.image_columns)
    return _Roles(flat_table, roles.image_columns, columns) if columns else roles


def _share_repeated_values(values: list[str]) -> list[str]:
    """Store each value of a categorical column once."""
    if len(set(values[:1000])) > 500:
        return values
    first_instances: dict[str, str] = {}
    return list(map(first_instances.setdefault, values, values))


def _transpose_cells(
    cells: Mapping[str, Sequence[str]], row_count: int
) -> Iterable[dict[str, str]]:
    rows = zip(*cells.values(), strict=True) if cells else itertools.repeat((), row_count)
    return map(dict, map(zip, itertools.repeat(tuple(cells)), rows))


def _read_captions(
    table: Table, columns: Sequence[str], locations: Sequence[str]
) -> list[tuple[str, ...]]:
    """Return each row's captions. A row with none has one empty string."""
    if len(columns) == 1 and set(map(type, cells := table.cells[columns[0]])) <= {str, type(None)}:
        return [
            tuple(filter(None, parse_captions(text, ""))) or ("",)
            if text.startswith(LIST_PREFIXES)
            else (text,)
            for text in format_cells(cells)
        ]
    return [
        tuple(text for cell in cells for text in parse_captions(cell, location) if text)
        or ("",) * bool(columns)
        for location, *cells in zip(
            locations, *(table.cells[name] for name in columns), strict=True
        )
    ]


def _remove_rejected_captions(table: Table, captions: list[tuple[str, ...]]) -> int:
    indices: set[int] = set()
    for flag in list_rejection_flags(table.columns):
        values = format_cells(table.cells[flag])
        rejections = {value for value in set(values) if is_rejection(flag, value)}
        indices.update(
            index
            for index, value in enumerate(values)
            if value in rejections and any(captions[index])
        )
    for index in indices:
        captions[index] = ()
    return len(indices)


def _read_images(
    table: Table, columns: Sequence[str], locations: Sequence[str]
) -> tuple[Sequence[str | EmbeddedImage], dict[int, list[str | EmbeddedImage]]]:
    """Return each row's first image, and the others of the rows that have several, by index."""
    cells = table.cells[columns[0]]
    first_images: list[str | EmbeddedImage] = [""] * len(cells)
    indices: Iterable[int] = range(len(cells))
    if len(columns) == 1 and set(map(type, cells)) <= {str, int, type(None)}:
        first_images[:] = names = format_cells(
            cells
        )  # most cells are one name, and need no parsing
        has_any = any(map("".join(names).__contains__, _REFERENCE_MARKERS))
        indices = itertools.compress(
            indices, map(_REFERENCE_MARKER.search, names) if has_any else ()
        )
    extra_images = {}
    for index in indices:
        row, location = [table.cells[name][index] for name in columns], locations[index]
        images = [image for cell in row for image in _parse_images(cell, location) if image]
        first_images[index] = images[0] if images else ""
        if len(images) > 1:
            extra_images[index] = list(dict.fromkeys(images))[1:]
    return first_images, extra_images


def _parse_images(value: Any, location: str) -> Sequence[str | EmbeddedImage]:
    if isinstance(value, EmbeddedImage):
        return [value]
    if isinstance(value, list):
        return [image for element in value for image in _parse_images(element, location)]
    if not (prefix := _DATA_URL.match(text := format_cell(value))):
        return split_image_references(text)
    try:
        return [cache_embedded_image(base64.b64decode(text[prefix.end() :]), None)]
    except (binascii.Error, ValueError) as error:
        raise CutlineError(f"{location}: the image is not valid base64 ({error}).") from None
