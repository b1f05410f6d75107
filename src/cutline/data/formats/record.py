"""What each format's reader returns, and the images that Parquet and tar files embed."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from cutline.errors import redact_credentials
from cutline.utils.atomic_io import atomic_write_file
from cutline.utils.cache_directory import get_cache_path


@dataclass(frozen=True, slots=True)
class EmbeddedImage:
    path: Path
    name: str

    def __str__(self) -> str:
        return self.name


def cache_embedded_image(content: bytes, name: str | None) -> EmbeddedImage:
    path = get_cache_path("pictures", hashlib.sha256(content).hexdigest()[:32])
    if not path.is_file() or path.stat().st_size != len(content):
        path = get_cache_path("pictures", path.name, writable=True)
        with atomic_write_file(path, durable=False) as temporary_path:
            temporary_path.write_bytes(content)
    return EmbeddedImage(path, redact_credentials(name or path.name))


class Match(IntEnum):
    """How well a format matches a file. The best match reads it."""

    NONE = 0
    GENERIC = 1
    """The file is a table, whose columns would be detected."""
    STRUCTURE = 2
    """The file has the structure of the format."""
    SIGNATURE = 3
    """The file has a name, or fields, that only this format uses."""


@dataclass(slots=True)  # not frozen, which would triple the cost of creating one
class Record:
    """One row's annotations of one image, before that image is located."""

    image: str | EmbeddedImage
    """A file name, a URL, a key such as a SKU, or an embedded image."""
    captions: tuple[str, ...]
    """An empty string is a blank caption, which is reported."""
    source_location: str
    columns: Mapping[str, str] = field(default_factory=dict)
    split: str | None = None
    id: str | None = None


@dataclass(frozen=True)
class ImportColumn:
    """The column that a filled copy must use, so that the table's own program can import it."""

    name: str
    encode_caption: Callable[[str], str]
    max_length: int | None = None
    target_rows: Mapping[int, int] = field(default_factory=dict)
    """For a row whose caption belongs in another row, that row's number."""


@dataclass(eq=False)
class Annotations:
    """The records of one file, and how they were read."""

    path: Path
    records: list[Record]
    format_name: str
    image_columns: Sequence[str] = ()
    caption_columns: Sequence[str] = ()
    text_columns: Sequence[str] = ()
    """Columns of text that might be the captions, if no caption column was detected."""
    local_columns: Sequence[str] = ()
    """Columns that may name a local copy of an image that the records give by URL."""
    notes: list[str] = field(default_factory=list)
    """What the reader left out or assumed, for the line that says what was read."""
    import_column: ImportColumn | None = None
    name: str = ""
    """The file's path in the dataset's directory, if it was found by searching that directory."""
    split: str | None = None
    """The split of the records that name none, from a dataset card or the file's path."""
    directory_splits: Mapping[str, str | None] | None = None
    """The split of each image directory. None if it depends on where the images are found."""

    @property
    def has_captions(self) -> bool:
        return any(any(record.captions) for record in self.records)
