"""The column that says who wrote each caption, so that a model's captions are never references."""

import re
from collections.abc import Iterable, Sequence

from cutline.data.formats.record import Annotations
from cutline.data.names import normalize_name

CAPTION_SOURCE_COLUMN = "caption_source"

HUMAN, CONFIRMED, MACHINE = CAPTION_SOURCES = ("human", "confirmed", "machine")
"""A person wrote the caption, a person accepted a model's caption, or nobody has checked it."""

# A filled copy prefixes the name if the table has a column of that name with other content.
_COLUMN_NAME = re.compile("(new)*captionsource")


def list_source_columns(columns: Iterable[str]) -> list[str]:
    return [column for column in columns if _COLUMN_NAME.fullmatch(normalize_name(column))]


def remove_machine_captions(tables: Sequence[Annotations]) -> int:
    """Make the records that are marked as machine-written uncaptioned. Return their number."""
    count = 0
    for table in tables:
        for column in list_source_columns(table.records[0].columns if table.records else ()):
            for record in table.records:
                if record.columns.get(column, "").casefold() == MACHINE and any(record.captions):
                    record.captions = ()
                    count += 1
    return count
