"""Reading a text file in any common encoding, within the size limit of a table."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from cutline.errors import CutlineError
from cutline.utils.parameter_names import format_parameter

MAX_TABLE_BYTES = 2_000_000_000

_LINE_END = re.compile(r"\r\n|\r|\n")
_ASCII_SAMPLE_BYTES = 1_000_000
_CHUNK_LENGTH = 200_000
_GZIP_CHUNK_BYTES = 1 << 24


def check_table_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise CutlineError(f"{path} holds over {MAX_TABLE_BYTES:,} bytes, the limit for a table.")


def read_bytes(path: Path) -> bytes:
    """Read a file, and decompress it if its name ends in `.gz`."""
    check_table_size(path, path.stat().st_size)
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    try:
        with gzip.open(path) as file:
            while file.read(_GZIP_CHUNK_BYTES):  # measure the size before holding it in memory
                check_table_size(path, file.tell())
            file.seek(0)
            return file.read()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise CutlineError(f"{path} is not a readable gzip file ({error}).") from None


def read_text(path: Path, encoding: str | None = None) -> str:
    return decode_text(read_bytes(path), str(path), encoding)


def detect_encoding(data: bytes) -> str:
    import chardet

    detection = chardet.detect(
        data,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=_ASCII_SAMPLE_BYTES if data.isascii() else len(data) + 1,
        prefer_superset=True,
    )
    return detection["encoding"] or "utf-8"


def decode_text(data: bytes, source_location: str, encoding: str | None = None) -> str:
    """Decode `data` without its BOM. By default, the encoding is detected."""
    try:
        return data.decode(encoding or detect_encoding(data)).removeprefix("\ufeff")
    except LookupError:
        raise CutlineError(
            f"{format_parameter('encoding', encoding)} is not a text encoding. "
            "Examples: utf-8, cp1252, cp1251, gb18030, shift_jis."
        ) from None
    except UnicodeError as error:
        raise CutlineError(
            f"{source_location} is not text in one encoding ({error}). "
            f"Save it as UTF-8, or name its encoding with {format_parameter('encoding')}."
        ) from None


def iterate_line_chunks(text: str) -> Iterator[str]:
    """Yield `text` in pieces of whole lines, to bound the memory of any copy."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _CHUNK_LENGTH) + 1 or len(text)
        yield text[start:end]
        start = end


def split_lines(text: str) -> list[str]:
    # str.splitlines would also split at Unicode line separators inside a caption.
    return _LINE_END.split(text) if "\r" in text else text.split("\n")
