"""Reading the worksheet of an xlsx workbook that holds a dataset."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from cutline.data.tables.grid import MAX_HEADER_ROW, build_grid_table, score_header_rows
from cutline.data.tables.table import Table, format_cell
from cutline.data.tables.text import check_table_size
from cutline.errors import CutlineError
from cutline.utils.parameter_names import format_parameter


def read_workbook_table(path: Path, sheet: str | None, named_columns: Sequence[str]) -> Table:
    with (
        _translate_workbook_errors(path),
        closing(open_workbook(path, read_only=True, data_only=True)) as workbook,
    ):
        names = [worksheet.title for worksheet in workbook.worksheets]
        worksheets = [
            worksheet
            for worksheet in workbook.worksheets
            if (
                worksheet.title.casefold() == sheet.casefold()
                if sheet
                else worksheet.sheet_state == "visible"
            )
        ]
        if not worksheets:
            raise CutlineError(f"{path} has no sheet '{sheet}'. It has: {', '.join(names)}.")
        grids = {}
        for worksheet in worksheets:
            worksheet.reset_dimensions()  # some programs store a wrong size
            grids[worksheet.title] = [
                [_format_worksheet_cell(cell) for cell in row] for row in worksheet.iter_rows()
            ]
    scores = {
        title: min(2, score_header_rows(grid[:MAX_HEADER_ROW], named_columns)) if grid else -1
        for title, grid in grids.items()
    }
    best_titles = [title for title, score in scores.items() if score == max(scores.values())]
    if len(best_titles) > 1:
        raise CutlineError(
            f"{path} has several sheets: {', '.join(best_titles)}. "
            f"Choose one with {format_parameter('sheet')}."
        )
    return build_grid_table(path, grids[best_titles[0]], named_columns, sheet=best_titles[0])


def open_workbook(path: Path, **options: bool) -> Any:
    import openpyxl

    with _translate_workbook_errors(path):
        with zipfile.ZipFile(path) as archive:
            check_table_size(path, sum(part.file_size for part in archive.infolist()))
        return openpyxl.load_workbook(path, **options)


@contextmanager
def _translate_workbook_errors(path: Path) -> Iterator[None]:
    """Raise CutlineError for the zip, zlib and XML errors that openpyxl's lazy reads propagate."""
    try:
        yield
    except (CutlineError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise CutlineError(f"{path} is not a readable xlsx workbook ({error}).") from None


def _format_worksheet_cell(cell: Any) -> str:
    """Keep displayed leading zeros: the number 42 with the format 00000 is '00042'."""
    text = cell.value if isinstance(cell.value, str) else format_cell(cell.value)
    if cell.data_type == "n" and text.isdigit() and re.fullmatch("0+", cell.number_format or ""):
        return text.zfill(len(cell.number_format))
    return text
