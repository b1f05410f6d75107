"""Filters the captions under review, and plans a find and replace on them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from cutline.data.caption_source import list_source_columns
from cutline.data.dataset import Dataset
from cutline.data.loading import MAX_CAPTION_LENGTH
from cutline.inference.review_reasons import get_reason_code
from cutline.reviewing.corrections import Change
from cutline.reviewing.entries import CaptionEntry, normalize_caption

ANY_FLAG = "any"

_MAX_SUGGESTED_VALUES = 200


@dataclass(frozen=True)
class CaptionFilter:
    """An empty field matches everything."""

    query: str = ""
    """Words that must each occur in the caption or the file name, in any letter case."""
    status: Literal["", "unreviewed", "confirmed", "corrected"] = ""
    flag: str = ""
    """A review reason's code, or `any`."""
    column: str = ""
    value: str = ""
    """The value of `column`, in any letter case."""

    def select_entries(self, entries: Sequence[CaptionEntry]) -> Sequence[CaptionEntry]:
        if self.column and (value := self.value.strip().casefold()):
            entries = [
                entry
                for entry in entries
                if entry.image.sample.columns.get(self.column, "").casefold() == value
            ]
        if self.status:
            entries = [entry for entry in entries if get_status(entry) == self.status]
        if self.flag:
            entries = [
                entry
                for entry in entries
                if (reasons := entry.review_reasons)
                and self.flag in (ANY_FLAG, *map(get_reason_code, reasons))
            ]
        for word in dict.fromkeys(self.query.casefold().split()):
            entries = [
                entry
                for entry in entries
                if word in f"{entry.text} {entry.image.sample.name}".casefold()
            ]
        return entries


def get_status(entry: CaptionEntry) -> str:
    if not entry.is_reviewed:
        return "unreviewed"
    return "corrected" if entry.is_changed else "confirmed"


def is_user_column(name: str) -> bool:
    return not list_source_columns([name])


def list_frequent_values(dataset: Dataset, column: str) -> list[str]:
    counts = Counter(filter(None, (sample.columns.get(column) for sample in dataset.items)))
    return sorted(value for value, _ in counts.most_common(_MAX_SUGGESTED_VALUES))


@dataclass(frozen=True)
class Replacement:
    """Both texts are literal."""

    find: str
    replace: str
    match_case: bool = False
    whole_words: bool = False

    def split(self, text: str) -> list[str]:
        """Return the text between the matches at even indices, and the matches at odd ones."""
        return self._pattern.split(text) if 0 < len(self.find) <= len(text) else [text]

    def plan_changes(self, entries: Sequence[CaptionEntry]) -> list[Change]:
        """A caption that would become empty or too long is left as it is."""
        changes = []
        for entry in entries:
            if len(parts := self.split(before := entry.text)[::2]) == 1:
                continue
            if sum(map(len, parts)) + (len(parts) - 1) * len(self.replace) <= MAX_CAPTION_LENGTH:
                after = normalize_caption(self.replace.join(parts))
                if after not in ("", before):
                    changes.append(Change(entry, before, after))
        return changes

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        expression = f"({re.escape(self.find)})"
        return re.compile(
            rf"(?<!\w){expression}(?!\w)" if self.whole_words else expression,
            re.NOFLAG if self.match_case else re.IGNORECASE,
        )
