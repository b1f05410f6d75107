"""Reader for Shopify's product export, which has a row for each variant or image."""

from dataclasses import replace

from cutline.data.columns import find_candidate_columns
from cutline.data.formats.annotation_file import AnnotationFile
from cutline.data.formats.html_text import convert_html_to_text, convert_text_to_html
from cutline.data.formats.record import Annotations, ImportColumn, Match
from cutline.data.formats.table import read_rows
from cutline.data.formats.table_columns import find_named_column
from cutline.data.tables import Table, format_cells

# The alternatives are the older and the current names of each column.
_HANDLE_NAMES = ["handle|urlhandle"]
_IMAGE_NAMES = ["imagesrc|productimageurl"]
_ALT_TEXT_NAMES = ["imagealttext"]
_HTML_NAMES = ["bodyhtml|description"]
# Only the first row of a product has these.
_PRODUCT_NAMES = [
    "title|bodyhtml|description|vendor|productcategory|type|tags|seotitle|seodescription"
]
_MAX_ALT_TEXT_LENGTH = 512


def match(file: AnnotationFile) -> Match:
    is_match = file.is_table and all(
        find_candidate_columns(file.table.columns, names)
        for names in (_HANDLE_NAMES, _IMAGE_NAMES, _ALT_TEXT_NAMES)
    )
    return Match.STRUCTURE if is_match else Match.NONE


def read(file: AnnotationFile) -> Annotations:
    table, reading = _repeat_product_fields(file.table), file.reading
    html_columns = find_candidate_columns(table.columns, _HTML_NAMES)
    table = table.with_cells(
        {name: list(map(convert_html_to_text, table.cells[name])) for name in html_columns}
    )
    image_column = find_candidate_columns(table.columns, _IMAGE_NAMES)[0]
    if not reading.picture_column:
        if table.sampled_cells[image_column]:  # a row with no image is a further variant
            table = table.select_rows(format_cells(table.cells[image_column]))
        elif skus := find_candidate_columns(table.columns, ["variantsku|sku"]):
            image_column = skus[0]
        reading = replace(reading, picture_column=image_column)
    alt_column = find_candidate_columns(table.columns, _ALT_TEXT_NAMES)[0]
    column = find_named_column(table, reading.caption_column or alt_column)
    annotations = read_rows(table, replace(reading, caption_column=column), "Shopify")
    is_product_field = bool(find_candidate_columns([column], _PRODUCT_NAMES))
    annotations.import_column = ImportColumn(
        column,
        convert_text_to_html if column in html_columns else str,
        _MAX_ALT_TEXT_LENGTH if column == alt_column else None,
        _map_to_first_rows(file.table) if is_product_field else {},
    )
    return annotations


def _list_first_indices(table: Table) -> list[int]:
    """Return, for each row, the index of its product's first row."""
    handles = format_cells(table.cells[find_candidate_columns(table.columns, _HANDLE_NAMES)[0]])
    first_indices: dict[str, int] = {}
    return [
        first_indices.setdefault(handle, index) if handle else index
        for index, handle in enumerate(handles)
    ]


def _map_to_first_rows(table: Table) -> dict[int, int]:
    first_rows = (table.row_numbers[index] for index in _list_first_indices(table))
    return dict(zip(table.row_numbers, first_rows, strict=True))


def _repeat_product_fields(table: Table) -> Table:
    first_indices, cells = _list_first_indices(table), {}
    for name in find_candidate_columns(table.columns, _PRODUCT_NAMES):
        values = format_cells(table.cells[name])
        cells[name] = [
            value or values[index] for value, index in zip(values, first_indices, strict=True)
        ]
    return table.with_cells(cells)
