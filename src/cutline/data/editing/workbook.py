"""Setting cells of an xlsx workbook by splicing one worksheet's XML.

Saving with openpyxl would drop the cached values of formulas, and shapes that it cannot model.
"""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from xml.parsers import expat
from xml.sax.saxutils import escape

from cutline.data.tables import Table
from cutline.data.tables.workbook import open_workbook
from cutline.data.writers import replace_control_characters
from cutline.errors import CutlineError

_MAX_COLUMN_COUNT = 16_384
_START_TAG = re.compile(rb"""<(?:[^"'>]+|"[^"]*"|'[^']*')*+>""")
_MACRO_REFERENCE = re.compile(rb"<(?:Relationship|Override|Default)\b[^>]*vbaProject[^>]*/>")
_XLSM_CONTENT_TYPE = b"application/vnd.ms-excel.sheet.macroEnabled.main+xml"
_XLSX_CONTENT_TYPE = b"application/vnd.openxmlformats-officedocument.spreadsheetml.sheet.main+xml"


@dataclass(slots=True)
class _Cell:
    start: int
    end: int = 0
    style: str = "0"


@dataclass(slots=True)
class _Row:
    start: int
    namespace_prefix: str
    cells: dict[int, _Cell] = field(default_factory=dict)


class WorksheetEditor:
    """Copies a workbook with cells set, by 1-based row number and 0-based column index."""

    def __init__(self, table: Table) -> None:
        self._table = table
        with closing(open_workbook(table.path, read_only=True)) as workbook:
            self._part_name = workbook[table.sheet]._worksheet_path
        with zipfile.ZipFile(table.path) as archive:
            self._xml = archive.read(self._part_name)
        if b"\0" in self._xml:
            raise CutlineError(f"{table.path} stores XML in UTF-16. Save it again as xlsx.")
        self._rows: dict[int, _Row] = {}
        self.formula_rows: dict[int, set[int]] = defaultdict(set)
        """For each column index, the rows that hold a formula."""
        self._index_cells()
        self.column_count = 1 + max(max(row.cells, default=0) for row in self._rows.values())

    def save_copy(self, updates: Mapping[int, Mapping[int, object]], output: Path) -> None:
        with zipfile.ZipFile(self._table.path) as source, zipfile.ZipFile(output, "w") as target:
            for part in source.infolist():
                if part.filename == self._part_name:
                    target.writestr(part, self._apply_updates(updates))
                elif "vbaProject" not in part.filename:
                    target.writestr(part, _convert_part(part.filename, source.read(part)))

    def _index_cells(self) -> None:
        """Record the byte range of each cell. A row or cell without `r` follows the previous."""
        from openpyxl.utils import coordinate_to_tuple

        parser = expat.ParserCreate()
        path: list[str] = []
        row_number, column_index = 0, -1

        def handle_start(tag: str, attributes: dict[str, str]) -> None:
            nonlocal row_number, column_index
            path.append(name := tag.rpartition(":")[2])
            match path:
                case [_, "sheetData", "row"]:
                    row_number, column_index = int(float(attributes.get("r", row_number + 1))), -1
                    self._rows[row_number] = _Row(parser.CurrentByteIndex, tag.removesuffix(name))
                case [_, "sheetData", "row", "c"]:
                    reference = attributes.get("r")
                    column_index = (
                        coordinate_to_tuple(reference)[1] - 1 if reference else column_index + 1
                    )
                    cell = _Cell(parser.CurrentByteIndex, style=attributes.get("s", "0"))
                    self._rows[row_number].cells[column_index] = cell
                case [_, "sheetData", "row", "c", "f"]:
                    self.formula_rows[column_index].add(row_number)

        def handle_end(tag: str) -> None:
            if len(path) == 4 and path[1:] == ["sheetData", "row", "c"]:
                cell = self._rows[row_number].cells[column_index]
                cell.end = self._find_tag_end(cell.start)
                if not self._xml.endswith(b"/>", 0, cell.end):
                    cell.end = self._find_tag_end(parser.CurrentByteIndex)
            path.pop()

        parser.StartElementHandler, parser.EndElementHandler = handle_start, handle_end
        parser.Parse(self._xml, True)

    def _find_tag_end(self, start: int) -> int:
        if not (match := _START_TAG.match(self._xml, start)):
            raise CutlineError(f"{self._table.path} uses XML entities. Save it again as xlsx.")
        return match.end()

    def _apply_updates(self, updates: Mapping[int, Mapping[int, object]]) -> bytes:
        from openpyxl.utils import get_column_letter

        column_count = max([self.column_count, *(1 + max(row) for row in updates.values() if row)])
        if column_count > _MAX_COLUMN_COUNT:
            raise CutlineError(f"{self._table.path} has no free column for the captions.")
        chunks, offset = [], 0
        for row_number, row in self._rows.items():
            for start, end, content in self._list_splices(row_number, row, updates):
                chunks += [self._xml[offset:start], content]
                offset = end
        used_range = f'"A1:{get_column_letter(column_count)}{max(self._rows)}"'.encode()
        xml = b"".join([*chunks, self._xml[offset:]])
        return re.sub(
            rb"""([<:]dimension\s+ref=)["'][^"']*["']""", rb"\1" + used_range, xml, count=1
        )

    def _list_splices(
        self, row_number: int, row: _Row, updates: Mapping[int, Mapping[int, object]]
    ) -> Iterator[tuple[int, int, bytes]]:
        values = {
            index: value
            for index, value in updates.get(row_number, {}).items()
            if value is not None
        }
        if not values:
            return
        content_start = self._find_tag_end(row.start)
        # `spans` is an optional hint of the row's column range, which the new cells would exceed.
        start_tag = re.sub(rb'\sspans="[^"]*"', b"", self._xml[row.start : content_start])
        yield row.start, content_start, start_tag
        for index, value in sorted(values.items()):
            if (cell := row.cells.get(index)) is None:
                previous = [row.cells[column] for column in row.cells if column < index]
                offset = previous[-1].end if previous else content_start
                is_header = previous and row_number == self._table.header_row
                cell = _Cell(offset, offset, previous[0].style if is_header else "0")
            yield cell.start, cell.end, _format_cell(row, row_number, index, cell.style, value)


