"""Parsing CSV and TSV text, with detection of the separator and of the quoting convention."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cutline.data.cells import is_image_reference
from cutline.data.columns import IMAGE_COLUMN_NAMES, find_candidate_columns
from cutline.data.formula_escaping import unescape_formula
from cutline.data.tables.grid import (
    MAX_HEADER_ROW,
    NUMBERED_KEY,
    build_grid_table,
    score_header_rows,
)
from cutline.data.tables.table import Table
from cutline.data.tables.text import iterate_line_chunks, split_lines
from cutline.errors import CutlineError

_SEPARATORS = ",\t;|"
_RARELY_QUOTED_SEPARATORS = "\t|"
_REST_OF_LINE = re.compile(r"[^\r\n]*")
_MAX_PREFIX_LENGTH = 2000


def parse_delimited_table(path: Path, text: str, named_columns: Sequence[str]) -> Table:
    separator = _detect_separator(path, text, named_columns)
    escapes_quotes = path.name.startswith("part-") and '\\"' in text  # Spark's default
    grid, has_multiline_rows, error = _parse_rows(text, separator, True, escapes_quotes)
    is_suspect = not escapes_quotes and (error or has_multiline_rows)
    uses_quotes = not is_suspect or not _has_literal_quotes(text, separator, bool(error))
    if not uses_quotes:
        grid, _, error = _parse_rows(text, separator, False, False)
    if error:
        raise CutlineError(
            f"{path}, row {len(grid) + 1}: a quotation mark is misplaced or never closed, "
            f"or a cell is too long ({error})."
        )
    table = build_grid_table(path, grid, named_columns, separator=separator)
    # Cutline may have escaped file names in any table, and text in a table of model outputs.
    escaped_columns = find_candidate_columns(table.columns, IMAGE_COLUMN_NAMES)
    if "confidence" in table.columns:
        escaped_columns += find_candidate_columns(table.columns, ["caption|label"])
    unescaped = {
        name: [unescape_formula(cell) if cell[:1] == "'" else cell for cell in table.cells[name]]
        for name in (escaped_columns if "'" in text else ())
    }
    return replace(
        table.with_cells(unescaped), uses_quotes=uses_quotes, escapes_quotes=escapes_quotes
    )


def _parse_rows(
    text: str, separator: str, uses_quotes: bool, escapes_quotes: bool
) -> tuple[list[list[str]], bool, str | None]:
    """Return the rows up to any error, whether one spans several lines, and the error."""
    # StringIO copies its text at 4 bytes a character.
    chunks = (io.StringIO(chunk, newline="") for chunk in iterate_line_chunks(text))
    reader = csv.reader(
        itertools.chain.from_iterable(chunks),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if uses_quotes else csv.QUOTE_NONE,
        escapechar="\\" if escapes_quotes else None,
        skipinitialspace=True,
        strict=True,
    )
    grid: list[list[str]] = []
    try:
        grid.extend(reader)
    except csv.Error as error:
        return grid, False, str(error)
    return grid, reader.line_num > len(grid), None


def _detect_separator(path: Path, text: str, named_columns: Sequence[str]) -> str:
    lines = split_lines(text[:100_000])[:100]
    default_separator = "\t" if ".tsv" in path.name.lower() else ","

    def score_separator(separator: str) -> tuple[int, int, int, bool]:
        rows = [row for row in csv.reader(lines, delimiter=separator) if len(row) > 1]
        image_count = sum(
            any(
                is_image_reference(cell.strip()) and not _holds_other_fields(cell, separator)
                for cell in row
            )
            for row in rows
        )
        return (
            score_header_rows(rows[:MAX_HEADER_ROW], named_columns),
            image_count,
            max(Counter(map(len, rows)).values(), default=0),
            separator == default_separator,
        )

    return max(_SEPARATORS, key=score_separator)


def _holds_other_fields(cell: str, separator: str) -> bool:
    """With the wrong separator, a cell such as 'a dog<tab>a.jpg' still ends like a file name."""
    return any(other in cell for other in _SEPARATORS.replace(",", "") if other != separator)


def _has_literal_quotes(text: str, separator: str, is_malformed: bool) -> bool:
    """Whether a script joined the fields without quoting, so that quotation marks are text."""
    boundary = rf"(?<![^{separator}\r\n]\")"
    quoted_field = re.compile(rf'"{boundary}(?:[^"]+|"")*+"(?![^{separator}\r\n])')
    if any(_hides_rows(text, match, separator) for match in quoted_field.finditer(text)):
        return True
    if not is_malformed or separator not in _RARELY_QUOTED_SEPARATORS:
        return False
    remainder = quoted_field.sub("", text)
    if re.search(rf'"{boundary}[^"\r\n]*"[^"{separator}\r\n]', remainder):
        return True
    return len({line.count(separator) for line in split_lines(text) if line.strip()}) == 1


def _hides_rows(text: str, field: re.Match[str], separator: str) -> bool:
    """Whether each line that a quoted field spans is a whole row, like the line it starts on."""
    content = field[0]
    if separator not in content or ("\n" not in content and "\r" not in content):
        return False
    before = split_lines(text[max(0, field.start() - _MAX_PREFIX_LENGTH) : field.start()])[-1]
    after = _REST_OF_LINE.match(text, field.end())
    lines = split_lines(before + content + (after[0] if after else ""))
    rows = [line.split(separator) for line in lines if line.strip()]
    is_rectangular = len(set(map(len, rows))) == 1
    return any(
        all(is_image_reference(cell.strip()) for cell in cells)
        or (is_rectangular and all(NUMBERED_KEY.fullmatch(cell) for cell in cells))
        for cells in zip(*rows, strict=False)
    )
