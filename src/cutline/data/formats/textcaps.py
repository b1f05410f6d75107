"""Reader for TextCaps, in which each row repeats all the references of its image."""

from dataclasses import replace

from cutline.data.formats.annotation_file import AnnotationFile
from cutline.data.formats.record import Annotations, Match
from cutline.data.formats.table import read_rows
from cutline.data.tables import format_cells

_REDUNDANT_COLUMNS = {"caption_str", "reference_tokens", "caption_tokens", "caption_id"}


def match(file: AnnotationFile) -> Match:
    is_match = file.is_table and {"image_id", "reference_strs"} <= set(file.table.columns)
    return Match.STRUCTURE if is_match else Match.NONE


def read(file: AnnotationFile) -> Annotations:
    table, reading = file.table, file.reading
    if not reading.caption_column:
        first_indices: dict[str, int] = {}
        image_ids = format_cells(table.cells["image_id"])
        table = table.select_rows(
            [first_indices.setdefault(key, index) == index for index, key in enumerate(image_ids)]
        )
        cells = {
            name: values for name, values in table.cells.items() if name not in _REDUNDANT_COLUMNS
        }
        table, reading = (
            replace(table, cells=cells),
            replace(reading, caption_column="reference_strs"),
        )
    if "image_path" in table.cells and "image" not in table.cells and not reading.picture_column:
        reading = replace(reading, picture_column="image_path")
    if "set_name" in table.cells and "split" not in table.cells:
        table = table.with_cells({"split": table.cells["set_name"]})
    return read_rows(table, reading, "TextCaps")
