"""Splitting of text into words in any script, and detection of repeated words."""

import itertools
import unicodedata
from collections.abc import Hashable, Sequence

from cutline.tokenization.scripts import LazyTranslationTable, is_unspaced

_REPEATED_NGRAM_SIZE = 3


def _separate_character(character: str) -> str:
    if unicodedata.category(character)[0] not in "LMN":
        return character if character == "-" else " "
    return f" {character} " if is_unspaced(character) else character.lower()


_WORD_SEPARATION = LazyTranslationTable(_separate_character)


def split_words(text: str) -> list[str]:
    """Return the lowercase words. In a script without spaces, each character is one."""
    return [word for word in text.translate(_WORD_SEPARATION).split() if word.strip("-")]


def has_repetition(words: Sequence[str]) -> bool:
    """Return whether a word occurs twice in a row, or a trigram occurs twice."""
    has_doubled_word = any(
        word == next_word and not is_unspaced(word[0])
        for word, next_word in itertools.pairwise(words)
    )
    return has_doubled_word or has_repeated_ngram(words, _REPEATED_NGRAM_SIZE)


def has_repeated_ngram(tokens: Sequence[Hashable], size: int) -> bool:
    ngrams = list(zip(*(tokens[start:] for start in range(size)), strict=False))
    return len(set(ngrams)) < len(ngrams)


def compute_repeating_fraction(texts: Sequence[str]) -> float:
    return sum(has_repetition(split_words(text)) for text in texts) / len(texts)