def _format_cell(row: _Row, row_number: int, index: int, style: str, value: object) -> bytes:
    """Return a cell's XML. Text is an inline string, which is never evaluated as a formula."""
    from openpyxl.utils import get_column_letter

    prefix = row.namespace_prefix
    cell_type, content = "n", f"<{prefix}v>{value}</{prefix}v>"
    if isinstance(value, bool):
        cell_type, content = "b", f"<{prefix}v>{value:d}</{prefix}v>"
    elif isinstance(value, str):
        text = escape(replace_control_characters(value), {"\r": "&#13;"})
        content = f'<{prefix}is><{prefix}t xml:space="preserve">{text}</{prefix}t></{prefix}is>'
        cell_type = "inlineStr"
    attributes = (
        f'r="{get_column_letter(index + 1)}{row_number}" s="{int(style or 0)}" t="{cell_type}"'
    )
    return f"<{prefix}c {attributes}>{content}</{prefix}c>".encode("ascii", "xmlcharrefreplace")


def _convert_part(name: str, content: bytes) -> bytes:
    if name == "[Content_Types].xml" or name.endswith(".rels"):
        # Excel refuses an .xlsx file that declares macros.
        return _MACRO_REFERENCE.sub(b"", content).replace(_XLSM_CONTENT_TYPE, _XLSX_CONTENT_TYPE)
    if name.endswith("/workbook.xml") and b"fullCalcOnLoad" not in content:
        # The cached value of a formula that refers to a filled cell is stale.
        return re.sub(rb"(<(?:\w+:)?calcPr)\b", rb'\1 fullCalcOnLoad="1"', content)
    return content
