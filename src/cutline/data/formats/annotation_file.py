"""`AnnotationFile`, which each format's `match` and `read` functions receive."""

from pathlib import Path
from typing import Self

from cutline.data.dataset import Reading
from cutline.data.tables import TABLE_SUFFIXES, Table, TableFile


class AnnotationFile(TableFile):
    """A file with the user's options. Its `text`, `json` and `table` are each parsed once."""

    def __init__(self, path: Path, reading: Reading, is_joined: bool = False) -> None:
        """`is_joined` marks a table that is read for its columns, and not for its captions."""
        super().__init__(path, reading.sheet, reading.named_columns, reading.encoding)
        self.reading = reading
        self.is_joined = is_joined
        self.is_table = self.suffix in TABLE_SUFFIXES

    @classmethod
    def from_table(cls, table: Table, reading: Reading) -> Self:
        """Wrap a table that is already in memory."""
        file = cls(table.path, reading)
        file.table, file.suffix, file.is_table = table, "", True
        return file
