"""The `Trainer` of a retrieval model, which answers with whole training captions."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cutline.features.similarity import normalize_vectors
from cutline.features.text_embeddings import TextEmbedder
from cutline.inference.generation import GenerationConfig
from cutline.inference.model import Caption
from cutline.inference.reranking.ngram_sketcher import NgramSketcher
from cutline.inference.retrieval import CaptionRetriever, rank_captions
from cutline.models.config import ModelConfig
from cutline.training.callbacks import Callback
from cutline.training.checkpoint import CheckpointManager
from cutline.training.time_estimate import measure_flops_per_second
from cutline.training.trainer import FitSummary, Trainer
from cutline.training.training_module import DatasetSplit

_MAX_CAPTIONS, _MAX_QUERIES = 5000, 500
_MAX_NGRAM_ORDER = 3
# The candidate weights of the standardized image-caption and image-image similarities.
_WEIGHTS = list(itertools.product((0.0, 0.4, 0.8, 1.6), (0.4, 0.8, 1.6)))
_ARGMAX_WEIGHT = 1e4
_FLOPS_PER_CAPTION, _FIXED_SECONDS = 1.5e10, 5


class RetrievalTrainer(Trainer):
    """A caption is ranked by SigLIP's text tower, and by the image that it was written for."""

    _retriever: CaptionRetriever
    _weights: tuple[float, float]

    def estimate_seconds(self) -> float:
        count = min(_MAX_CAPTIONS, sum(map(len, self.data.expected_train_captions)))
        flops_per_second = measure_flops_per_second(self.processes.device)
        return count * _FLOPS_PER_CAPTION / flops_per_second + _FIXED_SECONDS

    def create_model(self) -> None:
        """The untrained model takes the caption that the text tower ranks first."""
        self._index_captions(self.train_split)
        self._set_weights((_ARGMAX_WEIGHT, 0.0))

    def fit(
        self, checkpoints: CheckpointManager | None = None, callbacks: Sequence[Callback] = ()
    ) -> None:
        """Choose the weights by leave-one-out retrieval among the training images."""
        vectors, image_indices = self._retriever.ngram_vectors, self._image_indices
        queries = np.arange(len(vectors))[:: len(vectors) // _MAX_QUERIES + 1]
        is_excluded = image_indices[queries, None] == image_indices

        def score_weights(weights: tuple[float, float]) -> float:
            self._set_weights(weights)
            logits = self._retriever.compute_logits(self._image_embeddings[queries])
            logits[is_excluded] = np.finfo(np.float32).min
            winners = [rank_captions(row, vectors)[0][0] for row in logits]
            return float((vectors[queries] * vectors[winners]).sum())

        self._set_weights(max(_WEIGHTS, key=score_weights))

    def refit(self, checkpoints: CheckpointManager | None, callbacks: Sequence[Callback]) -> None:
        self._index_captions(self.both_splits)
        self._set_weights(self._weights)

    def summarize_fit(self) -> FitSummary:
        return FitSummary()

    def caption_validation_images(self, config: GenerationConfig) -> list[Caption]:
        inputs = self.validation_split.select_first(_MAX_QUERIES).inputs
        return self._retriever.generate_captions(inputs, config, 1)

    def write_model_files(self, directory: Path) -> ModelConfig:
        self.extractor.copy_to(directory)
        self._retriever.save(directory)
        return ModelConfig(self.extractor.config, self.device_config.precision)

    def _index_captions(self, split: DatasetSplit) -> None:
        pairs = [
            (index, caption, template)
            for index, sample in enumerate(split.samples)
            for caption, template in zip(
                sample.captions, self.data.list_templates(sample), strict=True
            )
        ]
        indices, captions, templates = zip(
            *pairs[:: math.ceil(len(pairs) / _MAX_CAPTIONS)], strict=True
        )
        self._image_indices = np.array(indices)
        images = normalize_vectors(split.inputs.features.select(indices).stack_pooled_tokens())
        embedder = TextEmbedder(self.extractor, self.device_config.device)
        with self.processes.local_main_first():
            texts = embedder.embed_captions(captions) if embedder.is_available else images
        self._image_embeddings, queries = images, images[:_MAX_QUERIES] - images.mean(0)
        self._keys = [keys / max((queries @ keys.T).std(), 1e-6) for keys in (texts, images)]
        biases = np.zeros(len(captions), np.float32)
        sketcher = NgramSketcher.fit([[template] for template in templates], _MAX_NGRAM_ORDER)
        sketches = sketcher.sketch_captions(templates)
        self._retriever = CaptionRetriever(templates, texts, biases, sketches)

    def _set_weights(self, weights: tuple[float, float]) -> None:
        keys = weights[0] * self._keys[0] + weights[1] * self._keys[1]
        # Without the bias, a caption that is close to every image would win too often.
        biases = -keys @ self._image_embeddings.mean(0)
        self._weights, self._retriever = weights, replace(self._retriever, keys=keys, biases=biases)
