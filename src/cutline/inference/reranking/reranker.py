"""`Reranker`: minimum Bayes risk selection among samples, guided by the nearest training images.

It stores a hashed n-gram sketch of each training image's captions, and no caption text.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from cutline.errors import create_corrupt_file_error
from cutline.features.similarity import Vectors, normalize_vectors
from cutline.features.store import FeatureRows
from cutline.inference.captioner_inputs import CaptionerInputs
from cutline.inference.reranking.ngram_sketcher import NgramSketcher
from cutline.models.model_directory import RERANKER_FILE, ModelDirectory
from cutline.tokenization.column_inputs import hash_rows

_NEIGHBOR_COUNT = 32


def compute_views(features: FeatureRows) -> Vectors:
    """Return [2, images, channels]: the summary token, and the mean of the region tokens."""
    region_means = np.array([row[1:].mean(0, np.float32) for row in features.rows])
    return np.stack([features.stack_pooled_tokens(), region_means])


def hash_values(inputs: CaptionerInputs) -> NDArray[np.int64]:
    """Return [images, input columns]: a hash of each cell's text."""
    hashes = hash_rows(inputs.input_columns, inputs.list_rows())
    return hashes[..., 1] if hashes.size else np.zeros((len(inputs), 0), np.int64)


@dataclass(frozen=True)
class Reranker:
    """The field names are the stored tensor names."""

    view_means: Vectors
    """[views, 1, channels]"""
    projections: Vectors
    """[views, channels, components]: they partly whiten each of `compute_views`."""
    keys: Vectors
    """[views, components, training images]: unit vectors."""
    value_hashes: NDArray[np.int64]
    """[training images, input columns]"""
    similarity_weights: Vectors
    """The weights of each view's cosine and of each equal cell, in a neighbor's logit."""
    sketches: NDArray[np.float16]
    """[training images, sketch size]: the mean sketch of each image's captions."""
    ngram_weights: NDArray[np.float16]
    neighbor_weight: Vectors
    """[1]: the weight of the neighbors' captions. The other samples have the remainder."""

    def compute_similarities(self, inputs: CaptionerInputs) -> Vectors:
        """Return [views + input columns, images, training images]."""
        queries = (compute_views(inputs.features) - self.view_means) @ self.projections
        is_equal = hash_values(inputs).T[:, :, None] == self.value_hashes.T[:, None]
        return np.concatenate([normalize_vectors(queries) @ self.keys, is_equal], dtype=np.float32)

    def average_sketches(self, logits: Vectors) -> Vectors:
        """Weight the nearest training images' sketches by the softmax of `logits` [images, _]."""
        count = min(_NEIGHBOR_COUNT, logits.shape[1])
        neighbors = np.argpartition(-logits, count - 1, axis=1)[:, :count]
        logits = np.take_along_axis(logits, neighbors, 1)
        weights = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
        return np.array(
            [row @ self.sketches[indices] for row, indices in zip(weights, neighbors, strict=True)]
        )

    def compute_overlaps(
        self, inputs: CaptionerInputs, groups: Sequence[Sequence[str]]
    ) -> list[Vectors]:
        """Return the expected overlap of each image's samples with a reference."""
        logits = np.tensordot(self.similarity_weights, self.compute_similarities(inputs), 1)
        sketcher, weight, overlaps = NgramSketcher(self.ngram_weights), self.neighbor_weight, []
        for samples, neighbor_sketch in zip(groups, self.average_sketches(logits), strict=True):
            sketches = sketcher.sketch_captions(samples)
            sample_sketch = sketches.sum(0) / max(1, len(samples))
            overlaps.append(sketches @ (weight * neighbor_sketch + (1 - weight) * sample_sketch))
        return overlaps

    def save(self, directory: Path) -> None:
        arrays: dict[str, NDArray[Any]] = {
            field.name: np.ascontiguousarray(getattr(self, field.name)) for field in fields(self)
        }
        (directory / RERANKER_FILE).write_bytes(save(arrays))

    @classmethod
    def load(cls, model: ModelDirectory) -> Self:
        path = model.get_file(RERANKER_FILE)
        try:
            return cls(**load_file(path))
        except (TypeError, SafetensorError) as error:
            raise create_corrupt_file_error(path, error) from None
