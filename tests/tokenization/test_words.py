import pytest

from cutline.tokenization.words import has_repetition, split_words


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A close-up - of Ñandú, 2x.", ["a", "close-up", "of", "ñandú", "2x"]),
        ("两只dog在跑。", ["两", "只", "dog", "在", "跑"]),
        ("एक कुत्ता।", ["एक", "कुत्ता"]),
    ],
)
def test_split_words(text, expected):
    assert split_words(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A bathroom, Bathroom.", True),
        ("Una niña niña", True),
        ("A man in a hat and a man in red", True),
        ("A man and a man", False),
        ("妈妈在笑", False),
        ("一个男人和一个男孩", True),
    ],
)
def test_has_repetition(text, expected):
    assert has_repetition(split_words(text)) == expected
