"""An embedding of the colors of a few thumbnail pixels, selected for predicting caption tokens.

In a printed layout, an attribute may appear only as a small icon or logo at a fixed position. OCR
does not detect it, and it is too small for the vision encoder.
"""

from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from cutline.models.config import THUMBNAIL_SIZE
from cutline.models.layers import ByteDropout, ModuleWithStoredNames

_TOKEN_COUNT, _PIXELS_PER_TOKEN = 64, 3
_PIXEL_CHUNK_SIZE = 256
_SHRINKAGE_IMAGE_COUNT, _MIN_VARIANCE = 3, 1e-3
_MAX_JITTER_PIXELS = 0.4  # augmentation, because scans are never aligned exactly
_DROPOUT = 0.3


class ColorSampler(ModuleWithStoredNames):
    stored_names: ClassVar = {"pixel_indices": "places"}

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        pixel_count = _TOKEN_COUNT * _PIXELS_PER_TOKEN
        self.pixel_indices = nn.Buffer(torch.zeros(pixel_count, dtype=torch.int64))
        self.mean = nn.Buffer(torch.zeros(pixel_count, 1, 3))
        self.whitening = nn.Buffer(torch.zeros(pixel_count, 3, 3))
        self.dropout = ByteDropout(_DROPOUT)
        self.projection = nn.Linear(9 * pixel_count, hidden_size)

    def calibrate(self, thumbnails: Tensor, has_token: Tensor) -> None:
        """Select and whiten pixels. `has_token` [images, tokens] is 1 where a caption has one."""
        pixels = thumbnails.flatten(1, 2)
        chunks = map(_normalize_colors, pixels.split(_PIXEL_CHUNK_SIZE, 1))
        divergences = torch.cat([_compute_divergences(chunk, has_token) for chunk in chunks], 1)
        top_divergences, top_indices = divergences.topk(_PIXELS_PER_TOKEN)
        token_scores = top_divergences[:, 0] * has_token.sum(0).sqrt()
        selected = top_indices[token_scores.argsort(descending=True)[:_TOKEN_COUNT]]
        self.pixel_indices[: selected.numel()] = selected.flatten()
        mean, covariance = _compute_moments(
            _normalize_colors(pixels[:, self.pixel_indices]), has_token.new_ones(len(has_token), 1)
        )
        variances, axes = torch.linalg.eigh(covariance[0])
        self.mean[:], self.whitening[:] = mean[0, :, None], axes * variances[:, None].rsqrt()

    def forward(self, thumbnails: Tensor) -> Tensor:
        """[images, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3] to [images, hidden_size]."""
        pixels = thumbnails.flatten(1, 2)
        colors = _normalize_colors(pixels[:, self.pixel_indices])
        if self.training:
            for stride in (1, THUMBNAIL_SIZE):
                jitter = _MAX_JITTER_PIXELS * (2 * torch.rand_like(colors[:, :1, :1]) - 1)
                indices = self.pixel_indices[:, None] + stride * jitter.sign().long()
                neighbors = pixels.gather(1, (indices % pixels.shape[1]).expand_as(colors))
                colors = colors.lerp(_normalize_colors(neighbors), jitter.abs())
        whitened = ((colors[:, :, None] - self.mean) @ self.whitening).flatten(1)
        # Fourier features let one linear layer separate a single color from many.
        features = torch.cat([whitened, (2 * whitened).sin(), (2 * whitened).cos()], 1)
        return cast(Tensor, self.projection(self.dropout(features)))


def _normalize_colors(pixels: Tensor) -> Tensor:
    return pixels.float() / 128 - 1


def _compute_moments(colors: Tensor, membership: Tensor) -> tuple[Tensor, Tensor]:
    """Return each pixel's color mean and covariance per group of `membership` [images, groups]."""
    weights = membership / membership.sum(0)
    mean = torch.einsum("ng,npa->gpa", weights, colors)
    second_moment = torch.einsum("ng,npab->gpab", weights, colors[..., None] * colors[..., None, :])
    ridge = _MIN_VARIANCE * torch.eye(3, device=colors.device)
    return mean, second_moment - mean[..., None] * mean[..., None, :] + ridge


def _compute_divergences(colors: Tensor, has_token: Tensor) -> Tensor:
    """Return [tokens, pixels]: twice the Gaussian KL of p(color | token) from p(color)."""
    prior_mean, prior_covariance = _compute_moments(colors, has_token.new_ones(len(has_token), 1))
    mean, covariance = _compute_moments(colors, has_token)
    shrinkage = 1 / (1 + has_token.sum(0) / _SHRINKAGE_IMAGE_COUNT)[:, None, None, None]
    covariance = covariance.lerp(prior_covariance, shrinkage)
    offset = mean - prior_mean
    scatter = covariance + offset[..., None] * offset[..., None, :]
    trace: Tensor = (prior_covariance.inverse() * scatter).sum((-1, -2))
    return trace - 3 + prior_covariance.logdet() - covariance.logdet()
