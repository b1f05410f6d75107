"""Reader for lines of an image's name and a caption, such as Flickr8k's `a.jpg#0<tab>caption`."""

import re
from pathlib import Path

from cutline.data.directories import is_image_name
from cutline.data.formats.annotation_file import AnnotationFile
from cutline.data.formats.record import Annotations, Match, Record
from cutline.data.tables import TableFile, format_cell
from cutline.data.tables.files import DELIMITED_SUFFIXES
from cutline.data.tables.text import split_lines
from cutline.errors import CutlineError

# Flickr8k-CN puts a language tag before the caption's index: a.jpg#zhc#0.
_TOKEN_LINE = re.compile(r'"?([^\t"]+?)(?:#[a-z]+)?#\d+"?(?:[\s,;|](.*))?', re.DOTALL)
_SPACED_LINE = re.compile(r"([^\s,;|]+) +([^\t]*)")
# A caption that a spreadsheet saved with CSV quoting.
_QUOTED_CAPTION = re.compile(r'"((?:[^"]|"")*)"')
_SAMPLE_LENGTH = 20_000


def has_token_name(name: str) -> bool:
    name = name.lower()
    return name.endswith((".token", ".token.txt")) and ".lemma." not in name


def is_token_file(path: Path) -> bool:
    return path.is_file() and _find_line_pattern(TableFile(path)) is not None


def match(file: AnnotationFile) -> Match:
    return Match.SIGNATURE if _find_line_pattern(file) else Match.NONE


def read(file: AnnotationFile) -> Annotations:
    pattern = _find_line_pattern(file) or _TOKEN_LINE
    records, prefix = [], f"{file.path}, line "
    for number, line in enumerate(split_lines(file.text), 1):
        if not (line := line.strip()):
            continue
        if not (fields := pattern.fullmatch(line)):
            if not line.strip(",;|"):  # a spreadsheet's empty row
                continue
            expected = "'image.jpg#0', a tab" if pattern is _TOKEN_LINE else "'image.jpg', a space"
            raise CutlineError(f"{prefix}{number}: expected {expected}, then the caption.")
        caption = format_cell(fields[2])
        if caption[:1] == '"' and (quoted := _QUOTED_CAPTION.fullmatch(caption)):
            caption = quoted[1].replace('""', '"')
        records.append(Record(fields[1], (caption,), f"{prefix}{number}"))
    return Annotations(file.path, records, "caption lines")


def _find_line_pattern(file: TableFile) -> re.Pattern[str] | None:
    if has_token_name(file.path.name) or file.suffix == ".token":
        return _TOKEN_LINE
    if file.suffix not in DELIMITED_SUFFIXES:
        return None
    lines = [line.strip() for line in split_lines(file.text[:_SAMPLE_LENGTH]) if line.strip()][:10]
    if not lines:
        return None
    tokens = [_TOKEN_LINE.fullmatch(line) for line in lines]
    if all(
        fields and _is_image_key(fields[1]) and "\t" not in (fields[2] or "").strip()
        for fields in tokens
    ):
        return _TOKEN_LINE
    words = [_SPACED_LINE.fullmatch(line) for line in lines]
    if all(fields and is_image_name(fields[1]) and fields[2][:1] not in ",;|" for fields in words):
        return _SPACED_LINE
    return None


def _is_image_key(text: str) -> bool:
    """In 'a.jpg,player #7', the text before '#' is not a name."""
    return not re.search("[,;|]", text) and (is_image_name(text) or " " not in text)
