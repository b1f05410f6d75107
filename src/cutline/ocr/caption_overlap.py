"""Overlap between captions and OCR text: whether captions quote it, and from which lines."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from cutline.ocr.result import OcrResult
from cutline.tokenization.copy_vocabulary import split_words

_MIN_EXCESS_BYTES = 1
_MIN_LIFT = 3


def count_quoted_images(results: Sequence[OcrResult], captions: Sequence[Sequence[str]]) -> int:
    """Count the images whose captions quote their text, less the count expected by chance."""
    if not results:
        return 0
    caption_words = list(map(_collect_words, captions))
    # [images, captions]: the bytes of the words in both
    overlaps = np.array(
        [
            [len("".join(ocr_words & words).encode()) for words in caption_words]
            for ocr_words in map(_collect_ocr_words, results)
        ]
    )
    # Any two texts share some words, so the threshold is relative to each image's row.
    is_quoted = overlaps >= (_MIN_EXCESS_BYTES + overlaps.mean(1) + overlaps.std(1))[:, None]
    chance_count = (is_quoted.sum() - is_quoted.trace()) / max(1, len(results) - 1)
    return round(max(0, is_quoted.trace() - chance_count))


def find_quoted_lines(
    results: Sequence[OcrResult], captions: Sequence[Sequence[str]]
) -> list[set[int]]:
    """For each image, return the fewest and shortest lines that cover its quoted words.

    A word counts as quoted if captions use it over `_MIN_LIFT` times as often when it is printed.
    """
    caption_words = list(map(_collect_words, captions))
    ocr_words = list(map(_collect_ocr_words, results))
    shared_words = [first & second for first, second in zip(caption_words, ocr_words, strict=True)]
    caption_counts, ocr_counts, shared_counts = (
        Counter(itertools.chain.from_iterable(word_sets))
        for word_sets in (caption_words, ocr_words, shared_words)
    )
    quoted_words = {
        word
        for word, count in shared_counts.items()
        if (unprinted_count := len(results) - ocr_counts[word])
        and count / ocr_counts[word] > _MIN_LIFT * (caption_counts[word] - count) / unprinted_count
    }
    return [
        _cover_words(result, words & quoted_words)
        for result, words in zip(results, shared_words, strict=True)
    ]


def _cover_words(result: OcrResult, uncovered: set[str]) -> set[int]:
    """Solve set cover greedily, taking the line with the largest fraction of `uncovered` words."""
    lines = {
        index: words
        for index in sorted(result.lines)
        if (words := _collect_words([result.lines[index].text]))
    }
    selected = set()
    while uncovered:
        best = max(lines, key=lambda index: len(lines[index] & uncovered) / len(lines[index]))
        selected.add(best)
        uncovered = uncovered - lines[best]
    return selected


def _collect_ocr_words(result: OcrResult) -> set[str]:
    return _collect_words(line.text for line in result.lines.values())


def _collect_words(texts: Iterable[str]) -> set[str]:
    return {word.casefold() for text in texts for word in split_words(text) if word[0].isalnum()}
