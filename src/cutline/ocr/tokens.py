"""An OCR result as decoder input: one token per word, in reading order, with layout features."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cutline.models.config import HASH_BUCKET_COUNT, HASHES_PER_WORD, LAYOUT_FEATURE_COUNT
from cutline.models.decoder_state import OcrInputs
from cutline.ocr.reading_order import sort_reading_order
from cutline.ocr.result import STRIP_HEIGHT, STRIP_MARGIN, OcrResult, Pixels
from cutline.tokenization.copy_vocabulary import CopyVocabulary, find_word_spans
from cutline.tokenization.tokenizer import CaptionTokenizer

MAX_OCR_WORDS = 400

_FOURIER_FREQUENCIES = np.pi * 2.0 ** np.arange(5)
_MAX_ONE_HOT_LENGTH = 5
_WORD_SHAPES = (str.istitle, str.isupper, str.islower, str.isdigit, str.isalnum)


@dataclass(frozen=True)
class OcrTokens:
    words: list[str]
    layout_features: NDArray[np.float16]
    """[words, LAYOUT_FEATURE_COUNT], with about unit variance."""
    hashed_ids: NDArray[np.int16]
    """[words, HASHES_PER_WORD]: hash buckets of the word, its prefix and its suffix."""
    thumbnail: NDArray[np.uint8]
    boxes: NDArray[np.float16]
    """[words, 4]: center and size, as fractions of the image's width and height."""
    _cached_vocabulary: list[CopyVocabulary] = field(default_factory=list, compare=False)

    @classmethod
    def from_result(cls, result: OcrResult) -> Self:
        """Beyond `MAX_OCR_WORDS`, the smallest print is dropped."""
        spans, remaining_count = {}, MAX_OCR_WORDS
        for index in sorted(result.lines):  # tallest first
            if line_spans := find_word_spans(result.lines[index].text)[:remaining_count]:
                spans[index], remaining_count = line_spans, remaining_count - len(line_spans)
        indices = list(spans)
        order = [indices[position] for position in sort_reading_order(result.boxes[indices])]
        words = [
            result.lines[index].text[start:end] for index in order for start, end in spans[index]
        ]
        rows = [
            np.zeros((0, LAYOUT_FEATURE_COUNT + 4)),
            *(_compute_layout_features(result, index, spans[index]) for index in order),
        ]
        features, boxes = np.hsplit(np.concatenate(rows, dtype=np.float16), [LAYOUT_FEATURE_COUNT])
        hashed_ids = np.array(list(map(hash_word, words)), np.int16).reshape(-1, HASHES_PER_WORD)
        return cls(words, features, hashed_ids, result.thumbnail, boxes)

    def get_copy_vocabulary(self, tokenizer: CaptionTokenizer) -> CopyVocabulary:
        """Cached for the last `tokenizer`, since training calls this in every epoch."""
        if not self._cached_vocabulary or self._cached_vocabulary[0].tokenizer is not tokenizer:
            self._cached_vocabulary[:] = [CopyVocabulary(tokenizer, self.words)]
        return self._cached_vocabulary[0]


def collate_ocr_tokens(
    batch: Sequence[OcrTokens], tokenizer: CaptionTokenizer
) -> OcrInputs[NDArray[Any]]:
    """Pad `batch` to one word count. A padding word has -1 as its variant token ids."""
    word_count = max(2, *(len(tokens.words) for tokens in batch))

    def pad_rows(rows: list[NDArray[Any]], value: int, dtype: type) -> NDArray[Any]:
        padded: NDArray[Any] = np.full((len(rows), word_count, rows[0].shape[1]), value, dtype)
        for index, row in enumerate(rows):
            padded[index, : len(row)] = row
        return padded

    variant_ids = [tokens.get_copy_vocabulary(tokenizer).variant_token_ids for tokens in batch]
    return OcrInputs(
        np.stack([tokens.thumbnail for tokens in batch]),
        pad_rows([tokens.layout_features for tokens in batch], 0, np.float32),
        pad_rows([tokens.hashed_ids for tokens in batch], 0, np.int64),
        pad_rows(variant_ids, -1, np.int64),
    )


def hash_word(word: str) -> list[int]:
    word = word.casefold()
    parts = (word, "<" + word[:3], word[-3:] + ">")
    return [zlib.crc32(part.encode()) % HASH_BUCKET_COUNT for part in parts]


