"""Reader for WooCommerce's product export, which lists a product's images in one cell."""

import re
from dataclasses import replace

from cutline.data.columns import find_candidate_columns
from cutline.data.formats.annotation_file import AnnotationFile
from cutline.data.formats.html_text import convert_html_to_text, convert_text_to_html
from cutline.data.formats.record import Annotations, ImportColumn, Match
from cutline.data.formats.table import read_rows
from cutline.data.formats.table_columns import find_named_column
from cutline.data.formula_escaping import unescape_formula
from cutline.data.names import normalize_name
from cutline.data.tables import format_cells

_REQUIRED_NAMES = {"name", "images"}
_CHARACTERISTIC_NAMES = {"regularprice", "visibilityincatalog", "isfeatured", "instock"}
_DESCRIPTION_NAMES = ["description", "shortdescription"]
# The exporter writes a line break as \n, and a literal \n as \\n.
_LINE_BREAK_ESCAPE = re.compile(r"\\(\\?)n")


def match(file: AnnotationFile) -> Match:
    names = set(map(normalize_name, file.table.columns)) if file.is_table else set()
    is_match = (
        names >= _REQUIRED_NAMES
        and names & _CHARACTERISTIC_NAMES
        and names & set(_DESCRIPTION_NAMES)
    )
    return Match.STRUCTURE if is_match else Match.NONE


def read(file: AnnotationFile) -> Annotations:
    table, reading = file.table, file.reading
    descriptions = find_candidate_columns(table.columns, ["|".join(_DESCRIPTION_NAMES)])
    table = table.with_cells(
        {
            name: list(map(_decode_description, format_cells(table.cells[name])))
            for name in descriptions
        }
    )
    image_column = find_candidate_columns(table.columns, ["images"])[0]
    if not reading.picture_column and table.sampled_cells[image_column]:
        reading = replace(reading, picture_column=image_column)
    used_columns = [name for name in descriptions if table.sampled_cells[name]] or descriptions
    default_column = find_candidate_columns(used_columns, _DESCRIPTION_NAMES)[0]
    column = find_named_column(table, reading.caption_column or default_column)
    annotations = read_rows(table, replace(reading, caption_column=column), "WooCommerce")
    annotations.import_column = ImportColumn(
        column, _encode_description if column in descriptions else str
    )
    return annotations


def _decode_description(cell: str) -> str:
    text = _LINE_BREAK_ESCAPE.sub(lambda match: "\\n" if match[1] else "\n", unescape_formula(cell))
    return convert_html_to_text(text)


def _encode_description(caption: str) -> str:
    return convert_text_to_html(caption).replace("\\n", "\\\\n").replace("\n", "\\n")
