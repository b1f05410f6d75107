"""The OCR encoder, which maps an image's OCR words to tokens for cross-attention."""

from typing import ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from cutline.models.config import (
    HASH_BUCKET_COUNT,
    LAYOUT_FEATURE_COUNT,
    CaptionerConfig,
    NoiseConfig,
    VisionConfig,
)
from cutline.models.decoder_state import OcrInputs
from cutline.models.layers import ByteDropout, ModuleWithStoredNames, create_module_list
from cutline.models.vision_encoder import EncoderBlock
from cutline.tokenization.copy_vocabulary import VARIANT_COUNT

_PADDING_WEIGHT = 1e-30  # above 0, so that attention is defined for an image with no text


class OcrEncoder(ModuleWithStoredNames):
    """Layout and hash embeddings, a convolution over three words, then transformer blocks."""

    stored_names: ClassVar = {
        "layout_projection": "traits",
        "hash_embeddings": "marks",
        "convolution": "neighbours",
    }

    def __init__(self, config: CaptionerConfig, noise: NoiseConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.vocab_size, self.word_dropout = config.vocab_size, noise.word_dropout
        self.layout_projection = nn.Linear(LAYOUT_FEATURE_COUNT + VARIANT_COUNT // 2, hidden_size)
        self.hash_embeddings = nn.Embedding(HASH_BUCKET_COUNT, hidden_size)
        nn.init.normal_(self.hash_embeddings.weight, std=0.02)
        self.dropout = ByteDropout(noise.dropout)
        self.convolution = nn.Linear(3 * hidden_size, hidden_size)
        block_config = VisionConfig(
            hidden_size=hidden_size,
            num_layers=config.num_ocr_layers,
            num_heads=config.num_heads,
            intermediate_size=2 * hidden_size,
            patch_size=0,
            image_size=0,
            layer_norm_eps=config.layer_norm_eps,
            activation="gelu",
            num_prefix_tokens=0,
        )
        self.blocks = create_module_list(
            EncoderBlock(block_config) for _ in range(config.num_ocr_layers)
        )
        self.norm = nn.LayerNorm(hidden_size)

    def forward(self, ocr: OcrInputs[Tensor]) -> Tensor:
        """Return one token for each word, [images, words, hidden_size]."""
        is_word = ocr.variant_token_ids[..., :1] >= 0
        is_in_vocabulary = ocr.variant_token_ids[..., : VARIANT_COUNT // 2] < self.vocab_size
        hashed = self.hash_embeddings(ocr.hashed_ids).sum(-2) * 4
        if self.training:
            hashed = hashed * (torch.rand_like(hashed[..., :1]) >= self.word_dropout)
        layout = torch.cat([ocr.layout_features, is_in_vocabulary.to(ocr.layout_features)], -1)
        tokens = (self.layout_projection(layout) + hashed) * is_word
        padded = functional.pad(functional.gelu(tokens), (0, 0, 1, 1))
        windows = torch.cat([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], -1)
        tokens = tokens + self.convolution(self.dropout(windows))
        key_weights = is_word.float().clamp(min=_PADDING_WEIGHT)
        for block in self.blocks:
            tokens, _ = block(tokens, key_weights, use_size_bias=True)
        return cast(Tensor, self.norm(tokens))
