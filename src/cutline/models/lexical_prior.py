"""The lexical prior: SigLIP image-word similarities, added to the logits through a learned gate.

A small dataset cannot teach the appearance of a thousand words. SigLIP has learned it already, so
the decoder only has to learn the gate.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from cutline.models.layers import ModuleWithStoredNames


class LexicalPrior(ModuleWithStoredNames):
    stored_names: ClassVar = {"word_embeddings": "directions", "image_mean": "centre"}

    def __init__(self, vocab_size: int, feature_size: int, hidden_size: int) -> None:
        super().__init__()
        self.word_embeddings = nn.Buffer(torch.zeros(vocab_size, feature_size))
        self.image_mean = nn.Buffer(torch.zeros(feature_size))
        self.gate = nn.Linear(hidden_size, 2)
        with torch.no_grad():
            self.gate.weight.zero_()
            self.gate.bias.copy_(torch.tensor([0.5, 0.0]))

    def calibrate(self, token_ids: Tensor, text_embeddings: Tensor, summaries: Tensor) -> None:
        """Store the tokens' embeddings, scaled so that similarities to `summaries` have std 1."""
        image_embeddings = functional.normalize(summaries.float(), dim=-1)
        self.image_mean[:] = image_embeddings.mean(0)
        centered = text_embeddings - text_embeddings.mean(0)
        std = ((image_embeddings - self.image_mean) @ centered.T).std(correction=0)
        self.word_embeddings[token_ids] = centered / std.clamp(1e-3)

    def forward(self, features: Tensor) -> Tensor:
        """Return [images, 2, vocab_size]: each token's similarity, and its positive part."""
        summary = functional.normalize(features[:, :1].float(), dim=-1)
        similarities = functional.linear(summary - self.image_mean, self.word_embeddings)
        return torch.cat([similarities, similarities.relu()], dim=1)
