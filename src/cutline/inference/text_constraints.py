"""Constraints on the text of a caption: banned words, a length limit and a prefix."""

import functools
import re
import unicodedata
from collections.abc import Callable

from cutline.tokenization.scripts import is_unspaced
from cutline.tokenization.words import split_words

CLAUSE_END = re.compile(r"[,;:，、]| (?=(?:and|with|while|which|that|as) )")

_TERMINATOR = re.compile(r"""[.!?…]+["'”’»)]*(?=\s|\Z)|[。！？।؟۔]+[”’」』）]*""")
# An initial, an abbreviation, or the number of a list item.
_ABBREVIATION = re.compile(
    r"(?:\b(?:(?-i:[A-ZА-Я])|e\.g|i\.e|mrs?|ms|dr|prof|st|mt|no|vs|ca|approx|jr|sr)|^\s*\d+)\Z",
    re.IGNORECASE | re.MULTILINE,
)
_MAX_ABBREVIATION_LENGTH = 8


def normalize_text(text: str) -> str:
    """Return the case-folded words, with a space before and after each."""
    words = split_words(unicodedata.normalize("NFKC", text).casefold().replace("-", " "))
    return f" {' '.join(words)} "


def count_words(text: str) -> int:
    """Count what spaces separate. In a script without spaces, each character is a word."""
    return len(text.split()) if text.isascii() else max(len(text.split()), len(split_words(text)))


@functools.lru_cache(maxsize=16)
def _compile_phrases(phrases: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(normalize_text(phrase)) for phrase in phrases))


def contains_phrase(text: str, phrases: tuple[str, ...]) -> bool:
    """Match whole words, in any letter case and with any punctuation between them."""
    return bool(phrases and _compile_phrases(phrases).search(normalize_text(text)))


def remove_last_word(text: str) -> str:
    """Remove the characters at the end that a further token could extend to another word."""
    end = len(text)
    while end and _is_word_character(text[end - 1]):
        end -= 1
    return text[:end]


def find_sentence_ends(text: str) -> list[int]:
    """Return the offset after each sentence's final punctuation."""
    return [
        match.end()
        for match in _TERMINATOR.finditer(text)
        if match[0] != "." or not _is_inner_period(text, match.start())
    ]


def cut_at_sentence(text: str, fits: Callable[[str], bool]) -> str:
    """Return the most whole sentences that fit, or an empty string."""
    return next(filter(fits, (text[:end] for end in reversed(find_sentence_ends(text)))), "")


def cut_at_clause(text: str, fits: Callable[[str], bool]) -> str:
    """Return the most whole clauses that fit, or the most words if those are twice as long."""

    def cut_at(pattern: re.Pattern[str]) -> str:
        starts = reversed([match.start() for match in pattern.finditer(text)])
        return next(filter(fits, (text[:start].rstrip(",;:，、 ") for start in starts)), "")

    clauses = cut_at(CLAUSE_END)
    words = cut_at(re.compile(r"\s|\Z")) or cut_at(re.compile(""))
    return clauses if 2 * len(clauses) >= len(words) else words


def add_prefix(text: str, prefix: str | None) -> str:
    """Join them with a space. A text that starts with the prefix is returned unchanged."""
    if not prefix:
        return text
    start = prefix.rstrip()
    if text.startswith(start) and not all(map(_is_word_character, text[len(start) - 1 :][:2])):
        return text
    needs_space = start == prefix and unicodedata.east_asian_width(prefix[-1]) not in "WF"
    return f"{prefix}{' ' * needs_space}{text}"


def _is_word_character(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not is_unspaced(character)


def _is_inner_period(text: str, index: int) -> bool:
    next_character = text[index + 1 :].lstrip()[:1]
    if next_character.islower() and text[0].isupper():
        return True
    return bool(_ABBREVIATION.search(text, max(0, index - _MAX_ABBREVIATION_LENGTH), index))
