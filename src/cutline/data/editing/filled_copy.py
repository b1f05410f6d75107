"""Writing a copy of a table with captions added. The original file is only read."""

import codecs
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cutline.data.caption_source import (
    CAPTION_SOURCE_COLUMN,
    CAPTION_SOURCES,
    HUMAN,
    MACHINE,
    list_source_columns,
)
from cutline.data.editing.workbook import WorksheetEditor
from cutline.data.formats.record import ImportColumn
from cutline.data.formula_escaping import escape_formula
from cutline.data.names import normalize_name
from cutline.data.tables import Table, format_cell
from cutline.data.tables.text import decode_text, detect_encoding
from cutline.data.writers import write_grid
from cutline.utils.atomic_io import atomic_write_file
from cutline.utils.progress import logger

# A formula, a function call, or a reference to another file or program. '+44 20' is none of them.
_EXECUTABLE_TEXT = re.compile(r"""['"\s]*(=|[-+@].*?([A-Za-z][\w.]*\s*\(|[|!]\S))""", re.DOTALL)
# UTF-32 comes first, because its little-endian BOM starts with that of UTF-16.
_BOM_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
_REVIEW_COLUMNS = ("confidence", "needs_review", "review_reasons", "error_probability")


@dataclass(frozen=True)
class FilledRow:
    caption: str
    confidence: float | None = None
    review_reasons: str = ""
    error_probability: float | None = None
    alternatives: Sequence[str] = ()

    def list_cells(self) -> list[object]:
        """The caption, `_REVIEW_COLUMNS`, the caption's source, and the alternatives."""
        reasons = self.review_reasons
        review_cells = [self.confidence, bool(reasons), reasons or None, self.error_probability]
        return [self.caption, *review_cells, MACHINE, *self.alternatives]


def write_filled_copy(
    table: Table,
    caption_column: str,
    existing: Mapping[int, str],
    generated: Mapping[int, FilledRow],
    output: Path,
    import_column: ImportColumn | None = None,
    encoding: str | None = None,
    are_existing_human: bool = True,
) -> None:
    """Copy every cell of `table`, fill `caption_column`, and say in further columns how.

    `existing` holds the captions that rows already have, and `generated` the results for the other
    rows. Both are keyed by row number. With `import_column`, only that column is filled and none is
    added. `encoding` is that of a delimited file, and is detected by default.
    """
    is_workbook_output = output.suffix.lower() == ".xlsx"
    editor = WorksheetEditor(table) if table.sheet is not None and is_workbook_output else None
    if import_column:
        output_columns = [import_column.name]
        generated = _encode_for_import(table, generated, import_column)
    else:
        formula_rows = editor.formula_rows if editor else {}
        output_columns = _choose_output_columns(table, caption_column, generated, formula_rows)
    caption_column = output_columns[0]
    source_column = next(iter(list_source_columns(output_columns[1:])), None)
    indices = {name: index for index, name in enumerate(table.columns)}
    new_columns = [name for name in output_columns if name not in indices]
    column_count = len(indices)
    if table.sheet is not None:  # a worksheet may have notes to the right of its last column
        column_count = max(
            column_count, editor.column_count if editor else 0, *map(len, table.grid)
        )
    indices |= {name: index for index, name in enumerate(new_columns, column_count)}

    updates: dict[int, dict[int, object]] = {}
    for row_index, row_number in enumerate(table.row_numbers):
        row = updates.setdefault(row_number, {indices[name]: None for name in new_columns})
        if row_number in generated:
            values = itertools.chain(generated[row_number].list_cells(), itertools.repeat(None))
            for name, value in zip(output_columns, values, strict=False):
                # An empty string clears what an earlier run wrote, and None writes nothing.
                is_stale = name not in new_columns and format_cell(table.cells[name][row_index])
                row[indices[name]] = "" if value is None and is_stale else value
        elif row_number in existing:
            if caption_column in new_columns:
                row[indices[caption_column]] = existing[row_number]
            if source_column and source_column in new_columns and are_existing_human:
                row[indices[source_column]] = HUMAN
    for row_number, cells in enumerate(table.grid, 1):
        if table.header_row and cells == table.grid[table.header_row - 1]:  # and its repetitions
            updates[row_number] = {indices[name]: name for name in new_columns}
    padding = [""] * (column_count - len(table.columns))
    has_header = table.header_row or not table.row_numbers
    missing_header = [] if has_header else [*table.columns, *padding, *new_columns]

    if editor:
        with atomic_write_file(output) as temporary_path:
            editor.save_copy(updates, temporary_path)
    elif table.path.suffix.lower() == output.suffix.lower():
        with atomic_write_file(output) as temporary_path:
            temporary_path.write_bytes(_edit_delimited(table, updates, missing_header, encoding))
    else:
        rows = _convert_rows(table, updates, missing_header, not is_workbook_output, encoding)
        write_grid(output, rows)


