"""The column encoder, which maps a row's hashed values to one token for each input column."""

from typing import cast

import torch
from torch import Tensor, nn

from cutline.models.config import CaptionerConfig
from cutline.tokenization.column_inputs import COLUMN_BUCKET_COUNT

_EMBEDDING_SIZE = 32
_EMBEDDING_SCALE = 8.0  # a value is in few batches, so each update must move it far
_VALUE_DROPOUT = 0.15


class ColumnEncoder(nn.Module):
    """The embeddings start at zero, so an unseen value looks like one that dropout removed."""

    def __init__(self, config: CaptionerConfig, has_dropout: bool) -> None:
        super().__init__()
        self.value_dropout = _VALUE_DROPOUT * has_dropout
        self.hash_embeddings = nn.Embedding(COLUMN_BUCKET_COUNT, _EMBEDDING_SIZE)
        nn.init.zeros_(self.hash_embeddings.weight)
        self.projection = nn.Linear(_EMBEDDING_SIZE, config.hidden_size, bias=False)
        self.column_embeddings = nn.Parameter(
            0.5 * torch.randn(config.num_columns or 0, config.hidden_size)
        )
        self.norm = nn.LayerNorm(config.hidden_size)

    def forward(self, hashes: Tensor) -> Tensor:
        """[images, columns, HASHES_PER_CELL] to [images, columns, hidden_size]."""
        embeddings = self.hash_embeddings(hashes) * _EMBEDDING_SCALE
        item_counts, values = embeddings[:, :, 0], embeddings[:, :, 1:].sum(2)
        if self.training:
            values = values * (torch.rand_like(values[..., :1]) >= self.value_dropout)
        tokens = self.column_embeddings + self.projection(item_counts + values)
        return cast(Tensor, self.norm(tokens))
