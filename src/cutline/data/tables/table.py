"""`Table`, which stores its cells by column, and the conversion of cells to text."""

import datetime
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from cutline.errors import CutlineError

MAX_TABLE_CELLS = 200_000_000

_SAMPLE_SIZE = 50


@dataclass(frozen=True)
class Table:
    path: Path
    cells: Mapping[str, Sequence[Any]]
    """Each column's values, one for each non-empty row."""
    row_numbers: Sequence[int]
    """The 1-based number of each non-empty row in the file."""
    sheet: str | None = None
    header_row: int = 0
    """The 1-based number of the header row, or 0 if there is none."""
    separator: str = ","
    uses_quotes: bool = True
    escapes_quotes: bool = False
    """Whether a quotation mark in a quoted field follows a backslash, instead of being doubled."""
    grid: Sequence[list[str]] = ()
    """Every row of a delimited file or a worksheet, including titles and empty rows."""
    objects: Sequence[Mapping[str, Any]] = ()
    """The rows of a JSON file, in which a key may be absent."""

    @classmethod
    def from_rows(
        cls, path: Path, rows: Sequence[Any], row_numbers: Sequence[int] | None = None
    ) -> Self:
        """Build a table from dicts. Keys that differ only in letter case are one column, unless a
        row has both.
        """
        numbers = range(1, len(rows) + 1) if row_numbers is None else row_numbers
        for number, row in zip(numbers, rows, strict=True):
            if not isinstance(row, dict):
                raise CutlineError(f"{path}, row {number}: expected a JSON object.")
        if not all(rows):
            numbers, rows = list(itertools.compress(numbers, rows)), list(filter(None, rows))
        names = dict.fromkeys(itertools.chain.from_iterable(rows))
        first_spellings: dict[str, str] = {}
        renamed = {
            name: first_spellings.setdefault(name.strip().casefold(), name) for name in names
        }
        if len(first_spellings) < len(names) and all(
            len({renamed[name] for name in row}) == len(row) for row in rows
        ):
            rows = [{renamed[name]: row[name] for name in row} for row in rows]
            names = dict.fromkeys(first_spellings.values())
        check_cell_count(path, len(rows), len(names))
        cells = {name: [row.get(name) for row in rows] for name in names}
        return cls(path, cells, numbers, objects=rows)

    @property
    def columns(self) -> list[str]:
        return list(self.cells)

    @cached_property
    def rows(self) -> list[tuple[int, dict[str, Any]]]:
        """Each non-empty row with its number. A large table is cheaper to process by column."""
        values = zip(*self.cells.values(), strict=True)
        rows = (dict(zip(self.cells, row, strict=True)) for row in values)
        return list(zip(self.row_numbers, rows, strict=True))

    @cached_property
    def sampled_cells(self) -> dict[str, list[Any]]:
        """The first non-empty values of each column, from which its role is detected."""
        return {
            name: list(itertools.islice(filter(None, values), _SAMPLE_SIZE))
            for name, values in self.cells.items()
        }

    def format_location(self, row_number: int) -> str:
        return f"{self.path}, row {row_number}"

    def with_cells(self, cells: Mapping[str, Sequence[Any]]) -> Self:
        """Copy the table with columns added or replaced."""
        return replace(self, cells={**self.cells, **cells})

    def select_rows(self, is_selected: Sequence[object]) -> Self:
        cells = {
            name: list(itertools.compress(values, is_selected))
            for name, values in self.cells.items()
        }
        row_numbers = list(itertools.compress(self.row_numbers, is_selected))
        return replace(self, cells=cells, row_numbers=row_numbers, objects=())


def check_cell_count(path: Path, row_count: int, column_count: int) -> None:
    """A small file whose rows all have different keys would expand to a huge table."""
    if row_count * column_count > MAX_TABLE_CELLS:
        raise CutlineError(
            f"{path} has {row_count:,} rows and {column_count:,} columns. "
            f"The limit for a table is {MAX_TABLE_CELLS:,} cells."
        )


def format_cell(value: object) -> str:
    """Format a value as a spreadsheet displays it. A list's values are joined by '; '."""
    match value:
        case str():
            return value.replace("\xa0", " ").replace("\0", "").strip()
        case None:
            return ""
        case float() if value != value:
            return ""
        case float() if value.is_integer():
            return str(int(value))
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
        case list():
            return "; ".join(map(format_cell, value))
    return str(value)


def format_cells(values: Sequence[Any]) -> list[str]:
    """Apply `format_cell` to a column, several times faster if it holds plain strings."""
    try:
        text = "".join(values)
    except TypeError:
        return list(map(str if set(map(type, values)) == {int} else format_cell, values))
    return list(map(format_cell if "\xa0" in text or "\0" in text else str.strip, values))
