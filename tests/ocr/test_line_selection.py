"""Which lines and words reach the decoder, and in what order. No OCR graph runs."""

import itertools

import numpy as np

from cutline.ocr.caption_overlap import count_quoted_images, find_quoted_lines
from cutline.ocr.line_filter import OcrLineFilter
from cutline.ocr.reading_order import sort_reading_order
from cutline.ocr.result import OcrResult, RecognizedLine
from cutline.ocr.tokens import MAX_OCR_WORDS, OcrTokens

SMALL_PRINT = "keep this with you and be well"


def create_result(*lines):
    """Each of `lines` is (text, y, height)."""
    boxes = [[200, y, len(text) * height / 2, height, 0] for text, y, height in lines]
    recognized = {
        index: RecognizedLine(text, np.linspace(0, 1, len(text)), np.ones(len(text)))
        for index, (text, _, _) in enumerate(lines)
    }
    strips = dict.fromkeys(recognized, np.zeros((6, 30, 3), np.uint8))
    thumbnail = np.zeros((1, 1, 3), np.uint8)
    return OcrResult((400, 400), thumbnail, np.array(boxes, np.float32), recognized, strips)


def test_only_lines_near_many_unquoted_lines_are_skipped():
    names = list(map("".join, itertools.product("QXZJV", "u", "abcdef")))
    results = [
        create_result((f"Brand {name} label", 50, 30), (SMALL_PRINT, 380, 10)) for name in names
    ]
    captions = [[f"A jar with {name} on it"] for name in names]
    quoted_lines = find_quoted_lines(results, captions)
    assert quoted_lines == [{0}] * 30  # "with" is in every caption and image, so it has no lift
    line_filter = OcrLineFilter.fit(results, quoted_lines)
    assert line_filter.select_lines(results[0]) == [0]
    assert line_filter.select_lines(create_result((SMALL_PRINT, 200, 10))) == [0]

    assert count_quoted_images(results, captions) == 30
    assert count_quoted_images(results, captions[::-1]) == count_quoted_images([], []) == 0


def test_paragraphs_and_table_rows_stay_together():
    paragraph = [[100, y, 180, 12, 0] for y in (10, 25, 40)]
    table = [[x, y, 40, 12, 0] for y in (12, 27) for x in (250, 350)]
    permutation = np.random.default_rng(0).permutation(7)
    boxes = np.array(paragraph + table, np.float32)[permutation]
    assert permutation[sort_reading_order(boxes)].tolist() == [*range(7)]


def test_truncation_keeps_the_largest_print():
    small_lines = (("small print " * 10, 3 * row, 2) for row in range(100))
    words = OcrTokens.from_result(create_result(("Title", 390, 20), *small_lines)).words
    assert (len(words), words[-1]) == (MAX_OCR_WORDS, "Title")
