"""What a file's name says about whether it holds a dataset's captions."""

import re
from enum import IntEnum
from pathlib import Path

from cutline.data.formats.caption_lines import has_token_name
from cutline.data.formats.registry import is_annotation_name
from cutline.data.formats.webdataset import is_shard_name
from cutline.data.names import get_basename
from cutline.data.sources.archives import is_zip_name
from cutline.data.tables.files import get_table_suffix

_METADATA_NAME = re.compile(r"(.*/)?metadata\.(csv|jsonl|parquet)")
_CAPTION_WORD = re.compile(r"caption|annot|descript|alt.?text", re.IGNORECASE)
# COCO's files for other tasks, and the bookkeeping of `datasets` and img2dataset.
_NO_CAPTIONS_NAME = re.compile(
    r"(instances|person_keypoints|panoptic|stuff|image_info)_.*\.json"
    r"|(state|dataset_dict|dataset_infos?|\d+_stats)\.json|cache-\w+\.arrow"
)
_UNSUPPORTED_SPREADSHEET_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")
_UNSUPPORTED_SUFFIXES = tuple(
    ".pkl .pickle .pt .xml .yaml .yml .toml .h5 .mat .db .sqlite .docx .zip .rar .7z".split()
)


class Rank(IntEnum):
    """How surely a file's name marks it as the dataset. The lowest is read first."""

    TOKEN_FILE = 0
    METADATA = 1
    SHARD = 2
    TABLE = 3


def get_rank(name: str) -> Rank:
    if has_token_name(name):
        return Rank.TOKEN_FILE
    if is_metadata_file(name):
        return Rank.METADATA
    return Rank.SHARD if is_shard_name(name) else Rank.TABLE


def is_metadata_file(name: str) -> bool:
    return _METADATA_NAME.fullmatch(name.lower()) is not None


def is_dataset_file(path: Path) -> bool:
    return is_annotation_name(path.name) or is_zip_name(path.name)


def is_candidate_name(name: str) -> bool:
    return is_annotation_name(name) and not _NO_CAPTIONS_NAME.fullmatch(get_basename(name))


def mentions_captions(name: str) -> bool:
    """Whether the last component of a path has a word such as 'captions'."""
    return _CAPTION_WORD.search(get_basename(name)) is not None


def may_be_unrelated(name: str) -> bool:
    """Text and JSON files are as often notes and settings as they are tables."""
    is_part = get_basename(name).startswith("part-")
    return get_table_suffix(name) in (".txt", ".json") and not has_token_name(name) and not is_part


def is_unsupported_caption_file(name: str) -> bool:
    return name.lower().endswith(_UNSUPPORTED_SPREADSHEET_SUFFIXES) or (
        name.lower().endswith(_UNSUPPORTED_SUFFIXES) and mentions_captions(name)
    )
