"""What a table's cell holds: text, a list of captions, or references to one or several images."""

import ast
import re
import warnings
from collections.abc import Sequence
from typing import Any

from cutline.data.directories import IMAGE_SUFFIXES, is_image_name
from cutline.data.downloads import is_url
from cutline.utils.parsing import parse_json

_SUFFIX = "|".join(re.escape(suffix) for suffix in sorted(IMAGE_SUFFIXES))
_CAPTION_INDEX = re.compile(rf"({_SUFFIX})(?:#[a-z]+)?#\d+$", re.IGNORECASE)
# A URL may itself hold a comma, so it is split only before another scheme.
_URL_SEPARATOR = re.compile(r"(?<![,;|\s])[,;|\s]+(?=https?://)", re.IGNORECASE)
_NAME_SEPARATOR = re.compile(rf"({_SUFFIX})[ \t]*[,;|\r\n][,;|\s]*", re.IGNORECASE)
_TWO_WORDS = re.compile(r"[^\W\d_]\S{0,40}\s+(?:\S{1,40}\s+){0,3}?\W{0,3}[^\W\d_]")
# Thai, Lao, Myanmar, Khmer, kana and Han are written without spaces.
_UNSPACED_TEXT = re.compile(
    r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{4}"
)
_STRING_LITERAL = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_ELEMENTS = rf"\s*+(?:(?:{_STRING_LITERAL.pattern}|null|None|nan)\s*+,?\s*+)"
# JSON, Python, NumPy (no commas) and PostgreSQL. A lone quotation in parentheses is text.
_LIST_LITERAL = re.compile(
    rf"\[{_ELEMENTS}*+\]|\{{{_ELEMENTS}*+\}}|\({_ELEMENTS}{{2,}}+\)", re.DOTALL
)
LIST_PREFIXES = ("[", "{", "(")


def is_image_reference(text: str) -> bool:
    return is_image_name(remove_caption_index(text)) or is_url(text)


def remove_caption_index(text: str) -> str:
    """Flickr8k's `a.jpg#2` refers to `a.jpg`."""
    return _CAPTION_INDEX.sub(r"\1", text) if "#" in text else text


def is_text(value: Any) -> bool:
    """Whether `value` is a phrase, or a list that starts with one, and not a name or a number."""
    if isinstance(value, list):
        return bool(value) and is_text(value[0])
    if not isinstance(value, str) or is_image_reference(value.strip()):
        return False
    return bool(_TWO_WORDS.search(value[:500]) or _UNSPACED_TEXT.search(value[:500]))


def is_text_column(values: Sequence[Any]) -> bool:
    return sum(map(is_text, values)) * 2 > len(values)


def parse_string_list(text: str) -> list[str] | None:
    """Parse a list of strings that was saved as text. Return None for any other text."""
    if not _LIST_LITERAL.fullmatch(text):
        return None
    literals = _STRING_LITERAL.findall(text)
    strings = [parse_literal(literal) if "\\" in literal else literal[1:-1] for literal in literals]
    return strings if all(isinstance(string, str) for string in strings) else None


def parse_literal(text: str) -> Any:
    """Parse JSON or a Python literal, as pandas writes one. Return None if `text` is neither."""
    try:
        return parse_json(text)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def split_image_references(text: str) -> list[str]:
    """Split a cell that lists several file names or URLs. Any other cell is one reference."""
    if text.startswith(LIST_PREFIXES) and (names := parse_string_list(text)) is not None:
        return [name.strip() for name in names] or [""]
    if is_url(text):
        return _URL_SEPARATOR.split(text)
    names = _NAME_SEPARATOR.sub("\\1\0", text).rstrip("\0").split("\0")
    return list(map(remove_caption_index, names if all(map(is_image_reference, names)) else [text]))
