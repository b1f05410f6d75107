"""Detection of English, for the metrics that support no other language."""

from collections.abc import Sequence

from cutline.evaluation.metrics.hash_index import hash_words
from cutline.evaluation.metrics.meteor.tables import load_tables

_MAX_SAMPLED_LINES = 500
_MIN_ASCII_WORD_LENGTH = 3  # WordNet lists most shorter strings, as abbreviations
_MIN_ENGLISH_FRACTION = 0.55  # English scores about 0.8 or more, and French, the closest, 0.4
_INFLECTION_SUFFIXES = ("", "s", "es", "d", "ed", "ing")


def is_probably_english(lines: Sequence[str]) -> bool:
    """Return whether enough words of the tokenized `lines` are in METEOR's English lexicon.

    Function words alone would not do: product titles and keyword lists have none.
    """
    words = [
        word
        for line in lines[:: len(lines) // _MAX_SAMPLED_LINES + 1]
        for word in line.replace("-", " ").split()
        if word[0].isalpha()
        and (not word.isascii() or (word.isalpha() and len(word) >= _MIN_ASCII_WORD_LENGTH))
    ]
    tables = load_tables()
    english_indices = {index for index, word in enumerate(words) if word in tables.function_words}
    for suffix in _INFLECTION_SUFFIXES:
        keys = hash_words(word.removesuffix(suffix) for word in words)
        for lexicon in (tables.synsets, tables.lemmas):
            english_indices.update(lexicon.locate_keys(keys)[0].tolist())
    return len(english_indices) >= _MIN_ENGLISH_FRACTION * len(words)
