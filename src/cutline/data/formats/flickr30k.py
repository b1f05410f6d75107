"""Reader for Kaggle's copy of Flickr30k: `image_name| comment_number| comment`."""

from cutline.data.formats.annotation_file import AnnotationFile
from cutline.data.formats.record import Annotations, Match
from cutline.data.formats.table import read_rows

_COLUMNS = ["image_name", "comment_number", "comment"]


def match(file: AnnotationFile) -> Match:
    is_match = file.is_table and bool(file.table.grid) and file.table.columns[:3] == _COLUMNS
    return Match.STRUCTURE if is_match else Match.NONE


def read(file: AnnotationFile) -> Annotations:
    """A row that lacks its second separator has the caption after the number."""
    numbers, comments = (list(file.table.cells[name]) for name in _COLUMNS[1:])
    for index, comment in enumerate(comments):
        if not comment.strip():
            numbers[index], _, comments[index] = numbers[index].strip().partition(" ")
    table = file.table.with_cells({"comment_number": numbers, "comment": comments})
    return read_rows(table, file.reading, "Flickr30k", file.is_joined)
