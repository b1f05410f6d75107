"""The text decoder: a pre-norm transformer with cross-attention to an image's tokens."""

import math
from collections.abc import Sequence
from typing import ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from cutline.models.config import CaptionerConfig
from cutline.models.decoder_state import KeyValues
from cutline.models.layers import (
    ByteDropout,
    FeedForward,
    ModuleWithStoredNames,
    create_module_list,
)
from cutline.models.static_cache import AttentionFunction, StaticCache


class DecoderBlock(nn.Module):
    """Self-attention, cross-attention and an MLP, in GPT-2's layout."""

    def __init__(self, config: CaptionerConfig, dropout: float) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.num_heads = config.num_heads
        self.dropout = ByteDropout(dropout)
        self.attention_norm = nn.LayerNorm(hidden_size, config.layer_norm_eps)
        self.qkv = nn.Linear(hidden_size, 3 * hidden_size)
        self.out = nn.Linear(hidden_size, hidden_size)
        self.cross_norm = nn.LayerNorm(hidden_size, config.layer_norm_eps)
        self.cross_query = nn.Linear(hidden_size, hidden_size)
        self.cross_key_value = nn.Linear(hidden_size, 2 * hidden_size)
        self.cross_out = nn.Linear(hidden_size, hidden_size)
        self.mlp_norm = nn.LayerNorm(hidden_size, config.layer_norm_eps)
        self.mlp = FeedForward(hidden_size, config.intermediate_size, config.activation)

    def forward(
        self,
        hidden_states: Tensor,
        mask: Tensor,
        cross_cache: KeyValues[Tensor],
        cross_bias: Tensor | None,
    ) -> Tensor:
        """Process whole captions. `mask` [images, 1, length, length] is for self-attention."""
        query, key, value = self._split_heads(self.qkv(self.attention_norm(hidden_states)), 3)
        attended = _compute_attention(query, key, value, mask)
        return self._apply_remaining_sublayers(hidden_states, attended, cross_cache, cross_bias)

    def decode_step(
        self,
        hidden_states: Tensor,
        key_values: Tensor,
        cross_cache: KeyValues[Tensor],
        cross_bias: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Process one token per beam; extend `key_values` [2, images, heads, beams, length, _]."""
        qkv = self._split_heads(self.qkv(self.attention_norm(hidden_states)), 3)[..., None, :]
        key_values = torch.cat([key_values, qkv[1:]], dim=-2)
        attended = _compute_attention(qkv[0], key_values[0], key_values[1])[..., 0, :]
        output = self._apply_remaining_sublayers(hidden_states, attended, cross_cache, cross_bias)
        return output, key_values

    def decode_in_place(
        self,
        hidden_states: Tensor,
        attend: AttentionFunction,
        cross_cache: KeyValues[Tensor],
        cross_bias: Tensor | None,
    ) -> Tensor:
        """Like `decode_step`, for a `StaticCache`."""
        attended = attend(*self._split_heads(self.qkv(self.attention_norm(hidden_states)), 3))
        return self._apply_remaining_sublayers(hidden_states, attended, cross_cache, cross_bias)

    def compute_cross_cache(self, tokens: Tensor) -> KeyValues[Tensor]:
        """Return the cross-attention keys and values of `tokens` [images, tokens, hidden_size]."""
        return KeyValues(*self._split_heads(self.cross_key_value(tokens), 2))

    def _apply_remaining_sublayers(
        self,
        hidden_states: Tensor,
        attended: Tensor,
        cross_cache: KeyValues[Tensor],
        cross_bias: Tensor | None,
    ) -> Tensor:
        """Add the self-attention result `attended`, then apply cross-attention and the MLP."""
        hidden_states = hidden_states + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        query = self._split_heads(self.cross_query(self.cross_norm(hidden_states)), 1)[0]
        attended = _compute_attention(query, cross_cache.keys, cross_cache.values, cross_bias)
        hidden_states = hidden_states + self.dropout(
            self.cross_out(attended.transpose(1, 2).flatten(2))
        )
        return cast(Tensor, hidden_states + self.dropout(self.mlp(self.mlp_norm(hidden_states))))

    def _split_heads(self, packed: Tensor, part_count: int) -> Tensor:
        """[images, length, parts * hidden_size] to [parts, images, heads, length, head_size]."""
        return torch.unflatten(packed, -1, (part_count, self.num_heads, -1)).permute(2, 0, 3, 1, 4)


class TextDecoder(ModuleWithStoredNames):
    """A decoder whose batch rows each hold all the captions, or all the beams, of one image.

    An image's cross-attention keys and values are therefore computed once and never copied.
    """

    stored_names: ClassVar = {
        "token_embeddings": "words",
        "position_embeddings": "positions",
        "lm_head": "head",
    }

    def __init__(self, config: CaptionerConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.token_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position_embeddings = nn.Embedding(config.max_positions, config.hidden_size)
        self.dropout = ByteDropout(dropout)
        self.blocks = create_module_list(
            DecoderBlock(config, dropout) for _ in range(config.num_layers)
        )
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.lm_head = (
            None if config.tie_embeddings else nn.Embedding(config.vocab_size, config.hidden_size)
        )
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    @property
    def output_embeddings(self) -> Tensor:
        return (self.lm_head or self.token_embeddings).weight

    def center_output_embeddings(self, dtype: torch.dtype) -> None:
        """Untie the output layer for inference in `dtype`, and subtract its mean row.

        The softmax is unchanged. GPT-2's logits lie near -100, where bfloat16 has steps of 0.5.
        """
        table = self.output_embeddings.detach()
        self.lm_head = nn.Embedding.from_pretrained((table - table.mean(0)).to(dtype))

    def forward(
        self,
        embeddings: Tensor,
        positions: Tensor,
        mask: Tensor,
        cross_caches: Sequence[KeyValues[Tensor]],
        cross_biases: Sequence[Tensor | None],
    ) -> Tensor:
        """Map `embeddings` to final hidden states, both [images, length, hidden_size]."""
        hidden_states = self.dropout(embeddings + self.position_embeddings(positions))
        for block, cross_cache, bias in zip(self.blocks, cross_caches, cross_biases, strict=True):
            hidden_states = block(hidden_states, mask[:, None], cross_cache, bias)
        return cast(Tensor, self.norm(hidden_states))

    def decode_step[Cache: (Tensor, StaticCache)](
        self,
        embeddings: Tensor,
        position: Tensor,
        key_values: Cache,
        cross_caches: Sequence[KeyValues[Tensor]],
        cross_biases: Sequence[Tensor | None],
    ) -> tuple[Tensor, Cache]:
        """Return final hidden states [images, beams, hidden_size] and the extended `key_values`."""
        if isinstance(key_values, StaticCache):
            hidden_states = embeddings + self.position_embeddings(key_values.position)
            functions = key_values.list_attention_functions()
            for block, attend, cross_cache, bias in zip(
                self.blocks, functions, cross_caches, cross_biases, strict=True
            ):
                hidden_states = block.decode_in_place(hidden_states, attend, cross_cache, bias)
            return self.norm(hidden_states), key_values
        hidden_states, layer_caches = embeddings + self.position_embeddings(position), []
        layers = zip(self.blocks, key_values.unbind(), cross_caches, cross_biases, strict=True)
        for block, layer_cache, cross_cache, bias in layers:
            hidden_states, extended = block.decode_step(
                hidden_states, layer_cache, cross_cache, bias
            )
            layer_caches.append(extended)
        return self.norm(hidden_states), torch.stack(layer_caches)


def _compute_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> Tensor:
    """A boolean `mask` selects the visible keys; a float `mask` is added to the scores."""
    if query.is_cuda and query.ndim == 4:
        return functional.scaled_dot_product_attention(query, key, value, mask)
    # At caption lengths, plain matrix products are faster than the CPU's fused kernel.
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    if mask is not None:
        scores = (
            scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        )
    return scores.softmax(-1) @ value
