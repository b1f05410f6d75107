"""The pointer-generator's extended vocabulary, in which a token may be an image's OCR word.

The OCR words extend the vocabulary for that image only. Each distinct string has one id, however
often it occurs and whether or not the base vocabulary has it, so decoding needs no special case.
"""

import copy
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cutline.tokenization.placeholders import RowPlaceholders, mask_placeholders
from cutline.tokenization.scripts import LazyTranslationTable, is_unspaced
from cutline.tokenization.tokenizer import CaptionTokenizer

VARIANT_COUNT = 14

_MIN_COMMON_WORD_COUNT = 8


def _classify_character(character: str) -> str:
    """Return A (upper case), a (other letter), m (combining mark), 0 (digit), space or '.'."""
    category = unicodedata.category(character)
    if character.isspace():
        return " "
    if category[0] not in "LMN" or is_unspaced(character):
        return "."
    return {"N": "0", "M": "m"}.get(category[0], "A" if character.isupper() else "a")


_CHARACTER_CLASSES = LazyTranslationTable(_classify_character)
# Splits "SuperNova" and "HP60": printed text often omits a space that the caption has.
_WORD = re.compile(r"A[Am]*?(?=Am*a)|A[Am]*(?![am])|A?m*a[am]*|0+|[^ ]")


def find_word_spans(text: str) -> list[tuple[int, int]]:
    """Find runs of letters, runs of digits, and single punctuation or unspaced characters."""
    return [match.span() for match in _WORD.finditer(text.translate(_CHARACTER_CLASSES))]


def split_words(text: str) -> list[str]:
    return [text[start:end] for start, end in find_word_spans(text)]


def list_word_variants(word: str) -> list[str]:
    """List the `VARIANT_COUNT` forms in which `word` can be copied.

    These are four letter cases and three truncations, which drop an icon that OCR read as a
    character, each with and without a leading space.
    """
    trimmed = (part or word for part in (word[:-1], word[:-2], word[1:]))
    variants = [word, word.title(), word.lower(), word.upper(), *trimmed]
    return [" " + variant for variant in variants] + variants


class CopyVocabulary:
    """A tokenizer extended with the variants of one image's OCR words, and its row's values."""

    _placeholders: RowPlaceholders | None = None

    def __init__(self, tokenizer: CaptionTokenizer, ocr_words: Sequence[str] = ()) -> None:
        self.tokenizer, self._ocr_words = tokenizer, ocr_words

    def with_placeholders(self, placeholders: RowPlaceholders) -> Self:
        vocabulary = copy.copy(self)
        vocabulary._placeholders = placeholders
        return vocabulary

    @cached_property
    def variant_token_ids(self) -> NDArray[np.int32]:
        """The token id of each variant: [OCR words, VARIANT_COUNT]."""
        base_ids, base_size = self.tokenizer.token_ids, len(self.tokenizer)
        extended_ids: dict[str, int] = {}
        ids = [
            base_ids.get(text) or extended_ids.setdefault(text, base_size + index)
            for index, text in enumerate(_list_all_variants(self._ocr_words))
        ]
        return np.array(ids, np.int32).reshape(-1, VARIANT_COUNT)

    def encode(self, captions: Sequence[str]) -> list[list[int]]:
        if self._placeholders:
            captions = list(map(self._placeholders.insert, captions))
        if not self._ocr_words:
            return self.tokenizer.encode(captions)
        variant_ids = dict(
            zip(
                _list_all_variants(self._ocr_words),
                self.variant_token_ids.flatten().tolist(),
                strict=True,
            )
        )
        encoded = []
        for caption in captions:
            fragments, copied = _split_at_copyable_words(" " + caption, set(variant_ids))
            ids, *remaining_ids = self.tokenizer.encode_fragments(fragments)
            for word, fragment_ids in zip(copied, remaining_ids, strict=True):
                ids += [variant_ids[word], *fragment_ids]
            encoded.append(ids)
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        template = self._decode_template(ids)
        return self._placeholders.fill(template) if self._placeholders else template

    def _decode_template(self, ids: Sequence[int]) -> str:
        if not self._ocr_words:
            return self.tokenizer.decode(ids)
        base_size, parts = len(self.tokenizer), []
        for is_copied, run in itertools.groupby(ids, lambda token_id: token_id >= base_size):
            if is_copied:
                positions = (divmod(token_id - base_size, VARIANT_COUNT) for token_id in run)
                parts += [
                    list_word_variants(self._ocr_words[word])[variant]
                    for word, variant in positions
                ]
            else:
                parts.append(self.tokenizer.decode_fragment(list(run)))
        return "".join(parts).removeprefix(" ")


def remove_copyable_words(captions: Sequence[str], ocr_words: Sequence[Sequence[str]]) -> list[str]:
    """Remove the rare words that each image's OCR supplies, before a tokenizer is trained.

    With a token for each name, the model would memorize the names instead of copying them.
    """
    counts = Counter(word for caption in captions for word in split_words(caption))
    stripped_captions = []
    for caption, words in zip(captions, ocr_words, strict=True):
        rare = {
            text
            for text in _list_all_variants(words)
            if counts[text.lstrip()] < _MIN_COMMON_WORD_COUNT
        }
        stripped_captions.append(
            "".join(_split_at_copyable_words(" " + caption, rare)[0]).removeprefix(" ")
        )
    return stripped_captions


def _list_all_variants(words: Sequence[str]) -> list[str]:
    return [variant for word in words for variant in list_word_variants(word)]


def _split_at_copyable_words(text: str, copyable: set[str]) -> tuple[list[str], list[str]]:
    """Return the n + 1 fragments to tokenize, and the n copyable words between them."""
    fragments, copied, offset = [], [], 0
    for start, end in find_word_spans(masked := mask_placeholders(text)):
        start -= text[start - 1] == " "
        if masked[start:end] in copyable:
            fragments.append(text[offset:start])
            copied.append(text[start:end])
            offset = end
    return [*fragments, text[offset:]], copied
