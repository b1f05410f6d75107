"""One vision transformer that runs ViT, SigLIP or DINOv2 weights, with token merging."""

from collections.abc import Sequence
from typing import ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from cutline.models.config import VisionConfig
from cutline.models.layers import FeedForward, ModuleWithStoredNames, create_module_list
from cutline.models.token_merging import compute_cell_coverage, merge_tokens


class EncoderBlock(nn.Module):
    """A pre-norm transformer block that merges `merge_count` tokens before its MLP."""

    def __init__(self, config: VisionConfig, merge_count: int = 0) -> None:
        super().__init__()
        self.config, self.merge_count = config, merge_count
        self.attention_norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.out = nn.Linear(config.hidden_size, config.hidden_size)
        self.mlp_norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.mlp = FeedForward(config.hidden_size, config.intermediate_size, config.activation)

    def forward(
        self, tokens: Tensor, coverage: Tensor, use_size_bias: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the new `tokens` and `coverage` (see `merge_tokens`)."""
        query, key, value = self.project_qkv(tokens)
        # The fastest attention kernels accept no bias.
        bias = _compute_size_bias(coverage) if use_size_bias else None
        attended = functional.scaled_dot_product_attention(query, key, value, bias)
        tokens = tokens + self.out(attended.transpose(1, 2).flatten(2))
        if self.merge_count:
            tokens, coverage = merge_tokens(
                tokens, coverage, key.mean(1), self.merge_count, self.config.num_prefix_tokens
            )
        return tokens + self.mlp(self.mlp_norm(tokens)), coverage

    def project_qkv(self, tokens: Tensor) -> list[Tensor]:
        """Return queries, keys and values, each [batch, heads, tokens, head_size]."""
        qkv = self.qkv(self.attention_norm(tokens)).unflatten(-1, (3, self.config.num_heads, -1))
        return [projection.transpose(1, 2) for projection in qkv.unbind(2)]


class AttentionPool(nn.Module):
    """SigLIP's pooling head: one learned query that attends to the patches."""

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.num_heads = config.num_heads
        self.probe = nn.Parameter(torch.zeros(1, 1, config.hidden_size))
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.out = nn.Linear(config.hidden_size, config.hidden_size)
        self.mlp_norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.mlp = FeedForward(config.hidden_size, config.intermediate_size, config.activation)

    def forward(self, tokens: Tensor, coverage: Tensor) -> Tensor:
        # With one query, projecting the query and the result is cheaper than projecting all tokens.
        query_weight, key_weight, value_weight = self.qkv.weight.unflatten(
            0, (3, self.num_heads, -1)
        )
        query_bias, _, value_bias = self.qkv.bias.unflatten(0, (3, self.num_heads, -1))
        query = (query_weight * self.probe).sum(-1) + query_bias  # [heads, head_size]
        directions = (key_weight * query[..., None]).sum(1) * query.shape[-1] ** -0.5
        weights = (directions @ tokens.mT + _compute_size_bias(coverage)[:, 0]).softmax(-1)
        attended = (weights @ tokens)[:, :, None] @ value_weight.mT  # [batch, heads, 1, head_size]
        pooled = self.out((attended[:, :, 0] + value_bias).flatten(1))[:, None]
        return cast(Tensor, pooled + self.mlp(self.mlp_norm(pooled)))


class VisionEncoder(ModuleWithStoredNames):
    """Maps uint8 pixels [batch, size, size, 3] to features [batch, 1 + grid_size², hidden_size].

    The first token is the image summary. The rest are the means of the grid cells, row by row.
    """

    stored_names: ClassVar = {
        "patch_embedding": "embed",
        "position_embeddings": "positions",
        "prefix_tokens": "prefix",
    }

    def __init__(self, config: VisionConfig, grid_size: int, merges: Sequence[int] = ()) -> None:
        super().__init__()
        self.config, self.grid_size = config, grid_size
        patch_count, hidden_size = config.patches_per_side**2, config.hidden_size
        self.pixel_mean = nn.Buffer(torch.zeros(3))
        self.pixel_std = nn.Buffer(torch.ones(3))
        self.coverage = nn.Buffer(
            compute_cell_coverage(config.patches_per_side, grid_size, config.num_prefix_tokens),
            persistent=False,
        )
        self.patch_embedding = nn.Linear(config.patch_size**2 * 3, hidden_size)
        self.position_embeddings = nn.Parameter(torch.zeros(1, patch_count, hidden_size))
        self.prefix_tokens = nn.Parameter(torch.zeros(1, config.num_prefix_tokens, hidden_size))
        self.blocks = create_module_list(
            EncoderBlock(config, merge_count)
            for merge_count in _limit_merge_counts(merges, config.num_layers, patch_count)
        )
        self.norm = nn.LayerNorm(hidden_size, eps=config.layer_norm_eps)
        self.pool = None if config.num_prefix_tokens else AttentionPool(config)

    def forward(self, pixels: Tensor) -> Tensor:
        return self._pool_tokens(*self._run_blocks(self.blocks, *self._embed_patches(pixels)))

    def run_frozen_layers(self, pixels: Tensor, top_layers: int) -> Tensor:
        """Run all but the last `top_layers`. Return [batch, tokens, hidden_size + cells]."""
        frozen_blocks = self.blocks[:-top_layers]
        return torch.cat(self._run_blocks(frozen_blocks, *self._embed_patches(pixels)), -1)

    def run_top_layers(self, activations: Tensor, top_layers: int) -> Tensor:
        """Compute the features from the `activations` that `run_frozen_layers` returned."""
        hidden_size = self.config.hidden_size
        tokens, coverage = activations[..., :hidden_size], activations[..., hidden_size:]
        return self._pool_tokens(*self._run_blocks(self.blocks[-top_layers:], tokens, coverage))

    def unfreeze(self, top_layers: int | None) -> None:
        """Train the last `top_layers` and the pooling head, or every parameter if it is None."""
        self.requires_grad_(top_layers is None)
        if top_layers:
            for module in filter(None, (*self.blocks[-top_layers:], self.norm, self.pool)):
                module.requires_grad_(True)

    def _embed_patches(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        batch_size, patch_size = pixels.shape[0], self.config.patch_size
        area = patch_size**2
        rows = pixels.reshape(
            batch_size, -1, patch_size, self.config.patches_per_side, patch_size * 3
        )
        patches = rows.transpose(2, 3).reshape(batch_size, -1, area * 3).float()
        patches = (patches - self.pixel_mean.repeat(area)) / self.pixel_std.repeat(area)
        tokens = self.patch_embedding(patches) + self.position_embeddings
        if self.config.num_prefix_tokens:
            tokens = torch.cat([self.prefix_tokens.expand(batch_size, -1, -1), tokens], dim=1)
        return tokens, self.coverage.expand(batch_size, -1, -1)

    def _run_blocks(
        self, blocks: Sequence[EncoderBlock], tokens: Tensor, coverage: Tensor
    ) -> tuple[Tensor, Tensor]:
        for block in blocks:
            tokens, coverage = block(tokens, coverage, tokens.shape[1] < len(self.coverage))
        return tokens, coverage

    def _pool_tokens(self, tokens: Tensor, coverage: Tensor) -> Tensor:
        tokens, prefix_count = self.norm(tokens), self.config.num_prefix_tokens
        summary = tokens[:, :1] if self.pool is None else self.pool(tokens, coverage)
        weights = coverage[:, prefix_count:].mT  # [batch, cells, tokens]
        cell_means = weights / weights.sum(-1, keepdim=True) @ tokens[:, prefix_count:]
        return torch.cat([summary, cell_means], 1)


class VisionTower(VisionEncoder):
    """A vision encoder with pixel shuffle: `scale_factor`² patches become one image token."""

    def __init__(self, config: VisionConfig, scale_factor: int, output_size: int) -> None:
        super().__init__(config, grid_size=1)
        self.pool, self.scale_factor = None, scale_factor
        self.tokens_per_side = config.patches_per_side // scale_factor
        self.projection = nn.Linear(config.hidden_size * scale_factor**2, output_size, bias=False)

    def _pool_tokens(self, tokens: Tensor, coverage: Tensor) -> Tensor:
        size, factor = self.tokens_per_side, self.scale_factor
        rows = self.norm(tokens).reshape(-1, size, factor, size, factor * self.config.hidden_size)
        return cast(Tensor, self.projection(rows.transpose(2, 3).flatten(3).flatten(1, 2)))


def _compute_size_bias(coverage: Tensor) -> Tensor:
    """Proportional attention: weight each merged token by the number of patches in it."""
    return coverage.sum(-1).log()[:, None, None]


def _limit_merge_counts(merges: Sequence[int], num_layers: int, patch_count: int) -> list[int]:
    """Return one count per layer, limited to the half of the remaining tokens that can merge."""
    merge_counts = []
    for requested in [*merges, *[0] * num_layers][:num_layers]:
        merge_counts.append(min(requested, (patch_count - 1) // 2))
        patch_count -= merge_counts[-1]
    return merge_counts