def _encode_for_import(
    table: Table, generated: Mapping[int, FilledRow], column: ImportColumn
) -> dict[int, FilledRow]:
    encoded: dict[int, FilledRow] = {}
    for row_number, row in generated.items():
        caption = row.caption
        if column.max_length and len(caption) > column.max_length:
            logger.warning(
                "%s is left blank: its caption has %d characters, and '%s' takes up to %d.",
                table.format_location(row_number),
                len(caption),
                column.name,
                column.max_length,
            )
        else:
            target_row = column.target_rows.get(row_number, row_number)
            encoded.setdefault(target_row, FilledRow(column.encode_caption(caption)))
    return encoded


def _choose_output_columns(
    table: Table,
    caption_column: str,
    generated: Mapping[int, FilledRow],
    formula_rows: Mapping[int, set[int]],
) -> list[str]:
    """Return a column for each of `FilledRow.list_cells`. None replaces a value of the user's."""
    columns = {normalize_name(column): column for column in reversed(table.columns)}
    row_indices = [index for index, number in enumerate(table.row_numbers) if number in generated]

    def holds_only_sources(column: str) -> bool:
        values = {format_cell(cell).casefold() for cell in table.cells[column]}
        return values <= {*CAPTION_SOURCES, ""}

    is_refill = "reviewreasons" in columns and any(
        map(holds_only_sources, list_source_columns(table.columns))
    )

    def choose_column(name: str, is_caption: bool = False) -> str:
        column = name if name in table.columns else columns.get(normalize_name(name))
        if column is None:
            return name
        if list_source_columns([name]):
            is_free = holds_only_sources(column)
        elif is_refill and not is_caption:  # the earlier run used the last of these names
            is_free = normalize_name(f"new{name}") not in columns
        else:
            is_free = not any(format_cell(table.cells[column][index]) for index in row_indices)
        formulas = formula_rows.get(table.columns.index(column), ())
        is_free = is_free and generated.keys().isdisjoint(formulas)
        return column if is_free else choose_column(f"new{name}", is_caption)

    count = max((len(row.alternatives) for row in generated.values()), default=0)
    while is_refill and f"alternative{count + 1}" in columns:
        count += 1
    alternatives = (f"alternative_{number}" for number in range(1, count + 1))
    others = (*_REVIEW_COLUMNS, CAPTION_SOURCE_COLUMN, *alternatives)
    return [choose_column(caption_column, is_caption=True), *map(choose_column, others)]


def _convert_rows(
    table: Table,
    updates: Mapping[int, Mapping[int, object]],
    missing_header: list[str],
    is_delimited_output: bool,
    encoding: str | None,
) -> Iterator[list[object]]:
    """Yield every row of the file, for an output of another format."""
    is_workbook = table.sheet is not None
    grid = table.grid if is_workbook else _read_field_values(table, encoding)
    for row_number, cells in enumerate(grid, 1):
        if missing_header and row_number == table.row_numbers[0]:
            yield list(missing_header)
        # A worksheet's text cell is inert, and would become a formula in a delimited file.
        row: list[object] = [
            escape_formula(cell) if is_workbook and _EXECUTABLE_TEXT.match(cell) else cell or None
            for cell in cells
        ]
        for index, value in updates.get(row_number, {}).items():
            row += [None] * (index + 1 - len(row))
            if value is not None:
                needs_escape = is_delimited_output and isinstance(value, str)
                row[index] = escape_formula(str(value)) if needs_escape else value
        yield row


