"""How far an image embedding lies from those of the training images."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cutline.features.similarity import Vectors

_MAX_COMPONENTS = 64


@dataclass(frozen=True)
class NoveltyDetector:
    """The Mahalanobis distance, with the covariance shrunk towards its mean eigenvalue."""

    mean: Vectors
    components: Vectors
    """[components, channels]: each principal axis, scaled by how far distances along it shrink."""

    @classmethod
    def fit(cls, embeddings: Vectors) -> Self:
        mean = embeddings.mean(0)
        _, singular_values, axes = np.linalg.svd(embeddings - mean, full_matrices=False)
        variances = singular_values**2
        scales = np.sqrt(variances / (variances + variances.sum() / len(mean) + 1e-12))
        return cls(mean, (axes * scales[:, None])[:_MAX_COMPONENTS])

    def compute_distances(self, embeddings: Vectors) -> Vectors:
        centered = embeddings - self.mean
        return np.asarray((centered**2).sum(1) - ((centered @ self.components.T) ** 2).sum(1))
