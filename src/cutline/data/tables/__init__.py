"""Reading CSV, TSV, xlsx, JSON, Parquet and Arrow files as a `Table`."""

from cutline.data.tables.files import TABLE_SUFFIXES, TableFile, read_table
from cutline.data.tables.table import Table, format_cell, format_cells
from cutline.data.tables.text import read_text

__all__ = [
    "TABLE_SUFFIXES",
    "Table",
    "TableFile",
    "format_cell",
    "format_cells",
    "read_table",
    "read_text",
]
