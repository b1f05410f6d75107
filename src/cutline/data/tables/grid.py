"""Detection of the header in the rows of a delimited file or a worksheet."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from cutline.data.cells import is_image_reference, is_text
from cutline.data.columns import KNOWN_COLUMN_NAME
from cutline.data.downloads import is_url
from cutline.data.names import normalize_name
from cutline.data.tables.table import Table, check_cell_count, format_cell
from cutline.errors import CutlineError

MAX_HEADER_ROW = 30
NUMBERED_KEY = re.compile(r"[^\s\d]*\d\S*")

_MIN_HEADERLESS_WORDS = 4


def score_header_rows(rows: Iterable[Sequence[str]], named_columns: Sequence[str]) -> int:
    """Return the largest number of recognized column names in any of `rows`."""
    expected = set(map(normalize_name, named_columns))
    names = ([normalize_name(cell) for cell in row if len(cell) < 80] for row in rows)
    return max(
        (
            sum(name in expected or bool(KNOWN_COLUMN_NAME.fullmatch(name)) for name in row)
            for row in names
        ),
        default=0,
    )


def build_grid_table(
    path: Path,
    grid: list[list[str]],
    named_columns: Sequence[str],
    sheet: str | None = None,
    separator: str = ",",
) -> Table:
    """Detect the header below any title rows, and name the columns of a table that has none."""
    numbers = [
        number
        for number, row in enumerate(grid, 1)
        if row and (row[0].strip() or any(map(str.strip, row)))
    ]
    if numbers and grid[numbers[-1] - 1] == ["```"]:  # the table was pasted from Markdown
        numbers = [number for number in numbers if not grid[number - 1][0].startswith("```")]
    if not numbers:
        raise CutlineError(f"{path} is empty.")
    first_rows = [grid[number - 1] for number in numbers[:MAX_HEADER_ROW]]
    header_index, data_index = _find_header(first_rows, named_columns)
    if header_index is None:
        header_row, header = 0, _name_columns(first_rows[data_index:])
    else:
        header_row, header = numbers[header_index], first_rows[header_index]
    columns = [format_cell(name) or f"column {number}" for number, name in enumerate(header, 1)]
    for name, count in Counter(columns).items():
        if count > 1:
            raise CutlineError(f"{path}, row {header_row}: {count} columns are called '{name}'.")
    # Concatenated files repeat the header.
    numbers = [number for number in numbers[data_index:] if grid[number - 1] != header]
    check_cell_count(path, len(numbers), len(columns))
    rows = [grid[number - 1] for number in numbers]
    for index, row in enumerate(rows) if set(map(len, rows)) != {len(columns)} else ():
        if len(row) < len(columns):
            rows[index] = row + [""] * (len(columns) - len(row))
        elif sheet is None and any(map(str.strip, row[len(columns) :])):
            raise CutlineError(
                f"{path}, row {numbers[index]}: {len(row)} cells under {len(columns)} column "
                f"names. Put quotation marks around text that holds {separator!r}, and name every "
                "column."
            )
    cells = {name: [row[index] for row in rows] for index, name in enumerate(columns)}
    return Table(path, cells, numbers, sheet, header_row, separator, grid=grid)


def _find_header(rows: list[list[str]], named_columns: Sequence[str]) -> tuple[int | None, int]:
    """Return the index of the header, or None if there is none, and that of the first data row."""
    filled_rows = [[cell.strip() for cell in row if cell.strip()] for row in rows]
    widths = list(map(len, filled_rows))
    scores = [min(2, score_header_rows([row], named_columns)) for row in rows]
    data_indices = (
        index
        for index, row in enumerate(filled_rows)
        for cell in row
        # A title row may hold the URL of its source.
        if is_image_reference(cell) and not (is_url(cell) and 2 in scores[index + 1 :])
    )
    data_index = next(data_indices, len(rows))
    if not data_index:
        return None, 0
    index = max(range(data_index), key=lambda index: (scores[index], widths[index]))
    if not scores[index] and data_index == len(rows) and _is_key_and_caption(filled_rows[index]):
        return None, index
    if not scores[index] and widths[index] == 1 < max(widths):
        return None, data_index
    return index, index + 1


def _is_key_and_caption(row: list[str]) -> bool:
    """Whether a row that names no file is data, such as 'scan_0020' and a sentence."""
    if len(row) < 2 or is_text(row[0]) == is_text(row[1]):
        return False
    key, caption = row[1::-1] if is_text(row[0]) else row[:2]
    is_sentence = len(caption.split()) >= _MIN_HEADERLESS_WORDS
    if len(row) > 2:  # a wider header is more likely to have such names
        return is_sentence and bool(NUMBERED_KEY.fullmatch(key))
    return is_sentence or bool(NUMBERED_KEY.fullmatch(key))


def _name_columns(rows: list[list[str]]) -> list[str]:
    """Name the image and caption columns by their content. Others keep an empty name."""
    widths = [max(index for index, cell in enumerate(row, 1) if cell.strip()) for row in rows]
    # Unless the rows have equal lengths, a longer one has a separator in its caption.
    is_rectangular = len(set(map(len, rows))) == 1
    width = (
        max(2, *widths)
        if is_rectangular
        else min((width for width in widths if width > 1), default=2)
    )
    columns = [[row[index].strip() for row in rows if index < len(row)] for index in range(width)]
    text_counts = [sum(map(is_text, cells)) for cells in columns]
    image_index = max(
        range(width),
        key=lambda index: (sum(map(is_image_reference, columns[index])), -text_counts[index]),
    )
    other_indices = [index for index in range(width) if index != image_index]
    text_indices = [index for index in other_indices if text_counts[index] * 2 > len(rows)]
    names = [""] * width
    names[image_index] = "file_name"
    if len(caption_indices := other_indices if width == 2 else text_indices) == 1:
        names[caption_indices[0]] = "caption"
    return names
