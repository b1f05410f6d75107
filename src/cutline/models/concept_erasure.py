"""Concept erasure (LEACE; Belrose et al., 2023): the smallest edit that defeats linear probes."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from cutline.models.layers import ModuleWithStoredNames

MAX_CONCEPT_CLASSES = 32

_RIDGE = 1e-4


class ConceptEraser(ModuleWithStoredNames):
    """Subtracts a low-rank projection, so that all classes have one mean at each token index."""

    stored_names: ClassVar = {"concept_encoder": "reads", "concept_decoder": "writes"}

    def __init__(self, num_tokens: int, hidden_size: int) -> None:
        super().__init__()
        rank = MAX_CONCEPT_CLASSES
        self.mean = nn.Buffer(torch.zeros(num_tokens, hidden_size))
        self.concept_encoder = nn.Buffer(torch.zeros(num_tokens, hidden_size, rank))
        self.concept_decoder = nn.Buffer(torch.zeros(num_tokens, rank, hidden_size))

    def forward(self, tokens: Tensor) -> Tensor:
        centered = (tokens - self.mean).transpose(0, 1)
        return tokens - (centered @ self.concept_encoder @ self.concept_decoder).transpose(0, 1)

    def clear(self) -> None:
        """Make the eraser the identity."""
        self.concept_decoder.zero_()

    def fit(self, tokens: Tensor, class_indices: Tensor) -> None:
        """Fit to `tokens` [images, tokens, hidden_size] and `class_indices` [images]."""
        labels = nn.functional.one_hot(class_indices, MAX_CONCEPT_CLASSES).double()
        # On the CPU, because this needs float64, which Apple GPUs lack.
        for index, samples in enumerate(tokens.cpu().unbind(1)):
            mean = samples.double().mean(0)
            centered = samples.double() - mean
            covariance, cross_covariance = centered.T @ centered, centered.T @ labels
            covariance.diagonal().add_(_RIDGE * covariance.diagonal().mean() + 1e-12)
            probes = torch.linalg.solve(covariance, cross_covariance)
            normalizer = torch.linalg.pinv(cross_covariance.T @ probes, rtol=1e-9)
            self.mean[index] = mean.float()
            self.concept_encoder[index] = (probes @ normalizer).float()
            self.concept_decoder[index] = cross_covariance.T.float()
