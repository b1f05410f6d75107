"""Training-time distractors among the OCR words: small print that no caption quotes.

Another layout has other text around each fact. A model that has seen only one copies that text too.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cutline.ocr.tokens import OcrTokens, hash_word
from cutline.tokenization.copy_vocabulary import split_words

# Columns of the layout features.
_Y_COLUMNS = np.r_[1, 7:12, 17:22]
_LINE_COLUMNS = np.r_[:26, 28:32]  # the position, and the line's size and angle
_IS_FIRST_WORD, _IS_LAST_WORD = 32, 33

_IMAGE_PROBABILITY, _EXTENSION_PROBABILITY, _TOP_PROBABILITY, _ECHO_PROBABILITY = 0.7, 0.2, 0.6, 0.6
_MAX_INSERTED_LINES, _MAX_APPENDED_WORDS, _TOP_LINE_COUNT, _ECHOED_WORD_COUNT = 3, 3, 4, 3
_MAX_SOURCE_IMAGES, _MIN_SOURCE_WORDS, _MIN_ECHOED_LENGTH = 400, 4, 4


class _Word(NamedTuple):
    text: str
    features: NDArray[Any]
    box: NDArray[Any]


type _Line = list[_Word]


def add_distractors(
    images: Sequence[OcrTokens], captions: Sequence[str], seed: int
) -> list[OcrTokens]:
    """Add words and lines of other images to most `images`. No quoted phrase is interrupted."""
    rng = np.random.default_rng(seed)
    lines = itertools.chain.from_iterable(map(_split_lines, images[:_MAX_SOURCE_IMAGES]))
    sources = [line for line in lines if len(line) >= _MIN_SOURCE_WORDS]
    return [
        _add_to_image(tokens, split_words(caption.casefold()), sources, rng)
        if sources and tokens.words and rng.random() < _IMAGE_PROBABILITY
        else tokens
        for tokens, caption in zip(images, captions, strict=True)
    ]


def _split_lines(tokens: OcrTokens) -> list[_Line]:
    words = list(map(_Word, tokens.words, tokens.layout_features.copy(), tokens.boxes))
    starts = np.flatnonzero(tokens.layout_features[:, _IS_FIRST_WORD]).tolist()
    return [words[start:end] for start, end in itertools.pairwise([*starts, len(words)])]


def _add_to_image(
    tokens: OcrTokens, caption_words: list[str], sources: list[_Line], rng: np.random.Generator
) -> OcrTokens:
    def draw_line() -> _Line:
        line = sources[rng.integers(len(sources))]
        return [word._replace(features=word.features.copy()) for word in line]

    lines, quoted_pairs = _split_lines(tokens), set(itertools.pairwise(caption_words))
    # The indices of the lines that continue a phrase of the caption.
    continuations = {
        index
        for index, (previous, line) in enumerate(itertools.pairwise(lines), 1)
        if (previous[-1].text.casefold(), line[0].text.casefold()) in quoted_pairs
    }
    for index, line in enumerate(lines):
        if index + 1 not in continuations and rng.random() < _EXTENSION_PROBABILITY:
            start = rng.integers(1, len(source := draw_line()))
            _extend_line(line, source[start : start + rng.integers(_MAX_APPENDED_WORDS) + 1])

    # Small print often repeats a quoted word, such as the name.
    echoes = [
        word
        for word in tokens.words
        if len(word) >= _MIN_ECHOED_LENGTH and word.casefold() in caption_words
    ][:_ECHOED_WORD_COUNT]
    indices = [index for index in range(len(lines)) if index not in continuations]
    for _ in range(rng.integers(_MAX_INSERTED_LINES) + 1):
        is_at_top, inserted = rng.random() < _TOP_PROBABILITY, draw_line()
        line = lines[rng.choice(indices[:_TOP_LINE_COUNT] if is_at_top else indices)]
        for word in inserted:
            word.features[_Y_COLUMNS] = line[-1].features[_Y_COLUMNS]
        if echoes and rng.random() < _ECHO_PROBABILITY:
            position = rng.integers(1, len(inserted))
            inserted[position] = inserted[position]._replace(text=echoes[rng.integers(len(echoes))])
        line[:0] = inserted

    texts, features, boxes = zip(*itertools.chain.from_iterable(lines), strict=True)
    hashed_ids = np.array(list(map(hash_word, texts)), np.int16)
    return OcrTokens(list(texts), np.array(features), hashed_ids, tokens.thumbnail, np.array(boxes))


def _extend_line(line: _Line, words: _Line) -> None:
    for word in words:
        word.features[_LINE_COLUMNS] = line[-1].features[_LINE_COLUMNS]
        word.features[[_IS_FIRST_WORD, _IS_LAST_WORD]] = 0, 1
        line[-1].features[_IS_LAST_WORD] = 0
        line.append(word)