def _edit_delimited(
    table: Table,
    updates: Mapping[int, Mapping[int, object]],
    missing_header: list[str],
    encoding: str | None,
) -> bytes:
    """Return the file's bytes with `updates` applied, by 1-based row and 0-based column.

    Every other byte is preserved. A nonempty `missing_header` goes above the first data row.
    """
    data = table.path.read_bytes()
    text = decode_text(data, str(table.path), encoding)
    lines = []
    for row_number, (fields, line_ending) in enumerate(_split_records(text, table), 1):
        if missing_header and row_number == table.row_numbers[0]:
            lines.append(table.separator.join(missing_header) + (line_ending or "\n"))
        quote_all = all(field.startswith('"') for field in fields if field)
        for index, value in updates.get(row_number, {}).items():
            fields += [""] * (index + 1 - len(fields))
            if value is not None:
                fields[index] = _format_field(str(value), table, quote_all)
        lines.append(table.separator.join(fields) + line_ending)
    return _encode_as_original("".join(lines), data, encoding)


def _read_field_values(table: Table, encoding: str | None) -> Iterator[list[str]]:
    """Yield every row of the file. Unlike `Table.grid`, keep the leading spaces of a field."""
    text = decode_text(table.path.read_bytes(), str(table.path), encoding)
    for (fields, _), values in zip(_split_records(text, table), table.grid, strict=True):
        yield [
            field if field.lstrip(" ") == value else value
            for field, value in zip(fields, values, strict=False)
        ]


def _split_records(text: str, table: Table) -> Iterator[tuple[list[str], str]]:
    """Yield each record's raw fields and its line ending, which `csv` discards."""
    separator = re.escape(table.separator)
    content = r'[^"\\]+|\\[\s\S]|""' if table.escapes_quotes else '[^"]+|""'
    quoted = f' *"(?:{content})*+"|' if table.uses_quotes else ""
    fields = []
    for match in re.finditer(rf"({quoted}[^{separator}\r\n]*)({separator}|\r\n|\r|\n|\Z)", text):
        fields.append(match[1])
        if match[2] != table.separator:
            if match[2] or fields != [""]:
                yield fields, match[2]
            fields = []


def _format_field(text: str, table: Table, quote_all: bool) -> str:
    delimiters = f"{re.escape(table.separator)}\r\n"
    if not table.uses_quotes:
        if text.count('"') % 2:  # an unclosed opening quote would extend over the next fields
            text = text.lstrip(' "')
        return escape_formula(re.sub(f"[{delimiters}]", " ", text))
    text = escape_formula(text)
    if table.escapes_quotes:
        return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    needs_quotes = quote_all or re.search(f'["{delimiters}]', text)
    return '"' + text.replace('"', '""') + '"' if needs_quotes else text


def _encode_as_original(text: str, original: bytes, encoding: str | None) -> bytes:
    for bom_encoding in _BOM_ENCODINGS:
        if original.startswith(bom := "\ufeff".encode(bom_encoding)):
            return bom + text.encode(bom_encoding, "backslashreplace")
    is_ascii = original.isascii() and b"\0" not in original  # UTF-16 without a BOM has NUL bytes
    encoding = encoding or ("utf-8" if is_ascii else detect_encoding(original))
    try:
        return text.encode(encoding)
    except UnicodeEncodeError as error:
        logger.warning("The copy is in UTF-8: %s has no %r.", encoding, text[error.start])
        return codecs.BOM_UTF8 + text.encode("utf-8", "backslashreplace")
