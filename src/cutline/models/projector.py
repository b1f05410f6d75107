"""Projectors, which map vision encoder features to the decoder's visual tokens."""

import math
from typing import ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from cutline.models.config import CaptionerConfig, NoiseConfig
from cutline.models.layers import ByteDropout, ModuleWithStoredNames
from cutline.models.token_merging import compute_cell_coverage


class LinearProjector(nn.Module):
    """As in transformers: keeps every token, and projects only if the two sizes differ.

    Cross-attention keys and values are linear in the tokens, so another projection adds nothing.
    """

    def __init__(self, config: CaptionerConfig) -> None:
        super().__init__()
        self.projection = (
            nn.Identity()
            if config.feature_size == config.hidden_size
            else nn.Linear(config.feature_size, config.hidden_size)
        )

    def calibrate(self, features: Tensor) -> None:
        """Do nothing: this projector does not standardize its input."""

    def get_region_weights(self, features: Tensor) -> Tensor:
        return torch.eye(features.shape[1] - 1, device=features.device)

    def forward(self, features: Tensor) -> Tensor:
        return cast(Tensor, self.projection(features.float()))


class Projector(ModuleWithStoredNames):
    """Standardizes the summary token and the regions, and projects each with separate weights.

    By `projector_type`, the output has the regions or a coarser grid of them (`grid`), the top
    regions by a learned score (`informative`), or learned queries' attention to them (`queries`).

    A few thousand images are easy to memorize by their features, so training adds Gaussian noise,
    channel dropout and region dropout.
    """

    stored_names: ClassVar = {
        "std": "spread",
        "summary_projection": "summary",
        "region_projection": "regions",
        "position_embeddings": "positions",
        "region_scorer": "worth",
        "resampler": "queries",
    }
    pooling: Tensor | None

    def __init__(self, config: CaptionerConfig, noise: NoiseConfig) -> None:
        super().__init__()
        feature_size, hidden_size = config.feature_size, config.hidden_size
        is_pooled = config.projector_type == "grid" and config.num_projector_tokens
        pooling = _create_pooling_matrix(config) if is_pooled else None
        self.register_buffer("pooling", pooling, persistent=False)
        num_tokens = config.num_visual_tokens if is_pooled else config.num_image_tokens
        self.noise_std, self.top_k = noise.feature_noise, config.num_projector_tokens
        self.num_training_regions = round((num_tokens - 1) * (1 - noise.region_dropout))
        self.mean = nn.Buffer(torch.zeros(num_tokens, feature_size))
        self.std = nn.Buffer(torch.ones(num_tokens, feature_size))
        self.dropout = ByteDropout(noise.feature_dropout)
        self.summary_projection = nn.Linear(feature_size, hidden_size)
        self.region_projection = nn.Linear(feature_size, hidden_size)
        self.position_embeddings = nn.Parameter(torch.randn(num_tokens, hidden_size) * 0.02)
        self.norm = nn.LayerNorm(hidden_size)
        self.region_scorer = (
            nn.Linear(feature_size, 1) if config.projector_type == "informative" else None
        )
        self.resampler = _QueryResampler(config) if config.projector_type == "queries" else None

    def calibrate(self, features: Tensor) -> None:
        """Set the means and standard deviations from a sample of training features."""
        features = self._pool_regions(features)
        for token_range in (slice(0, 1), slice(1, None)):
            values = features[:, token_range].flatten(0, 1).float()
            std = values.std(0, correction=0)
            self.mean[token_range] = values.mean(0)
            self.std[token_range] = std.clamp(float(std.mean()) / 10 + 1e-3)

    def forward(self, features: Tensor) -> Tensor:
        """[images, image tokens, feature_size] to [images, visual tokens, hidden_size]."""
        return self._project_features(features)[0]

    def get_region_weights(self, features: Tensor) -> Tensor:
        """Return [visual tokens - 1, regions]: each region's weight, for the first image."""
        _, indices, attention_weights = self._project_features(features)
        unpooled = torch.eye(features.shape[1], device=features.device)
        weights = (unpooled if self.pooling is None else self.pooling)[indices[0], 1:]
        return weights if attention_weights is None else attention_weights[0] @ weights

    def _project_features(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the tokens, the indices of the regions used, and the resampler's attention."""
        features, attention_weights = self._pool_regions(features), None
        indices = torch.arange(features.shape[1], device=features.device)
        indices = indices.expand(features.shape[0], -1)
        if self.training and self.num_training_regions < indices.shape[1] - 1:
            sort_keys = torch.rand(indices.shape, device=indices.device)
            sort_keys[:, 0] = -1  # the summary token stays first
            indices = sort_keys.argsort()[:, : 1 + self.num_training_regions]
            features = _gather_tokens(features, indices)
        # All regions share one mean and std, so their order does not matter.
        num_tokens = indices.shape[1]
        tokens = (features.float() - self.mean[:num_tokens]) / self.std[:num_tokens]
        if self.training:
            tokens = self.dropout(tokens + self.noise_std * torch.randn_like(tokens))
        summary = self.norm(self.summary_projection(tokens[:, :1]) + self.position_embeddings[0])
        tokens, indices, gates = tokens[:, 1:], indices[:, 1:], None
        if self.region_scorer is not None:
            scores, top = self.region_scorer(tokens)[..., 0].topk(min(self.top_k, num_tokens - 1))
            tokens, indices = _gather_tokens(tokens, top), indices.gather(1, top)
            gates = 2 * scores.sigmoid()[..., None]  # the scorer's only path to a gradient
        regions = self.norm(
            self.region_projection(tokens) + functional.embedding(indices, self.position_embeddings)
        )
        if gates is not None:
            regions = regions * gates
        if self.resampler is not None:
            regions, attention_weights = self.resampler(regions)
        return torch.cat([summary, regions], dim=1), indices, attention_weights

    def _pool_regions(self, features: Tensor) -> Tensor:
        return features if self.pooling is None else self.pooling @ features.float()


class _QueryResampler(nn.Module):
    def __init__(self, config: CaptionerConfig) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(config.num_projector_tokens, config.hidden_size))
        self.norm = nn.LayerNorm(config.hidden_size)

    def forward(self, regions: Tensor) -> tuple[Tensor, Tensor]:
        # Linear layers come directly before and after, so key and value projections add nothing.
        weights = (self.queries @ regions.mT * regions.shape[-1] ** -0.5).softmax(-1)
        return self.norm(weights @ regions), weights


def _create_pooling_matrix(config: CaptionerConfig) -> Tensor:
    """Return [1 + cells, 1 + regions], which keeps the summary and averages each coarser cell."""
    coverage = compute_cell_coverage(
        math.isqrt(config.num_image_tokens - 1), math.isqrt(config.num_projector_tokens), 0
    ).T
    weights = coverage / coverage.sum(1, keepdim=True)
    return cast(Tensor, torch.block_diag(weights.new_ones(1, 1), weights))


def _gather_tokens(tokens: Tensor, indices: Tensor) -> Tensor:
    return tokens[torch.arange(tokens.shape[0], device=tokens.device)[:, None], indices]
