"""The dataset formats, and the choice of the one that best matches a file."""

from pathlib import Path
from typing import Protocol

from cutline.data.dataset import Reading
from cutline.data.formats import (
    caption_lines,
    coco,
    conversations,
    flickr30k,
    label_studio,
    shopify,
    table,
    textcaps,
    webdataset,
    woocommerce,
)
from cutline.data.formats.annotation_file import AnnotationFile
from cutline.data.formats.record import Annotations, Match
from cutline.data.tables.files import (
    DELIMITED_SUFFIXES,
    JSON_SUFFIXES,
    TABLE_SUFFIXES,
    get_table_suffix,
)


class Format(Protocol):
    def match(self, file: AnnotationFile, /) -> Match: ...

    def read(self, file: AnnotationFile, /) -> Annotations: ...


# Formats that need no `file.table` come first, as their files may not parse as one.
FORMATS: tuple[Format, ...] = (
    webdataset,
    caption_lines,
    coco,
    label_studio,
    textcaps,
    flickr30k,
    shopify,
    woocommerce,
    conversations,
    table,
)


def is_annotation_name(name: str) -> bool:
    """Whether any format reads files with this name's extension."""
    return get_table_suffix(name) in (*TABLE_SUFFIXES, ".token") or webdataset.is_shard_name(name)


def choose_format(file: AnnotationFile) -> Format:
    best_format: Format = table
    best_match = Match.NONE
    for candidate in FORMATS:
        if (match := candidate.match(file)) > best_match:
            best_format, best_match = candidate, match
        if best_match == Match.SIGNATURE:
            break
    return best_format


def read_annotations(file: AnnotationFile) -> Annotations:
    annotations = choose_format(file).read(file)
    is_legacy = file.encoding and not file.encoding.lower().startswith("utf")
    if (
        is_legacy
        and file.suffix in (*DELIMITED_SUFFIXES, *JSON_SUFFIXES)
        and not file.text.isascii()
    ):
        annotations.notes.append(f"encoding {file.encoding}")
    return annotations


def read_annotation_file(path: Path, reading: Reading) -> Annotations:
    return read_annotations(AnnotationFile(path, reading))
