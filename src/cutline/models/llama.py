"""A Llama decoder that continues a prompt containing image tokens."""

import math
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from cutline.models.decoder_state import DecoderCache, DecoderContext, DecoderInputs, KeyValues
from cutline.models.layers import FeedForward, create_module_list, create_packed_mask
from cutline.models.static_cache import AttentionFunction, StaticCache

type BlockOutputs = tuple[Tensor, Tensor, Tensor]
"""Hidden states, keys and values."""


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    intermediate_size: int
    rms_norm_eps: float
    rope_theta: float


class LlamaBlock(nn.Module):
    """One layer. `forward` and `decode_step` take and return only tensors, for tracing."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.attention_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        qkv_size = (config.num_heads + 2 * config.num_kv_heads) * config.head_size
        self.qkv = nn.Linear(config.hidden_size, qkv_size, bias=False)
        self.out = nn.Linear(config.num_heads * config.head_size, config.hidden_size, bias=False)
        self.mlp_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = FeedForward(config.hidden_size, config.intermediate_size, "swiglu", bias=False)

    def forward(
        self, hidden_states: Tensor, cos: Tensor, sin: Tensor, bias: Tensor, *prompt: Tensor
    ) -> BlockOutputs:
        """Process a sequence that follows the keys and values in `prompt`, if there are any."""
        weights, keys, values = self.compute_attention(hidden_states, cos, sin, bias, *prompt)
        return self._apply_mlp(hidden_states, _multiply_grouped(weights, values)), keys, values

    def compute_attention(
        self, hidden_states: Tensor, cos: Tensor, sin: Tensor, bias: Tensor, *prompt: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weights [images, kv_heads, length, group, keys], the keys and the values."""
        query, keys, values = self._project_qkv(hidden_states, cos, sin)
        if prompt:
            keys, values = torch.cat([prompt[0], keys], 2), torch.cat([prompt[1], values], 2)
        return (_multiply_grouped(query, keys.mT) + bias).softmax(-1), keys, values

    def decode_step(
        self,
        hidden_states: Tensor,
        cos: Tensor,
        sin: Tensor,
        prompt_keys: Tensor,
        prompt_values: Tensor,
        cached_keys: Tensor,
        cached_values: Tensor,
    ) -> BlockOutputs:
        """Process one token for each beam, [images, beams, hidden_size], and extend the cache."""
        query, key, value = self._project_qkv(hidden_states, cos, sin)
        keys = torch.cat([cached_keys, key[..., None, :]], -2)
        values = torch.cat([cached_values, value[..., None, :]], -2)
        scores = torch.cat([_multiply_grouped(query, prompt_keys.mT), query @ keys.mT], dim=-1)
        weights, prompt_length = scores.softmax(-1), prompt_keys.shape[2]
        attended = _multiply_grouped(weights[..., :prompt_length], prompt_values)
        attended = attended + weights[..., prompt_length:] @ values
        return self._apply_mlp(hidden_states, attended), keys, values

    def decode_in_place(
        self, hidden_states: Tensor, cos: Tensor, sin: Tensor, attend: AttentionFunction
    ) -> Tensor:
        """Like `decode_step`, for a `StaticCache` that holds the prompt."""
        query, key, value = self._project_qkv(hidden_states, cos, sin)
        attended = attend(query.flatten(2, 3), key, value)
        return self._apply_mlp(hidden_states, torch.unflatten(attended, 2, query.shape[2:4]))

    def _project_qkv(
        self, hidden_states: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries are [images, kv_heads, length, group, head_size]; keys, values have no group."""
        num_heads, num_kv_heads = self.config.num_heads, self.config.num_kv_heads
        qkv = self.qkv(self.attention_norm(hidden_states))
        qkv = qkv.unflatten(-1, (-1, self.config.head_size))
        query_key, value = qkv.split([num_heads + num_kv_heads, num_kv_heads], dim=2)
        rotated = query_key * cos + torch.cat(query_key.chunk(2, dim=-1)[::-1], dim=-1) * sin
        query, key = rotated.split([num_heads, num_kv_heads], dim=2)
        query = query.unflatten(2, (num_kv_heads, -1)) / math.sqrt(self.config.head_size)
        return query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)

    def _apply_mlp(self, hidden_states: Tensor, attended: Tensor) -> Tensor:
        """Add the attention result `attended`, then apply the MLP."""
        hidden_states = hidden_states + self.out(attended.transpose(1, 2).flatten(2))
        return cast(Tensor, hidden_states + self.mlp(self.mlp_norm(hidden_states)))


class Llama(nn.Module):
    """A `StepwiseDecoder`. An image's beams share one copy of the prompt's keys and values."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.token_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = create_module_list(LlamaBlock(config) for _ in range(config.num_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        exponents = torch.arange(0, config.head_size, 2, device="cpu") / config.head_size
        self.inverse_frequencies = nn.Buffer(1 / config.rope_theta**exponents, persistent=False)

    def prefill_cache(self, inputs: DecoderInputs[Tensor]) -> DecoderContext[Tensor]:
        assert inputs.prompt is not None
        prefix = self.token_embeddings(inputs.prompt.prefix_ids)
        suffix = self.token_embeddings(inputs.prompt.suffix_ids)
        hidden_states = torch.cat([prefix, inputs.features.to(prefix), suffix], dim=1)
        positions = torch.arange(hidden_states.shape[1], device=hidden_states.device)
        causal_bias = torch.where(positions[:, None, None] < positions, -torch.inf, 0.0)
        (cos, sin), layers = self._compute_rotary_embedding(positions), []
        for block in self.blocks:
            hidden_states, keys, values = block(hidden_states, cos, sin, causal_bias)
            layers.append(KeyValues(keys, values))
        return DecoderContext(layers)

    def forward(
        self,
        context: DecoderContext[Tensor],
        token_ids: Tensor,
        positions: Tensor,
        visible_until: Tensor,
    ) -> Tensor:
        """Return next-token logits for packed captions, as `Captioner.forward` does."""
        prompt_length = context.layers[0].keys.shape[2]
        bias = torch.where(create_packed_mask(visible_until), 0.0, -torch.inf)
        bias = nn.functional.pad(bias, (prompt_length, 0))[:, None, :, None]
        hidden_states = self.token_embeddings(token_ids)
        cos, sin = self._compute_rotary_embedding(positions + prompt_length)
        for block, prompt in zip(self.blocks, context.layers, strict=True):
            hidden_states = block(hidden_states, cos, sin, bias, prompt.keys, prompt.values)[0]
        return cast(Tensor, self.lm_head(self.norm(hidden_states)))

    def decode_step(
        self,
        token_ids: Tensor,
        position: Tensor,
        context: DecoderContext[Tensor],
        cache: DecoderCache[Any],
    ) -> tuple[Tensor, DecoderCache[Tensor]]:
        hidden_states, extended = self.token_embeddings(token_ids), []
        prompt_length = context.layers[0].keys.shape[2]
        if isinstance(static_cache := cache.key_values, StaticCache):
            cos, sin = self._compute_rotary_embedding(static_cache.position + prompt_length)
            group_size = self.config.num_heads // self.config.num_kv_heads
            functions = static_cache.list_attention_functions(group_size, scale=1.0)
            for block, attend in zip(self.blocks, functions, strict=True):
                hidden_states = block.decode_in_place(hidden_states, cos, sin, attend)
            return self.lm_head(self.norm(hidden_states)).float().log_softmax(-1), cache
        cos, sin = self._compute_rotary_embedding(position + prompt_length)
        cached = cache.key_values.flatten(0, 1).unbind()
        for layer, (block, prompt) in enumerate(zip(self.blocks, context.layers, strict=True)):
            hidden_states, *key_values = block.decode_step(
                hidden_states, cos, sin, prompt.keys, prompt.values, *cached[2 * layer :][:2]
            )
            extended += key_values
        logits = self.lm_head(self.norm(hidden_states)).float()
        stacked = torch.stack(extended).unflatten(0, (len(self.blocks), 2))
        return logits.log_softmax(-1), DecoderCache(stacked)

    def _compute_rotary_embedding(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return cosines and signed sines, each [*positions.shape, 1, head_size]."""
        angles = positions[..., None, None] * self.inverse_frequencies
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _multiply_grouped(grouped: Tensor, shared: Tensor) -> Tensor:
    """[images, kv_heads, length, group, n] @ [images, kv_heads, n, m], without copying `shared`."""
    return torch.unflatten(grouped.flatten(2, 3) @ shared, 2, grouped.shape[2:4])
