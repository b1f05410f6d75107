"""Tables in JSON and JSON Lines, in the shapes that scripts and DataFrame libraries write."""

import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cutline.data.columns import IMAGE_COLUMN_NAMES, KNOWN_COLUMN_NAME, find_candidate_columns
from cutline.data.dataset import SPLITS, normalize_split_name
from cutline.data.directories import is_image_name
from cutline.data.names import normalize_name
from cutline.data.tables.table import Table
from cutline.data.tables.text import iterate_line_chunks, split_lines
from cutline.errors import CutlineError, format_truncated_list
from cutline.utils.parsing import MAX_NESTING_DEPTH, parse_json

_OBJECT_LINES_START = re.compile(r"\s*\{[^\r\n]*\}[ \t]*[\r\n]\s*\{")
_ARRAY_START = re.compile(r"\s*\[")


def parse_json_document(
    text: str, path: Path, is_named_json: bool
) -> tuple[Any, Sequence[int] | None]:
    """Parse JSON or JSON Lines, by content. For the latter, also return each row's line number."""
    if not text or text.isspace():
        return [], None
    if _OBJECT_LINES_START.match(text) or not (is_named_json or _ARRAY_START.match(text)):
        return _parse_lines(text, path)
    return _parse_value(text, path, 1), None


def build_json_table(path: Path, content: Any, line_numbers: Sequence[int] | None) -> Table:
    return Table.from_rows(path, _list_rows(path, content), line_numbers)


def _parse_lines(text: str, path: Path) -> tuple[list[Any], list[int]]:
    rows: list[Any] = []
    numbers: list[int] = []
    first_number = 1
    for lines in map(split_lines, iterate_line_chunks(text)):
        is_filled = list(map(str.strip, lines))
        batch = list(itertools.compress(lines, is_filled))
        batch_numbers = list(itertools.compress(itertools.count(first_number), is_filled))
        try:
            values = _parse_batch(batch)
        except (ValueError, RecursionError):
            values = []
        if len(values) != len(batch):  # find the malformed line
            values = map(_parse_value, batch, itertools.repeat(path), batch_numbers)
        rows += values
        numbers += batch_numbers
        first_number += len(lines) - 1
    return rows, numbers


def _parse_batch(lines: list[str]) -> Any:
    """Parse lines as one array, which is faster and makes the rows share their key strings."""
    max_depth = sum(max(map(str.count, lines, itertools.repeat(bracket))) for bracket in "[{")
    parse = json.loads if max_depth < MAX_NESTING_DEPTH else parse_json
    return parse(f"[{','.join(lines)}]")


def _parse_value(text: str, path: Path, first_line: int) -> Any:
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise CutlineError(f"{path}, line {line}: not valid JSON ({error.msg}).") from None
    except ValueError as error:
        raise CutlineError(f"{path}, line {first_line}: {error}.") from None


def _list_rows(path: Path, content: Any) -> list[Any]:
    if isinstance(content, list):
        return list(map(_convert_list_entry, content)) if _is_headerless(content) else content
    if not isinstance(content, dict):
        raise _create_shape_error(path)
    if not content or is_image_name(next(iter(content))):
        return _list_keyed_rows(content)
    containers = {key: value for key, value in content.items() if isinstance(value, list | dict)}
    if any(normalize_split_name(key) in SPLITS for key in itertools.islice(containers, 10)):
        return [
            {"split": split} | row if isinstance(row, dict) else row
            for split, part in containers.items()
            if isinstance(part, list) or normalize_split_name(split) in SPLITS
            for row in _list_rows(path, part)
        ]
    if (rows := _transpose_columns(content)) is not None:
        return rows
    if len(content) <= 20 and (rows := _unwrap_rows(path, content)) is not None:
        return rows
    if any(isinstance(content[key], str) and is_image_name(content[key]) for key in content):
        return [content]  # JSON Lines with one line
    if any(isinstance(value, int | float) for value in content.values()):
        raise _create_shape_error(path)
    return _list_keyed_rows(content)


def _create_shape_error(path: Path) -> CutlineError:
    return CutlineError(
        f"{path} must hold a list of objects, one for each row, or map each image to its captions."
    )


def _is_headerless(entries: list[Any]) -> bool:
    return bool(entries) and isinstance(entries[0], str | int | list)


def _convert_list_entry(entry: Any) -> Any:
    """Convert an image's name, or an [image, caption] pair in either order, to a row."""
    match entry:
        case str() | int():
            return {"file_name": entry}
        case [caption, str(image)] if is_image_name(image):
            return {"file_name": image, "caption": caption}
        case [image, caption]:
            return {"file_name": image, "caption": caption}
    return entry


def _list_keyed_rows(content: dict[str, Any]) -> list[Any]:
    """Convert a mapping from each image's name or id to its captions, or to its row."""
    first_value = next(iter(content.values()), None)
    has_image_column = isinstance(first_value, dict) and find_candidate_columns(
        list(first_value), IMAGE_COLUMN_NAMES[:2]
    )
    key_column = "id" if has_image_column else "file_name"
    return [
        {key_column: key, **value}
        if isinstance(value, dict)
        else {key_column: key, "caption": value}
        for key, value in content.items()
    ]


def _transpose_columns(content: dict[str, Any]) -> list[Any] | None:
    """Convert a mapping from column names to values, or pandas' `split` orientation, to rows."""
    match content:
        case {"columns": list(names), "data": [list(), *_] as rows}:
            return [
                dict(zip(map(str, names), row, strict=False)) if isinstance(row, list) else row
                for row in rows
            ]
    if not any(
        KNOWN_COLUMN_NAME.fullmatch(normalize_name(key)) for key in itertools.islice(content, 100)
    ):
        return None
    columns = list(content.values())
    if all(isinstance(column, dict) for column in columns):
        if len(columns) > 1 and all(column.keys() == columns[0].keys() for column in columns):
            index_column = "file_name" if any(map(is_image_name, columns[0])) else None
            return [
                {name: column[index] for name, column in content.items()}
                | ({index_column: index} if index_column else {})
                for index in columns[0]
            ]
    elif all(isinstance(column, list) for column in columns):
        holds_rows = all(isinstance(value, dict) for column in columns for value in column[:1])
        if len(set(map(len, columns))) == 1 and not holds_rows:
            return [dict(zip(content, row, strict=True)) for row in zip(*columns, strict=True)]
    return None


def _unwrap_rows(path: Path, content: dict[str, Any]) -> list[Any] | None:
    """Return the rows under one key of `content`, such as `data`, beside any metadata."""
    keys = [
        key
        for key, value in content.items()
        if (isinstance(value, dict) and value and is_image_name(next(iter(value))))
        or (isinstance(value, list) and value and _names_an_image(value[0]))
    ]
    lists = [(key, content[key]) for key in keys if isinstance(content[key], list)]
    if lists and all(str(rows[0].get("image_id")) == key for key, rows in lists):
        return None  # pycocoevalcap's captions by image id
    if len(keys) > 1:
        raise CutlineError(
            f"{path} holds several lists of rows: {format_truncated_list(keys)}. "
            "Save one of them as a file."
        )
    return _list_rows(path, content[keys[0]]) if keys else None


def _names_an_image(row: Any) -> bool:
    return isinstance(row, dict) and bool(
        find_candidate_columns(list(row), IMAGE_COLUMN_NAMES)
        or any(isinstance(value, str) and is_image_name(value) for value in row.values())
    )
