import pytest

from cutline.evaluation.metrics.health import has_dangling_ending
from cutline.tokenization.words import has_repetition


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("a dog with a", True),
        ("a dog sitting on", True),
        ("a man looks on", False),
        ("a dog", False),
        ("", False),
    ],
)
def test_dangling_ending(caption, expected):
    assert has_dangling_ending(caption.split()) is expected


@pytest.mark.parametrize(
    ("caption", "expected"),
    [("a dog dog", True), ("on a bed and on a bed", True), ("a dog and a dog", False)],
)
def test_repetition(caption, expected):
    assert has_repetition(caption.split()) is expected
