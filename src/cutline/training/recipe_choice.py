"""The choice of a recipe when the user names none, from quick checks of the captions."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutline.models.config import ModelKind
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.tokenization.words import split_words
from cutline.utils.hub import TOKENIZER_FILES, resolve_checkpoint_directory

_MAX_CPU_ADAPTER_IMAGES, _MAX_GPU_ADAPTER_IMAGES = 2000, 50_000
# Templates and large sets have under 2.1 new word pairs a caption, and free text over 4.
_MAX_FORMULAIC_NEW_PAIRS = 2.5
_MAX_TEMPLATE_NEW_FRACTION = 0.2
# Of English words, SmolVLM has 65% to 93% as one token. Of French or Spanish words, under 30%.
_MIN_KNOWN_WORD_FRACTION = 0.5
_MAX_PAIR_CAPTIONS, _MAX_LANGUAGE_CAPTIONS = 30_000, 500
_MIN_REFERENCES, _SELF_CRITICAL_CAPTION_COUNTS = 3, range(12_001, 100_001)
_LONG_WORD = re.compile(r"[^\W\d_]{4,}")


@dataclass(frozen=True)
class RecipeChoice:
    kind: ModelKind
    reason: str
    variant: str = ""
    """A built-in recipe of that kind, to use in place of the one that has the kind's name."""

    def __str__(self) -> str:
        return f"Chose the {self.variant or self.kind} recipe: {self.reason}."


def choose_recipe(
    captions_by_image: Sequence[Sequence[str]],
    device: str,
    base_name: str,
    is_text_quoted: Callable[[], bool],
) -> RecipeChoice:
    """`base_name` is the model that an adapter would be trained on. The slow checks come last."""
    limit = _MAX_CPU_ADAPTER_IMAGES if device == "cpu" else _MAX_GPU_ADAPTER_IMAGES
    if (image_count := len(captions_by_image)) > limit:
        return RecipeChoice(
            "compact",
            f"{image_count:,} images can train a small decoder, and an adapter would take about "
            "ten times as long",
        )
    pair_count, _ = count_word_pairs(captions_by_image)
    if pair_count <= _MAX_FORMULAIC_NEW_PAIRS:
        return RecipeChoice(
            "compact",
            f"a held-out caption has only {pair_count:.1f} word pairs that the others lack, so a "
            "small decoder can learn their wording",
        )
    if is_text_quoted():
        return RecipeChoice("compact", "it can copy the printed text that the captions quote")
    shortage = (
        f"a held-out caption has {pair_count:.1f} word pairs that the others lack, so there are "
        "too few captions to learn grammar from"
    )
    captions = [captions[0] for captions in captions_by_image[:_MAX_LANGUAGE_CAPTIONS]]
    if compute_known_word_fraction(captions, base_name) >= _MIN_KNOWN_WORD_FRACTION:
        return RecipeChoice("adapter", f"{shortage}, and {base_name} knows their language")
    return RecipeChoice("retrieval", f"{shortage}, and {base_name} does not know their language")


def suits_self_critical(captions_by_image: Sequence[Sequence[str]]) -> bool:
    """Return whether CIDEr is a reliable reward, and the dataset is of the size it was tuned on."""
    caption_count = sum(map(len, captions_by_image))
    has_references = caption_count >= _MIN_REFERENCES * len(captions_by_image)
    return has_references and caption_count in _SELF_CRITICAL_CAPTION_COUNTS


def follows_template(captions_by_image: Sequence[Sequence[str]]) -> bool:
    """Return whether most of a caption's wording also occurs in the others."""
    new_count, total_count = count_word_pairs(captions_by_image)
    return new_count <= _MAX_TEMPLATE_NEW_FRACTION * total_count


def count_word_pairs(captions_by_image: Sequence[Sequence[str]]) -> tuple[float, float]:
    """Return a caption's mean number of bigrams that no other image has, and of all its bigrams.

    This is leave-one-out validation of the simplest language model. All numbers count as one word.
    """
    frequencies, caption_count = Counter[tuple[str, str]](), 0
    for captions in captions_by_image:
        sentences = (split_words(re.sub(r"\d+", "0", caption)) for caption in captions)
        frequencies.update(
            {pair for words in sentences for pair in itertools.pairwise(["", *words, ""])}
        )
        if (caption_count := caption_count + len(captions)) >= _MAX_PAIR_CAPTIONS:
            break
    new_count = sum(count == 1 for count in frequencies.values())
    return new_count / caption_count, frequencies.total() / caption_count


def compute_known_word_fraction(captions: Sequence[str], base_name: str) -> float:
    """Return the fraction of the words of 4 or more letters that are one token for `base_name`.

    A tokenizer has whole words only for the languages that its model was mostly trained on.
    """
    directory = resolve_checkpoint_directory(base_name, TOKENIZER_FILES)
    words = _LONG_WORD.findall(" ".join(captions).lower())
    encodings = CaptionTokenizer.from_pretrained(directory, (0, 0)).encode_fragments(
        [f" {word}" for word in words]
    )
    return sum(len(token_ids) == 1 for token_ids in encodings) / max(1, len(words))
