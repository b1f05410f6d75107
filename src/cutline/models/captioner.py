"""The compact captioner: projector, text decoder, lexical prior and OCR pointer-generator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from cutline.models.color_sampler import ColorSampler
from cutline.models.column_encoder import ColumnEncoder
from cutline.models.concept_erasure import ConceptEraser
from cutline.models.config import NO_NOISE, CaptionerConfig, NoiseConfig
from cutline.models.decoder_state import (
    DecoderCache,
    DecoderContext,
    DecoderInputs,
    OcrContext,
    map_arrays,
)
from cutline.models.layers import ModuleWithStoredNames, create_packed_mask, lookup_embeddings
from cutline.models.lexical_prior import LexicalPrior
from cutline.models.ocr_encoder import OcrEncoder
from cutline.models.pointer_generator import (
    CopyAlignment,
    PointerGenerator,
    compute_copy_alignment,
    match_variants,
)
from cutline.models.projector import LinearProjector, Projector
from cutline.models.text_decoder import TextDecoder

_BAG_OF_WORDS_PRIOR_WEIGHT = 0.7


@dataclass(frozen=True)
class EncodedImages:
    """The result of `Captioner.encode_images`."""

    visual_tokens: Tensor
    """[images, visual tokens, hidden_size], with the summary token first."""
    context: DecoderContext[Tensor]

    def select(self, image_indices: Tensor) -> "EncodedImages":
        return cast(
            EncodedImages, map_arrays(lambda rows: rows.index_select(0, image_indices), self)
        )


class Captioner(ModuleWithStoredNames):
    """Maps vision encoder features, and optionally OCR words, to caption token scores."""

    stored_names: ClassVar = {
        "projector": "bridge",
        "lexical_prior": "hints",
        "output_bias": "bias",
        "bag_of_words_head": "gist",
        "concept_eraser": "eraser",
        "color_sampler": "spots",
        "ocr_encoder": "printed",
        "pointer_generator": "copier",
    }

    def __init__(self, config: CaptionerConfig, noise: NoiseConfig = NO_NOISE) -> None:
        super().__init__()
        self.config = config
        hidden_size, vocab_size = config.hidden_size, config.vocab_size
        self.projector = (
            LinearProjector(config)
            if config.projector_type == "linear"
            else Projector(config, noise)
        )
        self.decoder = TextDecoder(config, noise.dropout)
        self.lexical_prior = (
            LexicalPrior(vocab_size, config.feature_size, hidden_size)
            if config.use_lexical_prior
            else None
        )
        self.output_bias = nn.Parameter(torch.zeros(vocab_size)) if config.use_word_priors else None
        self.bag_of_words_head = (
            nn.Linear(hidden_size, hidden_size) if config.use_word_priors else nn.Identity()
        )
        self.concept_eraser = (
            ConceptEraser(config.num_visual_tokens, hidden_size)
            if config.use_concept_erasure
            else None
        )
        if config.num_ocr_layers:
            self.color_sampler = ColorSampler(hidden_size)
            self.ocr_encoder = OcrEncoder(config, noise)
            self.pointer_generator = PointerGenerator(config)
        if config.num_columns:
            self.column_encoder = ColumnEncoder(config, has_dropout=noise != NO_NOISE)

    def project_images(self, features: Tensor, thumbnails: Tensor | None = None) -> Tensor:
        """Return the visual tokens, [images, tokens, hidden_size]. OCR models need `thumbnails`."""
        tokens: Tensor = self.projector(features)
        if thumbnails is not None:
            tokens = functional.layer_norm(
                tokens + self.color_sampler(thumbnails)[:, None], tokens.shape[-1:]
            )
        return tokens if self.concept_eraser is None else self.concept_eraser(tokens)

    def freeze_visual_path(self) -> None:
        """Freeze every parameter that `project_images` uses."""
        self.projector.requires_grad_(False)
        if self.config.num_ocr_layers:
            self.color_sampler.requires_grad_(False)

    def encode_images(self, inputs: DecoderInputs[Tensor]) -> EncodedImages:
        tokens = visual_tokens = self.project_images(inputs.features, inputs.thumbnails)
        # The ONNX signature always has prior logits, so a model without a prior has a placeholder.
        prior_logits = (
            torch.zeros_like(tokens[:, :1, :1])
            if self.lexical_prior is None
            else self.lexical_prior(inputs.features)
        )
        if inputs.column_hashes is not None:
            tokens = torch.cat([tokens, self.column_encoder(inputs.column_hashes)], 1)
        ocr = None
        if inputs.ocr:
            ocr = OcrContext(self.ocr_encoder(inputs.ocr), inputs.ocr.variant_token_ids)
            tokens = torch.cat([tokens, ocr.embeddings], 1)
        layers = [block.compute_cross_cache(tokens) for block in self.decoder.blocks]
        return EncodedImages(visual_tokens, DecoderContext(layers, prior_logits, ocr))

    def forward(
        self, encoded: EncodedImages, token_ids: Tensor, positions: Tensor, visible_until: Tensor
    ) -> Tensor:
        """Return next-token logits with teacher forcing, [images, length, vocab_size + copy ids].

        A row packs several captions of one image. The token at index `i` is visible from the
        indices `i` to `visible_until[i] - 1`. The three token arguments are [images, length].
        """
        context, alignment = encoded.context, None
        mask = create_packed_mask(visible_until)
        if context.ocr:
            distances = torch.where(mask, positions[..., None] - positions[:, None], -1)
            alignment = compute_copy_alignment(match_variants(token_ids, context.ocr), distances)
        embeddings, table = lookup_embeddings(
            self.decoder.token_embeddings.weight, self._clamp_copy_ids(token_ids)
        )
        embeddings, cross_biases = self._apply_alignment(
            embeddings, token_ids, alignment, context.ocr, encoded.visual_tokens.shape[1]
        )
        hidden_states = self.decoder(embeddings, positions, mask, context.layers, cross_biases)
        table = table if self.config.tie_embeddings else self.decoder.output_embeddings
        logits = self._compute_logits(hidden_states, context.prior_logits, table)
        if alignment:
            logits = self.pointer_generator(logits, hidden_states, alignment, context.ocr)
        return logits

    def compute_bag_of_words_logits(self, encoded: EncodedImages) -> Tensor:
        """Return logits for the tokens of an image's captions in any order, [images, vocab]."""
        summary = self.bag_of_words_head(encoded.visual_tokens[:, 0])
        logits = functional.linear(summary, self.decoder.output_embeddings, self.output_bias)
        assert encoded.context.prior_logits is not None
        return logits + _BAG_OF_WORDS_PRIOR_WEIGHT * encoded.context.prior_logits[:, 0]

    def prefill_cache(self, inputs: DecoderInputs[Tensor]) -> DecoderContext[Tensor]:
        return self.encode_images(inputs).context

    def decode_step(
        self,
        token_ids: Tensor,
        position: Tensor,
        context: DecoderContext[Tensor],
        cache: DecoderCache[Tensor],
    ) -> tuple[Tensor, DecoderCache[Tensor]]:
        """See `StepwiseDecoder.decode_step`."""
        alignment, matches = None, cache.ocr_matches
        if context.ocr and matches is not None:
            matches = torch.cat([matches, match_variants(token_ids, context.ocr)[:, :, None]], 2)
            distances = position - torch.arange(matches.shape[2], device=token_ids.device)
            alignment = compute_copy_alignment(matches, distances[None])
        embeddings = self.decoder.token_embeddings(self._clamp_copy_ids(token_ids))
        embeddings, cross_biases = self._apply_alignment(
            embeddings, token_ids, alignment, context.ocr, self.config.num_visual_tokens
        )
        hidden_states, key_values = self.decoder.decode_step(
            embeddings, position, cache.key_values, context.layers, cross_biases
        )
        logits = self._compute_logits(
            hidden_states, context.prior_logits, self.decoder.output_embeddings
        ).float()
        log_probabilities = (
            self.pointer_generator(logits, hidden_states, alignment, context.ocr)
            if alignment
            else logits.log_softmax(-1)
        )
        return log_probabilities, DecoderCache(key_values, matches)

    def _clamp_copy_ids(self, token_ids: Tensor) -> Tensor:
        """Copy ids lie beyond the embedding table; `_apply_alignment` replaces their rows."""
        return (
            token_ids.clamp(max=self.config.vocab_size - 1)
            if self.config.num_ocr_layers
            else token_ids
        )

    def _apply_alignment(
        self,
        embeddings: Tensor,
        token_ids: Tensor,
        alignment: CopyAlignment | None,
        ocr: OcrContext[Tensor] | None,
        num_visual_tokens: int,
    ) -> tuple[Tensor, Sequence[Tensor | None]]:
        """Return the decoder's input embeddings and each layer's cross-attention bias."""
        if alignment is None or ocr is None:
            return embeddings, [None] * self.config.num_layers
        is_copy = token_ids >= self.config.vocab_size
        ocr_offset = num_visual_tokens + (self.config.num_columns or 0)
        return (
            self.pointer_generator.embed_tokens(embeddings, is_copy, alignment, ocr),
            self.pointer_generator.compute_attention_biases(alignment, ocr, ocr_offset),
        )

    def _compute_logits(
        self, hidden_states: Tensor, prior_logits: Tensor | None, table: Tensor
    ) -> Tensor:
        if self.lexical_prior is None or prior_logits is None or self.output_bias is None:
            return functional.linear(hidden_states, table, self.output_bias)
        # The bias is a third row of the prior with a gate of 1: two fewer passes over the logits.
        bias = self.output_bias.expand_as(prior_logits[:, :1]).to(prior_logits)
        rows = torch.cat([prior_logits, bias], dim=1)
        gates = functional.pad(self.lexical_prior.gate(hidden_states), (0, 1), value=1.0)
        return functional.linear(hidden_states, table) + gates @ rows
