"""`CaptionChecker`, which gives captions their review reasons and their error probability."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from cutline.errors import create_corrupt_file_error
from cutline.features.similarity import Vectors, normalize_vectors
from cutline.features.store import FeatureRows
from cutline.inference.checks.column_check import ColumnCheck
from cutline.inference.checks.novelty import NoveltyDetector
from cutline.inference.model import Caption
from cutline.inference.review_reasons import (
    LIKELY_WRONG,
    UNFAMILIAR_IMAGE,
    format_contradiction,
    sort_reasons,
)
from cutline.models.config import EncoderConfig
from cutline.models.model_directory import CHECKS_FILE, ModelDirectory
from cutline.utils.parsing import parse_json
from cutline.utils.serialization import deserialize, serialize

_LIKELY_WRONG_PROBABILITY = 0.5
_MIN_CONFIDENCE = 1e-4


def pool_features(features: FeatureRows, encoder: EncoderConfig) -> Vectors:
    """Return a unit vector for each image. A vision tower has no summary token, so its mean."""
    if not encoder.connector_size:
        return normalize_vectors(features.stack_pooled_tokens())
    return normalize_vectors(np.array([row.mean(0, np.float32) for row in features.rows]))


@dataclass(frozen=True)
class CaptionChecker:
    """`embeddings` are from `pool_features`. A model that runs in transformers has none."""

    columns: Sequence[ColumnCheck]
    probes: Mapping[str, Vectors]
    """By column, [channels + 1, values + 1]: a softmax classifier of its value, and the bias."""
    novelty: NoveltyDetector | None = None
    max_distance: float = math.inf
    error_weights: Sequence[float] = ()
    """A logistic regression on `compute_signals`, with the bias last. Empty if none was fitted."""

    def review_captions(
        self,
        captions: Sequence[Caption],
        rows: Sequence[Mapping[str, str]],
        embeddings: Vectors | None,
    ) -> None:
        """Set `review_reasons` and `error_probability` of each caption and its alternatives."""
        indices = [i for i, best in enumerate(captions) for _ in range(1 + len(best.alternatives))]
        captions = [caption for best in captions for caption in (best, *best.alternatives)]
        rows = [rows[index] for index in indices]
        embeddings = None if embeddings is None else embeddings[indices]
        is_unfamiliar = self.compute_distances(embeddings, len(captions)) > self.max_distance
        signals = self.compute_signals(captions, embeddings)
        for index, (caption, row) in enumerate(zip(captions, rows, strict=True)):
            reasons = list(map(format_contradiction, self.list_contradictions(caption, row)))
            reasons += [UNFAMILIAR_IMAGE] * bool(is_unfamiliar[index])
            if self.error_weights:
                logit = signals[index] @ self.error_weights[:-1] + self.error_weights[-1]
                caption.error_probability = (1 + math.tanh(logit / 2)) / 2
                reasons += [LIKELY_WRONG] * (caption.error_probability > _LIKELY_WRONG_PROBABILITY)
            caption.review_reasons = sort_reasons([*caption.review_reasons, *reasons])

    def list_contradictions(self, caption: str, row: Mapping[str, str]) -> list[str]:
        return [column.name for column in self.columns if column.is_contradicted(caption, row)]

    def compute_distances(self, embeddings: Vectors | None, image_count: int) -> Vectors:
        if self.novelty is None or embeddings is None:
            return np.zeros(image_count, np.float32)
        return self.novelty.compute_distances(embeddings)

    def compute_signals(self, captions: Sequence[Caption], embeddings: Vectors | None) -> Vectors:
        """Return [captions, signals]. Each signal rises with the risk of an error."""
        signals = [
            [-math.log(max(caption.confidence, _MIN_CONFIDENCE)) for caption in captions],
            [math.log1p(max(0, -(caption.log_probability or 0))) for caption in captions],
            self.compute_distances(embeddings, len(captions)).tolist(),
        ]
        for column in self.columns:
            if (weights := self.probes.get(column.name)) is not None:
                assert embeddings is not None
                logits = embeddings @ weights[:-1] + weights[-1]
                probabilities = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
                signals.append(
                    [-value for value in map(column.compute_support, captions, probabilities)]
                )
        return np.array(signals, np.float32).T

    def save(self, directory: Path) -> None:
        arrays = {
            f"probe{index}": self.probes[column.name]
            for index, column in enumerate(self.columns)
            if column.name in self.probes
        }
        settings = {"columns": serialize(self.columns), "error_weights": self.error_weights}
        if self.novelty:
            arrays |= {"mean": self.novelty.mean, "components": self.novelty.components}
            settings["max_distance"] = self.max_distance
        arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}
        (directory / CHECKS_FILE).write_bytes(save(arrays, {"settings": json.dumps(settings)}))

    @classmethod
    def load(cls, model: ModelDirectory) -> Self | None:
        """Return None for a model that was converted, or trained by a release without checks."""
        if not model.config.has_checks:
            return None
        path = model.get_file(CHECKS_FILE)
        try:
            arrays = load_file(path)
            with safe_open(path, "numpy") as file:
                settings = parse_json(file.metadata()["settings"].encode())
            columns = [deserialize(ColumnCheck, stored) for stored in settings["columns"]]
            return cls(
                columns,
                {
                    column.name: arrays[f"probe{index}"]
                    for index, column in enumerate(columns)
                    if f"probe{index}" in arrays
                },
                NoveltyDetector(arrays["mean"], arrays["components"]) if "mean" in arrays else None,
                settings.get("max_distance", math.inf),
                settings["error_weights"],
            )
        except (ValueError, KeyError, TypeError, SafetensorError) as error:
            raise create_corrupt_file_error(path, error) from None
