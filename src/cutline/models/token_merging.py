"""Token merging (Bolya et al., 2023): average similar patches, so later layers process fewer."""

import torch
from torch import Tensor
from torch.nn import functional


def compute_cell_coverage(patches_per_side: int, grid_size: int, num_prefix_tokens: int) -> Tensor:
    """Return [tokens, cells]: the fraction of each patch in each grid cell. Rows sum to 1."""
    steps = torch.arange(patches_per_side * grid_size, device="cpu")
    overlap = (
        functional.one_hot(steps // grid_size).float().T
        @ functional.one_hot(steps // patches_per_side).float()
    )
    patch_rows = torch.kron(overlap / grid_size, overlap / grid_size)
    prefix_rows = patch_rows.new_full((num_prefix_tokens, grid_size**2), 1 / grid_size**2)
    return torch.cat([prefix_rows, patch_rows])


def merge_tokens(
    tokens: Tensor, coverage: Tensor, keys: Tensor, merge_count: int, num_prefix_tokens: int
) -> tuple[Tensor, Tensor]:
    """Merge `merge_count` even-indexed tokens, each into the odd-indexed one with the nearest key.

    `coverage` [batch, tokens, cells] counts the patches of each grid cell that a token contains.
    Prefix tokens (class and registers) are never merged. Returns the new tokens and coverage.
    """
    keys = functional.normalize(keys[:, num_prefix_tokens:], dim=-1)
    similarities, target_indices = (keys[:, ::2] @ keys[:, 1::2].mT).max(-1)  # [batch, even]
    order = similarities.argsort(dim=-1, descending=True)
    source_indices, kept_indices = order[:, :merge_count], order[:, merge_count:].sort(-1).values
    odd_indices = torch.arange(keys.shape[1] // 2, device=keys.device)
    # [batch, odd, merge_count]: 1 where a source merges into a target
    assignment = (target_indices.gather(1, source_indices)[:, None] == odd_indices[:, None]).to(
        tokens.dtype
    )
    rows = torch.arange(tokens.shape[0], device=keys.device)[:, None]

    def partition_tokens(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (
            values[rows, num_prefix_tokens + 2 * kept_indices],
            values[rows, num_prefix_tokens + 2 * source_indices],
            values[:, num_prefix_tokens + 1 :: 2],
        )

    kept_tokens, sources, targets = partition_tokens(tokens)
    kept_coverage, source_coverage, target_coverage = partition_tokens(coverage)
    merged_coverage = target_coverage + assignment @ source_coverage
    sizes = merged_coverage.sum(-1, keepdim=True)
    source_weights = assignment * source_coverage.sum(-1)[:, None] / sizes
    merged = targets * (target_coverage.sum(-1, keepdim=True) / sizes) + source_weights @ sources
    return (
        torch.cat([tokens[:, :num_prefix_tokens], kept_tokens, merged], dim=1),
        torch.cat([coverage[:, :num_prefix_tokens], kept_coverage, merged_coverage], dim=1),
    )
