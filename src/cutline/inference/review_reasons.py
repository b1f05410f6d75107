"""The reasons for which a person should check a caption, and the order in which to do so."""

import re
from collections.abc import Iterable

from cutline.tokenization.words import has_repeated_ngram, has_repetition, split_words

CONTRADICTS_COLUMN = "contradicts_column"
REPEATS = "repeats"
TRUNCATED = "truncated"
UNFAMILIAR_IMAGE = "unfamiliar_image"
LIKELY_WRONG = "likely_wrong"

_DESCRIPTIONS = {
    CONTRADICTS_COLUMN: "The caption contradicts the column {column}.",
    REPEATS: "The caption repeats itself.",
    TRUNCATED: "The caption was cut off at the length limit.",
    UNFAMILIAR_IMAGE: "The image is unlike the training images.",
    LIKELY_WRONG: "The caption is likely to be wrong, judging by held-out images.",
}
REASON_CODES = tuple(_DESCRIPTIONS)
"""Most urgent first."""

_DETAIL_SEPARATOR = ": "
# A column's name may hold a semicolon, so only one that precedes a code separates two reasons.
_REASON_SEPARATOR = re.compile(rf";\s*(?={'|'.join(REASON_CODES)})")

_MAX_SHORT_CAPTION_WORDS = 30
_LONG_CAPTION_NGRAM_SIZE = 7
_LOOP = re.compile(r"( \S+(?: \S+){0,20}?)\1{4}(?= )")


def repeats_itself(text: str, values: Iterable[str] = (), is_lenient: bool = False) -> bool:
    """Whether `text` repeats words, other than within one of its row's `values`.

    With `is_lenient`, for a style that repeats, only five copies of a phrase in a row count.
    """
    for index, value in enumerate(values):
        if has_repetition(split_words(value)):
            text = re.sub(re.escape(value), f" value{index} ", text, flags=re.IGNORECASE)
    words = split_words(text)
    if _LOOP.search(f" {' '.join(words)} "):
        return True
    if is_lenient:
        return False
    if len(words) <= _MAX_SHORT_CAPTION_WORDS:
        return has_repetition(words)
    # A paragraph has trigrams such as "of the image" more than once.
    return has_repeated_ngram(words, _LONG_CAPTION_NGRAM_SIZE)


def format_contradiction(column: str) -> str:
    return f"{CONTRADICTS_COLUMN}{_DETAIL_SEPARATOR}{column}"


def get_reason_code(reason: str) -> str:
    return reason.partition(_DETAIL_SEPARATOR)[0]


def describe_reason(reason: str) -> str:
    """Return a sentence for a person. A reason with an unknown code is returned unchanged."""
    code, _, column = reason.partition(_DETAIL_SEPARATOR)
    return _DESCRIPTIONS[code].format(column=column) if code in _DESCRIPTIONS else reason


def sort_reasons(reasons: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct reasons, most urgent first."""
    return tuple(sorted(dict.fromkeys(reasons), key=_get_rank))


def compute_review_key(
    reasons: Iterable[str], error_probability: float | None, confidence: float | None
) -> tuple[int, float, float]:
    """Return a key that sorts by the most urgent reason, then likely error, then confidence."""
    rank = min(map(_get_rank, reasons), default=len(REASON_CODES) + 1)
    return rank, -(error_probability or 0), 1 if confidence is None else confidence


def format_reasons(reasons: Iterable[str]) -> str:
    """Join the reasons for a spreadsheet cell or a terminal."""
    return "; ".join(reasons)


def parse_reasons(cell: str) -> list[str]:
    """Invert `format_reasons`."""
    return [reason.strip() for reason in _REASON_SEPARATOR.split(cell) if reason.strip()]


def _get_rank(reason: str) -> int:
    code = get_reason_code(reason)
    return REASON_CODES.index(code) if code in REASON_CODES else len(REASON_CODES)
