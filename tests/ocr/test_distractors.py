import numpy as np

from cutline.ocr.distractors import add_distractors
from cutline.ocr.result import STRIP_HEIGHT, OcrResult, RecognizedLine
from cutline.ocr.tokens import OcrTokens

LINES = ["Moss Fox", "It hides under", "fallen leaves all day", "printed in a small shop"]
CAPTION = "Moss Fox: it hides under fallen leaves all day."


def create_tokens():
    boxes = np.array([[100, 20 + 40 * row, 160, 16, 0] for row in range(len(LINES))], np.float32)
    lines = {
        index: RecognizedLine(text, np.linspace(0.05, 0.95, len(text)), np.ones(len(text)))
        for index, text in enumerate(LINES)
    }
    strips = dict.fromkeys(lines, np.zeros((STRIP_HEIGHT, 80, 3), np.uint8))
    thumbnail = np.zeros((64, 64, 3), np.uint8)
    return OcrTokens.from_result(OcrResult((200, 200), thumbnail, boxes, lines, strips))


def test_distractors_keep_quoted_phrases_and_line_boundaries():
    original = create_tokens()
    results = add_distractors([original] * 60, [CAPTION] * 60, seed=0)
    assert 30 < sum(len(tokens.words) > len(original.words) for tokens in results) < 55
    for tokens in results:
        assert "Moss Fox" in (text := " ".join(tokens.words))
        assert "It hides under fallen leaves all day" in text
        assert len(tokens.words) == len(tokens.hashed_ids) == len(tokens.layout_features)
        is_first, is_last = tokens.layout_features[:, 32:34].T
        np.testing.assert_array_equal(is_last, [*is_first[1:], 1])
    np.testing.assert_array_equal(original.layout_features, create_tokens().layout_features)
    repeated = add_distractors([original] * 60, [CAPTION] * 60, seed=0)
    assert [tokens.words for tokens in repeated] == [tokens.words for tokens in results]
