"""A pointer-generator that copies OCR words into a caption (See et al., 2017; Gu et al., 2016).

A few thousand captions are too few to learn a monotonic alignment with the OCR text. The decoder
is therefore given alignment features for each OCR word, such as whether it follows the last
generated token and whether it has been generated already.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from cutline.models.config import CaptionerConfig
from cutline.models.decoder_state import OcrContext
from cutline.models.layers import ModuleWithStoredNames
from cutline.tokenization.copy_vocabulary import VARIANT_COUNT

_MAX_MATCH_LENGTH = 6
MATCH_HISTORY_LENGTH = _MAX_MATCH_LENGTH
_ALIGNMENT_FEATURE_COUNT = 8
_ATTENTION_BIAS_SCALE = 8.0  # lets the biases outweigh other scores within a few hundred steps
_PADDING_LOGIT = -1e4
_MIN_PROBABILITY = 1e-30


@dataclass(frozen=True)
class CopyAlignment:
    """The alignment of each caption token with the OCR words."""

    weights: Tensor
    """[images, length, words]: a distribution over the words that match the token, or zeros."""
    features: Tensor
    """[images, length, words, _ALIGNMENT_FEATURE_COUNT]"""


def match_variants(token_ids: Tensor, ocr: OcrContext[Tensor]) -> Tensor:
    """Return [images, length, words]: 1 where a token is a variant of an OCR word."""
    return (token_ids[:, :, None, None] == ocr.variant_token_ids[:, None]).float().amax(-1)


def compute_copy_alignment(matches: Tensor, distances: Tensor) -> CopyAlignment:
    """Align tokens with OCR words, preferring the longest contiguous match.

    `matches` is [..., history, words]. `distances` [..., length, history] is the number of
    positions from each history token to each token, and negative for tokens that are masked.
    """
    lagged = [(distances == lag).to(matches) @ matches for lag in range(_MAX_MATCH_LENGTH)]
    match_length = is_contiguous = lagged[0]
    for lag in range(1, _MAX_MATCH_LENGTH):
        is_contiguous = is_contiguous * _shift_right(lagged[lag], lag)
        match_length = match_length + is_contiguous
    weights = lagged[0] * (2 * match_length).exp()
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1)
    features = [
        _shift_right(lagged[0], 1),
        _shift_right(match_length, 1) / 3,
        _shift_right(weights, 1),
        _shift_right(lagged[1], 1),  # after an insertion
        _shift_right(lagged[1] * _shift_right(lagged[2], 1), 2),  # after a substitution
        _shift_right(weights, 2),  # after a deletion
        weights,
        ((distances >= 0).to(matches) @ matches).clamp(max=1),  # coverage
    ]
    return CopyAlignment(weights.flatten(1, -2), torch.stack(features, -1).flatten(1, -3))


def fold_match_history(matches: Tensor) -> Tensor:
    """Shorten `matches` [images, beams, history, words] by adding its two oldest entries.

    This keeps a history at `MATCH_HISTORY_LENGTH`: older tokens matter only to the coverage.
    """
    return torch.cat([matches[:, :, :2].sum(2, keepdim=True), matches[:, :, 2:]], 2)


class PointerGenerator(ModuleWithStoredNames):
    """One softmax over the vocabulary and the OCR words, then a second over a word's variants."""

    stored_names: ClassVar = {
        "copy_embedding": "copied",
        "attention_bias_weights": "attention",
        "input_projection": "recall",
        "alignment_gate": "trust",
        "state_variant_head": "form_wanted",
        "word_variant_head": "form_needed",
    }

    def __init__(self, config: CaptionerConfig) -> None:
        super().__init__()
        hidden_size, self.num_heads = config.hidden_size, config.num_heads
        self.copy_embedding = nn.Parameter(torch.randn(hidden_size) * 0.02)
        self.input_projection = nn.Linear(hidden_size, hidden_size, bias=False)
        self.query = nn.Linear(hidden_size, hidden_size)
        self.alignment_gate = nn.Linear(hidden_size, _ALIGNMENT_FEATURE_COUNT)
        self.state_variant_head = nn.Linear(hidden_size, VARIANT_COUNT)
        self.word_variant_head = nn.Linear(hidden_size, VARIANT_COUNT)
        bias_weights = torch.zeros(config.num_layers, config.num_heads, _ALIGNMENT_FEATURE_COUNT)
        bias_weights[:, 0, 2] = 0.6  # the first head starts by attending to the next word
        bias_weights[:, 1:, -1] = -0.2  # the other heads, to the words not yet generated
        self.attention_bias_weights = nn.Parameter(bias_weights)
        nn.init.normal_(self.input_projection.weight, std=0.02 * hidden_size**-0.5)
        nn.init.zeros_(self.alignment_gate.weight)
        nn.init.zeros_(self.alignment_gate.bias)

    def embed_tokens(
        self, embeddings: Tensor, is_copy: Tensor, alignment: CopyAlignment, ocr: OcrContext[Tensor]
    ) -> Tensor:
        """Add the aligned OCR word to each token embedding. All copy ids share one embedding."""
        aligned: Tensor = self.input_projection(alignment.weights @ ocr.embeddings)
        return torch.where(is_copy[..., None], self.copy_embedding, embeddings) + aligned

    def compute_attention_biases(
        self, alignment: CopyAlignment, ocr: OcrContext[Tensor], num_visual_tokens: int
    ) -> list[Tensor]:
        """Return each layer's cross-attention bias, [images, heads, length, visual + OCR]."""
        weights = _ATTENTION_BIAS_SCALE * self.attention_bias_weights.flatten(0, 1).T
        biases = (alignment.features @ weights).permute(0, 3, 1, 2)
        biases = biases + _compute_padding_bias(ocr)[:, None]
        return list(functional.pad(biases, (num_visual_tokens, 0)).split(self.num_heads, 1))

    def forward(
        self,
        logits: Tensor,
        hidden_states: Tensor,
        alignment: CopyAlignment,
        ocr: OcrContext[Tensor],
    ) -> Tensor:
        """Return log-probabilities over the vocabulary and the copy ids, summing equal strings."""
        generated, copied = self.compute_probabilities(logits, hidden_states, alignment, ocr)
        copied = copied.flatten(2)
        token_ids = ocr.variant_token_ids.clamp(min=0).flatten(1)[:, None].expand_as(copied)
        padded = torch.cat([generated, torch.zeros_like(copied)], -1)
        return (padded.scatter_add(2, token_ids, copied) + _MIN_PROBABILITY).log()

    def compute_probabilities(
        self,
        logits: Tensor,
        hidden_states: Tensor,
        alignment: CopyAlignment,
        ocr: OcrContext[Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Return probabilities to generate [..., vocab_size] and to copy [..., words, variants]."""
        words, vocab_size = ocr.embeddings, logits.shape[-1]
        copy_logits = self.query(hidden_states) @ words.mT * words.shape[-1] ** -0.5
        gates = self.alignment_gate(hidden_states)[:, :, None]
        copy_logits = copy_logits + (alignment.features * gates).sum(-1)
        joint_logits = torch.cat([logits, copy_logits + _compute_padding_bias(ocr)], -1)
        probabilities = joint_logits.float().softmax(-1)
        variant_logits = (
            self.state_variant_head(hidden_states)[:, :, None]
            + self.word_variant_head(words)[:, None]
        )
        return (
            probabilities[..., :vocab_size],
            probabilities[..., vocab_size:, None] * variant_logits.float().softmax(-1),
        )


def _compute_padding_bias(ocr: OcrContext[Tensor]) -> Tensor:
    return (ocr.variant_token_ids[:, None, :, 0] < 0) * _PADDING_LOGIT


def _shift_right(values: Tensor, offset: int) -> Tensor:
    """Shift the last axis by `offset` words, padding with zeros."""
    return functional.pad(values, (offset, 0))[..., :-offset]
