"""Placeholders for a row's values: "Lotto Men's Shoe" is learned as "{brand} {gender}'s Shoe".

The model writes the placeholder, and the value is inserted afterwards. A value is therefore
copied exactly, whether or not training saw it.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

from cutline.data.names import normalize_name
from cutline.tokenization.scripts import is_unspaced
from cutline.tokenization.words import split_words

PLACEHOLDER = re.compile(r"\{[^\s{}]+\}")

_MAX_LIST_ITEMS = 4
_LIST_SEPARATOR = re.compile(r"[;|]")
_MISSING = "\0"
# Stored: the suffixes are part of the placeholders that a model has learned.
_LETTER_CASES: dict[str, Callable[[str], str]] = {
    "": str,
    ":lower": str.lower,
    ":title": str.title,
    ":sentence": str.capitalize,
    ":upper": str.upper,
}
# What is left of a missing value: its possessive, or at the end of a clause, its "by" or "in".
_GAP_CLEANUPS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\0['\u2019]s\b", "\0"),
        (r"\(\0\)|\[\0\]|\"\0\"", "\0"),
        (r"(?<!\S)([^\W\d_]+) \0 (?=\1\b)", ""),
        (r" ([a-z\xe0-\xff]{1,4}|&) \0(?=[,.;:!?]|$)", ""),
        (r"(^|(?<=[,;|/-] ))\0 ?[,;|/-] | ?[,;|/-] \0(?=[,.;]|$)", ""),
        (r"^[\0 ]+| \0(?= |[,.;:!?]|$)|\0", ""),
    )
]


def split_list_cell(cell: str) -> list[str]:
    """Return the items of a cell such as 'Ana; Luis', with their spacing normalized."""
    return [item for part in _LIST_SEPARATOR.split(cell) if (item := " ".join(part.split()))]


class RowPlaceholders:
    """The placeholders of `columns`, with their values in `row`."""

    def __init__(self, columns: Sequence[str], row: Mapping[str, str]) -> None:
        self._columns, self._row = columns, row

    def insert(self, caption: str) -> str:
        """Replace each value in `caption`, the longest first, by its placeholder."""
        for placeholder, value in self._search_order:
            pattern = re.escape(value).replace("\\ ", r"\s+")
            for match in reversed(list(re.finditer(pattern, mask_placeholders(caption)))):
                start, end = match.span()
                if _is_word_boundary(caption, start) and _is_word_boundary(caption, end):
                    caption = caption[:start] + placeholder + caption[end:]
        return caption

    def fill(self, template: str) -> str:
        """Replace each placeholder by its value. One with no value is removed."""
        if "{" not in template:
            return template
        keys, template = set(self._keys), re.sub("  +", " ", template)

        def mark_missing(match: re.Match[str]) -> str:
            is_own = re.split("[:#]", match[0][1:-1])[0] in keys
            return _MISSING if is_own and match[0] not in self._values else match[0]

        if (marked := PLACEHOLDER.sub(mark_missing, template)) != template:
            for pattern, replacement in _GAP_CLEANUPS:
                marked = pattern.sub(replacement, marked)
            marked = marked[:1].upper() + marked[1:] if template[0] == "{" else marked
        return PLACEHOLDER.sub(lambda match: self._values.get(match[0], match[0]), marked)

    def can_fill(self, template: str) -> bool:
        return all(placeholder in self._values for placeholder in PLACEHOLDER.findall(template))

    def list_quoted_columns(self, caption: str) -> list[str]:
        found = {
            re.split("[:#]", text[1:-1])[0] for text in PLACEHOLDER.findall(self.insert(caption))
        }
        return [name for name, key in zip(self._columns, self._keys, strict=True) if key in found]

    @cached_property
    def _keys(self) -> list[str]:
        keys = [normalize_name(name) or "column" for name in self._columns]
        return [key + str(index) * (key in keys[:index]) for index, key in enumerate(keys)]

    @cached_property
    def _values(self) -> dict[str, str]:
        """By placeholder. The letter case of the cell comes first, so that it wins a tie."""
        return {
            f"{{{name}{suffix}}}": convert(value)
            for suffix, convert in _LETTER_CASES.items()
            for name, value in self._iterate_named_values()
        }

    @cached_property
    def _search_order(self) -> list[tuple[str, str]]:
        placeholders = {value: name for name, value in reversed(self._values.items())}
        return sorted(
            ((name, value) for value, name in placeholders.items()), key=lambda pair: -len(pair[1])
        )

    def _iterate_named_values(self) -> Iterator[tuple[str, str]]:
        for name, key in zip(self._columns, self._keys, strict=True):
            if items := split_list_cell(cell := self._row.get(name, "")):
                yield key, " ".join(cell.split())
                for number, item in enumerate(items[:_MAX_LIST_ITEMS], 1):
                    yield f"{key}#{number}", item


def split_template_words(template: str) -> list[str]:
    """Like `split_words`, but each placeholder is one word."""
    first, *others = map(split_words, PLACEHOLDER.split(template))
    for placeholder, words in zip(PLACEHOLDER.findall(template), others, strict=True):
        first += [placeholder, *words]
    return first


def mask_placeholders(text: str) -> str:
    """Overwrite each placeholder with a character that no text matches, keeping the offsets."""
    return PLACEHOLDER.sub(lambda match: _MISSING * len(match[0]), text)


def _is_word_boundary(text: str, index: int) -> bool:
    """'Men' is not in 'Women', nor '5' in '5.5'. A script without spaces has no such limit."""
    if not 0 < index < len(text):
        return True
    if re.search(r"\d[.,]\d", text[max(0, index - 2) : index + 2]):
        return False
    return any(
        unicodedata.category(character)[0] not in "LMN" or is_unspaced(character)
        for character in text[index - 1 : index + 1]
    )
