"""Detection of writing systems, for tokenization and scoring."""

import unicodedata
from collections.abc import Callable

_UNSPACED_SCRIPTS = (
    "CJK",
    "HIRAGANA",
    "KATAKANA",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "IDEOGRAPHIC",
)


def is_unspaced(character: str) -> bool:
    """Chinese, Japanese and Thai put no spaces between words, so each character counts as one."""
    return unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)


class LazyTranslationTable(dict[int, str]):
    """A table for `str.translate` that computes each character's entry on first use."""

    def __init__(self, translate: Callable[[str], str]) -> None:
        self._translate = translate

    def __missing__(self, code_point: int) -> str:
        return self.setdefault(code_point, self._translate(chr(code_point)))
