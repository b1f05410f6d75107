"""`TableFile`, which parses a file on demand, and once, however many formats inspect it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cutline.data.tables.arrow import read_arrow_table
from cutline.data.tables.delimited import parse_delimited_table
from cutline.data.tables.json_tables import build_json_table, parse_json_document
from cutline.data.tables.table import Table
from cutline.data.tables.text import decode_text, detect_encoding, read_bytes
from cutline.data.tables.workbook import read_workbook_table
from cutline.errors import CutlineError

DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
ARROW_SUFFIXES = (".parquet", ".arrow", ".feather")
TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, *WORKBOOK_SUFFIXES, *JSON_SUFFIXES, *ARROW_SUFFIXES)

_HADOOP_PART_NAME = re.compile(r"part-([mr]-)?\d{5}")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def get_table_suffix(name: str) -> str:
    """Return the lowercase extension, ignoring a `.gz` after that of a text format."""
    name = name.rpartition("/")[2].lower()
    if _HADOOP_PART_NAME.fullmatch(name):
        return ".txt"
    if name.endswith(".gz") and name[:-3].endswith((*DELIMITED_SUFFIXES, *JSON_SUFFIXES)):
        name = name[:-3]
    return "." + name.rpartition(".")[2] if "." in name else ""


@dataclass
class TableFile:
    path: Path
    sheet: str | None = None
    named_columns: Sequence[str] = ()
    """Column names that help to detect the header row."""
    encoding: str | None = None
    """If None, it is detected and set when `text` is first read."""

    @cached_property
    def suffix(self) -> str:
        return get_table_suffix(self.path.name)

    @cached_property
    def text(self) -> str:
        data = read_bytes(self.path)
        self.encoding = self.encoding or detect_encoding(data)
        return decode_text(data, str(self.path), self.encoding)

    @cached_property
    def is_json(self) -> bool:
        return self.suffix in JSON_SUFFIXES or (
            self.suffix == ".txt" and _JSON_START.match(self.text) is not None
        )

    @cached_property
    def _document(self) -> tuple[Any, Sequence[int] | None]:
        return parse_json_document(self.text, self.path, self.suffix == ".json")

    @property
    def json(self) -> Any:
        """The parsed content, which is a list for JSON Lines, or None for another format."""
        return self._document[0] if self.is_json else None

    @cached_property
    def table(self) -> Table:
        if self.is_json:
            return build_json_table(self.path, *self._document)
        if self.suffix in DELIMITED_SUFFIXES:
            return parse_delimited_table(self.path, self.text, self.named_columns)
        if self.suffix in WORKBOOK_SUFFIXES:
            return read_workbook_table(self.path, self.sheet, self.named_columns)
        if self.suffix in ARROW_SUFFIXES:
            return read_arrow_table(self.path)
        raise CutlineError(
            f"{self.path} is not a table. Save it as one of: {', '.join(TABLE_SUFFIXES)}."
        )


def read_table(
    path: Path,
    sheet: str | None = None,
    named_columns: Sequence[str] = (),
    encoding: str | None = None,
) -> Table:
    return TableFile(path, sheet, named_columns, encoding).table
