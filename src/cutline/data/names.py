"""Normalization and matching of column names, file names and captions."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from pathlib import PureWindowsPath

from cutline.errors import CutlineError, format_truncated_list


def normalize_name(name: str) -> str:
    """Remove case, spaces and punctuation, so that 'File Name' equals 'file_name'."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def normalize_path(name: str) -> str:
    """Return `name` in Unicode NFC with forward slashes. Letter case is preserved."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def casefold_path(name: str) -> str:
    """Return `name` normalized and case-folded, as a case-insensitive file system compares it."""
    return normalize_path(name).casefold()


def get_basename(name: str) -> str:
    return name.rpartition("/")[2]


def get_directory(name: str) -> str:
    return name.rpartition("/")[0]


def get_stem(name: str) -> str:
    basename = get_basename(name)
    return basename.rpartition(".")[0] or basename


def parse_image_number(name: str, min_digits: int = 1) -> str | None:
    """Return the id in a file name: 42 for `0042.jpg`, and for `COCO_val2014_000000000042.jpg`.

    After a prefix, the number needs `min_digits` digits.
    """
    stem = get_stem(name)
    digits = stem[len(stem.rstrip("0123456789")) :]
    is_number = digits and (digits == stem or len(digits) >= min_digits)
    return (digits.lstrip("0") or "0") if is_number else None


def anonymize_image_name(name: str) -> str:
    """Remove what is unsafe to publish: local directories, or a URL's host and access token."""
    if "://" in name:
        return re.split("[?#]", name)[0].rpartition("/")[2]
    return name.rpartition("/")[2] if PureWindowsPath(name).anchor or ".." in name else name


def hash_caption(caption: str) -> str:
    """Hash a caption, so that a model can recognize it without storing its text."""
    return hashlib.sha256(normalize_name(caption).encode()).hexdigest()[:12]


def match_column(source: object, columns: Sequence[str], name: str) -> str | None:
    """Return the column called exactly `name`, or else the one with the same normalized name.

    Raises CutlineError, naming `source`, if several columns have that normalized name.
    """
    if name in columns:
        return name
    matches = [column for column in columns if normalize_name(column) == normalize_name(name)]
    if len(matches) > 1:
        raise CutlineError(
            f"{source}: column '{name}' could be {format_truncated_list(matches)}. Name it exactly."
        )
    return matches[0] if matches else None


class NameMatcher[Target: Hashable]:
    """Matches names to targets, exactly if possible and otherwise in any letter case.

    A case-insensitive match must be unique in both directions.

    `aliases` are (name, target) pairs. A query lists the names of one row or image, in order of
    priority. `queries` holds all of them, because a target that one query matches exactly is not
    available to the others in another letter case.
    """

    def __init__(
        self, aliases: Iterable[tuple[str, Target]], queries: Iterable[Sequence[str]]
    ) -> None:
        self._queries = queries
        self._exact_index: dict[str, list[tuple[str, Target]]] = {}
        for entry in aliases:
            self._exact_index.setdefault(normalize_path(entry[0]), []).append(entry)

    def find_targets(self, query: Sequence[str], source_location: str) -> list[Target]:
        """Raises CutlineError, naming `source_location`, if letter case leaves it ambiguous."""
        if targets := self._find_exact_targets(query):
            return targets
        for key in filter(self._casefolded_index.__contains__, map(casefold_path, query)):
            claimed, unmatched_spellings = self._claims
            entries = [entry for entry in self._casefolded_index[key] if entry[1] not in claimed]
            if not entries:
                continue
            aliases = sorted({normalize_path(alias) for alias, _ in entries})
            spellings = sorted(unmatched_spellings[key])
            if len(aliases) > 1 or len(spellings) > 1:
                raise CutlineError(
                    f"{source_location}: {format_truncated_list(spellings)} could be "
                    f"{format_truncated_list(aliases)}, as the names differ only in letter case. "
                    "Use the exact letter case."
                )
            return list(dict.fromkeys(target for _, target in entries))
        return []

    @cached_property
    def _casefolded_index(self) -> dict[str, list[tuple[str, Target]]]:
        index: dict[str, list[tuple[str, Target]]] = {}
        for alias, entries in self._exact_index.items():
            index.setdefault(alias.casefold(), []).extend(entries)
        return index

    @cached_property
    def _claims(self) -> tuple[set[Target], dict[str, set[str]]]:
        """The targets that match exactly, and the spellings of the other queries' names."""
        claimed: set[Target] = set()
        unmatched_spellings: dict[str, set[str]] = defaultdict(set)
        for query in self._queries:
            claimed.update(targets := self._find_exact_targets(query))
            for name in () if targets else query:
                unmatched_spellings[casefold_path(name)].add(normalize_path(name))
        return claimed, unmatched_spellings

    def _find_exact_targets(self, query: Sequence[str]) -> list[Target]:
        for name in query:
            if entries := self._exact_index.get(normalize_path(name)):
                if len(entries) == 1:
                    return [entries[0][1]]
                targets = [target for alias, target in entries if alias == name]
                return list(dict.fromkeys(targets or (target for _, target in entries)))
        return []
