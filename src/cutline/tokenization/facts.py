"""Fact accuracy: whether a caption states a column's value, such as a product's brand."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from cutline.tokenization.scripts import LazyTranslationTable, is_unspaced

type Value = tuple[str, ...]
"""A column value, as normalized words."""

_SEPARATOR = re.compile(r"(?<!\d)\.|\.(?!\d)|(?<!\S)-(?!\d)|(?<=\S)-")
_NUMBER_FORMATTING = re.compile(r"(?<=\d),(?=\d{3}\b)|(?<=\d)\.0+\b")


class FactChecker:
    """`cells` is the column over the whole dataset, which defines the known values."""

    def __init__(self, cells: Iterable[str]) -> None:
        self._known_values = {value for cell in set(cells) for value in parse_cell(cell)}
        self._lengths_by_first_word: dict[str, set[int]] = {}
        for value in self._known_values:
            self._lengths_by_first_word.setdefault(value[0], set()).add(len(value))

    def is_correct(self, caption: str, cell: str, references: Sequence[str] = ()) -> bool | None:
        """Whether `caption` states every value in `cell`. None if `cell` is empty.

        Stating another known value makes the caption incorrect, unless one of `references` states
        it too, as in 'evolved from X'.
        """
        expected = parse_cell(cell)
        if not expected:
            return None
        stated = self.find_values(caption)
        if not expected <= stated:
            return False
        conflicting = stated - expected
        return not conflicting or any(
            conflicting <= self.find_values(reference) for reference in references
        )

    def find_values(self, text: str) -> set[Value]:
        """The known values in `text`, excluding any that occur only inside a longer value."""
        words, values, covered_end = _split_words(text), set(), 0
        for start, word in enumerate(words):
            spans = (
                words[start : start + length]
                for length in self._lengths_by_first_word.get(word, ())
            )
            longest = max(filter(self._known_values.__contains__, spans), key=len, default=())
            if longest and start + len(longest) > covered_end:
                values.add(longest)
                covered_end = start + len(longest)
        return values


def parse_cell(cell: str) -> set[Value]:
    """A cell may list several values, as in 'Fire; Water'."""
    return {words for part in cell.split(";") if (words := _split_words(part))}


def _split_words(text: str) -> Value:
    text = unicodedata.normalize("NFKC", text.translate(_TRADEMARK_TRANSLATION)).casefold()
    return tuple(
        _SEPARATOR.sub(
            " ", _NUMBER_FORMATTING.sub("", text).translate(_SEPARATOR_TRANSLATION)
        ).split()
    )


def _translate_character(character: str) -> str:
    """Symbols distinguish values (Nidoran♀, C++), so they become words. Punctuation is dropped."""
    category = unicodedata.category(character)[0]
    if category == "S" or is_unspaced(character):
        return f" {character} "
    return character if category in "LMN" or character in ".-" else " "


_SEPARATOR_TRANSLATION = LazyTranslationTable(_translate_character)
_TRADEMARK_TRANSLATION = str.maketrans("™®©", "   ")
