"""Typed decoder inputs and state, shared by every decoder and by both backends.

`Array` is `torch.Tensor` or a NumPy array; this module does not import torch. Prefill maps
`DecoderInputs` to a `DecoderContext`, and each decoding step extends a `DecoderCache`. Each
optional conditioning signal is one field that groups its arrays, so a decoder reads only the
fields that it supports. `onnx_graphs/signatures.py` maps the arrays to ONNX names.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class OcrInputs[Array]:
    """The OCR words of a batch of images, padded to one word count."""

    thumbnails: Array
    """[images, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3], uint8."""
    layout_features: Array
    """[images, words, LAYOUT_FEATURE_COUNT], float32."""
    hashed_ids: Array
    """[images, words, HASHES_PER_WORD], int64."""
    variant_token_ids: Array
    """[images, words, VARIANT_COUNT], int64. Padding is -1."""


@dataclass(frozen=True)
class PromptInputs[Array]:
    """The prompt tokens before and after the image tokens, each [images, tokens], int64."""

    prefix_ids: Array
    suffix_ids: Array


def repeat_prompt(
    prompt: PromptInputs[Sequence[int]], image_count: int
) -> PromptInputs[NDArray[np.int64]]:
    """Return the arrays that give each of `image_count` images the same `prompt`."""
    return PromptInputs(
        *(np.tile(np.array(ids, np.int64), (image_count, 1)) for ids in vars(prompt).values())
    )


@dataclass(frozen=True)
class DecoderInputs[Array]:
    """Everything that a decoder is conditioned on."""

    features: Array
    """The vision encoder's output, [images, tokens, feature_size]."""
    ocr: OcrInputs[Array] | None = None
    prompt: PromptInputs[Array] | None = None
    column_hashes: Array | None = None
    """A compact model's input columns, [images, columns, HASHES_PER_CELL], int64."""

    @property
    def thumbnails(self) -> Array | None:
        return self.ocr.thumbnails if self.ocr else None


@dataclass(frozen=True)
class KeyValues[Array]:
    """One layer's attention keys and values, each [images, heads, tokens, head_size]."""

    keys: Array
    values: Array


@dataclass(frozen=True)
class OcrContext[Array]:
    """The encoded OCR words that the pointer-generator copies from."""

    embeddings: Array
    """[images, words, hidden_size]"""
    variant_token_ids: Array
    """As in `OcrInputs`."""


@dataclass(frozen=True)
class DecoderContext[Array]:
    """The result of prefill: constant during generation, and shared by an image's beams."""

    layers: list[KeyValues[Array]]
    """For cross-attention in the captioner; for the prompt in a language model. They are separate
    arrays because a stacked one would be split, and so copied, at every step."""
    prior_logits: Array | None = None
    """The lexical prior, [images, 2, vocab_size]."""
    ocr: OcrContext[Array] | None = None


@dataclass(frozen=True)
class DecoderCache[Array]:
    """The state of each beam, which grows by one position at each step."""

    key_values: Array
    """Self-attention cache, [layers, 2, images, heads, beams, length, head_size]."""
    ocr_matches: Array | None = None
    """[images, beams, length, words]: 1 where a generated token is a variant of an OCR word."""

    @classmethod
    def create_empty(
        cls, context: DecoderContext[Any], create_zeros: Callable[[tuple[int, ...]], Array]
    ) -> "DecoderCache[Array]":
        """Return a cache of length 0, with one beam for each image of `context`."""
        image_count, num_heads, _, head_size = context.layers[0].keys.shape
        key_values = create_zeros((len(context.layers), 2, image_count, num_heads, 1, 0, head_size))
        if context.ocr is None:
            return cls(key_values)
        return cls(key_values, create_zeros((image_count, 1, 0, context.ocr.embeddings.shape[1])))


def map_arrays(function: Callable[[Any], Any], state: Any) -> Any:
    """Return a copy of `state`, any dataclass above, with `function` applied to each array."""
    if isinstance(state, list):
        return [map_arrays(function, member) for member in state]
    if is_dataclass(type(state)):
        fields = {name: map_arrays(function, value) for name, value in vars(state).items()}
        return replace(state, **fields)
    return None if state is None else function(state)


def list_arrays(state: object) -> list[Any]:
    """Return the arrays that `map_arrays` would visit, in order."""
    arrays: list[Any] = []
    map_arrays(arrays.append, state)
    return arrays


def copy_arrays(destination: object, source: object) -> None:
    """Copy each tensor of `source` into the matching one of `destination`."""
    for target, tensor in zip(list_arrays(destination), list_arrays(source), strict=True):
        target.copy_(tensor)