def _compute_layout_features(
    result: OcrResult, line_index: int, spans: list[tuple[int, int]]
) -> NDArray[Any]:
    """Return [words, LAYOUT_FEATURE_COUNT + 4]: the features of each span, and then its box.

    Stored models depend on the order and scale of the features, so neither may change.
    """
    line = result.lines[line_index]
    x, y, length, height, angle = result.boxes[line_index].tolist()
    first, last = (np.array(spans) - (0, 1)).T  # character indices, inclusive
    word_count, word_indices, aspect_ratio = len(spans), np.arange(len(spans)), length / height
    # `positions`, the pitches, `starts` and `ends` are along the line, in line heights.
    positions = line.character_centers * aspect_ratio
    mean_pitch = np.diff(positions).mean() if len(positions) > 1 else 0.4
    pitches = np.where(
        last > first, (positions[last] - positions[first]) / (last - first).clip(1), mean_pitch
    )
    starts, ends = positions[first] - pitches / 2, positions[last] + pitches / 2

    offsets = ((starts + ends) / 2 - aspect_ratio / 2) * height
    centers = (np.outer(offsets, (np.cos(angle), np.sin(angle))) + np.array([x, y])) / result.size
    phases = (centers[:, :, None] * _FOURIER_FREQUENCIES).reshape(word_count, -1)
    max_size, image_width = max(result.size), result.size[0]
    words = [line.text[start:end] for start, end in spans]
    columns: list[Any] = [
        *(4 * centers.T - 2),
        *np.sin(phases.T),
        *np.cos(phases.T),
        *(4 * (x + fraction * length) / image_width - 2 for fraction in (-0.5, 0, 0.5)),
        2 * np.log(25 * height / max_size),
        3 * np.log(60 * pitches * height / max_size),
        2 * np.log(pitches / mean_pitch),
        np.log(aspect_ratio / 6),
        np.log(word_count / 4),
        np.log1p(word_indices),
        angle,
        word_indices == 0,
        word_indices == word_count - 1,
        (starts - np.append(0, ends[:-1])).clip(-1, 3),
        (np.append(starts[1:], aspect_ratio) - ends).clip(-1, 3),
        [line.text[start - 1 : start] == " " for start in first],
        [line.text[end + 1 : end + 2] == " " for end in last],
        *(list(map(has_shape, words)) for has_shape in _WORD_SHAPES),
        *(last - first == np.arange(_MAX_ONE_HOT_LENGTH)[:, None]),
        *(4 - 4 * line.confidences[indices] for indices in (first, last)),
        [4 - 4 * line.confidences[start:end].min() for start, end in spans],
    ]
    features = np.empty((word_count, len(columns)))
    for index, column in enumerate(columns):
        features[:, index] = column
    colors = _compute_color_features(result.strips[line_index], starts, ends)
    sizes = np.stack([ends - starts, np.ones(word_count)], 1) * height
    sizes = sizes[:, ::-1] if abs(angle) > np.pi / 4 else sizes
    return np.hstack([features, colors, centers, sizes / result.size])


def _compute_color_features(
    strip: Pixels, starts: NDArray[Any], ends: NDArray[Any]
) -> NDArray[Any]:
    """Sample the square on each side of a word, where icons are, and its text and background."""
    values, offsets = strip.transpose(1, 0, 2) / 64 - 2, np.arange(STRIP_HEIGHT)
    left, right = (np.rint((x + STRIP_MARGIN) * STRIP_HEIGHT)[:, None] for x in (starts, ends))
    word_columns = left + (right - left) * (offsets + 0.5) / STRIP_HEIGHT
    before, within, after = (
        values[columns.astype(int).clip(0, len(values) - 1)]  # [words, x, y, 3]
        for columns in (left - STRIP_HEIGHT + offsets, word_columns, right + offsets)
    )
    pooling_shape = (len(starts), STRIP_HEIGHT // 2, 2, STRIP_HEIGHT // 2, 2, 3)
    parts = [
        *(square.reshape(pooling_shape).mean((2, 4)) for square in (before, after)),
        within.mean(1),
        within.min((1, 2)),
        within.max((1, 2)),
    ]
    return np.hstack([part.reshape(len(starts), -1) / 2 for part in parts])
