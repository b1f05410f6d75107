"""Diagnostics for degenerate captions, which n-gram overlap metrics can miss."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cutline.data.names import hash_caption
from cutline.tokenization.words import has_repetition

_DANGLING_WORDS = frozenset(
    "a an the and or but of with to at for from its their his is are".split()
)
_SPATIAL_PREPOSITIONS = frozenset("in on into onto by near".split())
_PARTICIPLE_SUFFIXES = ("ing", "ed")


@dataclass(frozen=True)
class CaptionHealth:
    """Diagnostics of a set of captions."""

    distinct: float
    """The number of distinct captions, as a fraction of all captions."""
    copied: float | None
    """The fraction that equal a training caption. None if the training captions are unknown."""
    dangling: float
    """The fraction that end in a word such as 'a' or 'with'. English only."""
    repeating: float
    """The fraction that have the same word twice in a row, or a repeated trigram."""
    empty: float
    """The fraction that have no tokens."""
    mean_words: float
    """The mean length of a caption, in tokens."""
    reference_mean_words: float
    """The mean length of a reference, in tokens."""


def compute_caption_health(
    captions: Sequence[str],
    tokens: Sequence[str],
    reference_tokens: Sequence[str],
    training_caption_hashes: Collection[str],
) -> CaptionHealth:
    sentences, count = [line.split() for line in tokens], len(tokens)
    return CaptionHealth(
        distinct=len(set(tokens)) / count,
        copied=sum(hash_caption(caption) in training_caption_hashes for caption in captions) / count
        if training_caption_hashes
        else None,
        dangling=sum(map(has_dangling_ending, sentences)) / count,
        repeating=sum(map(has_repetition, sentences)) / count,
        empty=tokens.count("") / count,
        mean_words=sum(map(len, sentences)) / count,
        reference_mean_words=len(" ".join(reference_tokens).split()) / len(reference_tokens),
    )


def has_dangling_ending(words: Sequence[str]) -> bool:
    """True for 'with a' and 'sitting on'. False for 'a man looks on' and 'with a hat on'."""
    if len(words) > 1 and words[-1] in _SPATIAL_PREPOSITIONS:
        return words[-2].endswith(_PARTICIPLE_SUFFIXES) and words[-2] not in (
            "looking",
            "turned",
            "passing",
        )
    return bool(words) and words[-1] in _DANGLING_WORDS
