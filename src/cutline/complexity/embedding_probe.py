"""The caption model on a frozen SigLIP text tower: a linear probe of its cached embeddings."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cutline.complexity.training_data import Examples, TargetScale
from cutline.errors import CutlineError
from cutline.evaluation.statistics import compute_pearson
from cutline.features.encoder_checkpoint import EncoderCheckpoint
from cutline.features.extractor import load_default_extractor
from cutline.features.similarity import Vectors
from cutline.features.text_embeddings import TextEmbedder
from cutline.models.array_model import COMPLEXITY, ArrayModel
from cutline.utils.devices import DeviceConfig
from cutline.utils.hub import parse_model_id
from cutline.utils.parameter_names import format_parameter

TOWER_KEY = "text_tower"
"""The stored `OWNER/NAME@COMMIT`. A fine-tuned caption model has no such key."""

_PENALTIES = (0.5, 1.5, 5, 15, 50)  # for embeddings of total variance 1
_WITHIN_IMAGE_WEIGHTS = (1.0, 0.3, 0.1)


@dataclass(frozen=True)
class EmbeddedExamples:
    embeddings: Vectors
    targets: NDArray[np.float32]
    image_indices: NDArray[np.int64]

    def average_by_image(self, values: np.ndarray) -> np.ndarray:
        """Replace each row of `values` with the mean of its image's rows."""
        _, images, counts = np.unique(self.image_indices, return_inverse=True, return_counts=True)
        starts = counts.cumsum() - counts
        sums = np.add.reduceat(values[np.argsort(images, kind="stable")], starts)
        return np.asarray((sums.T / counts.astype(values.dtype)).T[images])


def fit_probe(
    train: EmbeddedExamples, validation: EmbeddedExamples, is_classification: bool
) -> tuple[Vectors, float]:
    """Return the weight and the bias of a logit: a ridge regression, calibrated on `validation`.

    The squared error is that of each image's mean prediction plus the variance within the image.
    `validation` chooses the weight of that variance, and the penalty, by Pearson's r.
    """
    from sklearn.linear_model import LogisticRegression

    centered = train.embeddings - train.embeddings.mean(0)
    means, scale = train.average_by_image(centered), centered.var(0).sum() + 1e-12
    between, within = (rows.T @ rows / scale for rows in (means, centered - means))
    covariances = means.T @ (train.targets - train.targets.mean()) / scale
    identity = np.eye(len(covariances))

    def compute_correlation(weight: Vectors) -> float:
        outputs = validation.embeddings @ weight
        outputs = outputs if is_classification else validation.average_by_image(outputs)
        return float(np.nan_to_num(compute_pearson(outputs, validation.targets)))

    weight = max(
        (
            np.linalg.solve(between + fraction * within + penalty * identity, covariances)
            for fraction, penalty in itertools.product(_WITHIN_IMAGE_WEIGHTS, _PENALTIES)
        ),
        key=compute_correlation,
    )
    outputs = validation.embeddings @ weight
    offset, std = outputs.mean(), outputs.std() + 1e-9
    # A soft target is one weighted example of each class.
    class_weights = np.stack([1 - validation.targets, validation.targets]) + 1e-6
    if is_classification:
        class_weights /= 2 * class_weights.mean(1, keepdims=True)
    calibration = LogisticRegression().fit(
        np.tile((outputs - offset) / std, 2)[:, None],
        np.repeat([0, 1], len(outputs)),
        sample_weight=class_weights.ravel(),
    )
    slope = calibration.coef_.item() / std
    return np.asarray(slope * weight, np.float32), calibration.intercept_.item() - slope * offset


@dataclass
class EmbeddingProbe:
    tower: str
    embedder: TextEmbedder
    weight: Vectors
    bias: float = 0.0

    mask_token = "_"

    @classmethod
    def from_pretrained(cls, name: str, device: str) -> Self:
        if Path(name).expanduser().is_dir():
            raise CutlineError(
                f"{format_parameter('encoder', name)} must be a hub ID, because the model refers "
                "to a SigLIP checkpoint by its name."
            )
        tower = f"{parse_model_id(name)[0]}@{EncoderCheckpoint.resolve(name).directory.name}"
        extractor = load_default_extractor(name)
        embedder = TextEmbedder(extractor, DeviceConfig.resolve(device).device)
        return cls(tower, embedder, np.zeros(extractor.config.vision.hidden_size, np.float32))

    @classmethod
    def load(cls, stored: ArrayModel, device: str) -> tuple[Self, TargetScale]:
        with stored.report_corruption():
            probe = cls.from_pretrained(stored.config[TOWER_KEY], device)
            probe.weight[:], probe.bias = stored.arrays["weight"], stored.arrays["bias"].item()
            return probe, TargetScale(stored.config["thresholds"])

    def fit(self, train: Examples, validation: Examples, is_classification: bool) -> None:
        def embed_examples(examples: Examples) -> EmbeddedExamples:
            texts, targets, image_indices = zip(*examples, strict=True)
            embeddings = self.embedder.embed_captions(texts)
            return EmbeddedExamples(
                embeddings, np.array(targets, np.float32), np.array(image_indices)
            )

        self.weight, self.bias = fit_probe(
            embed_examples(train), embed_examples(validation), is_classification
        )

    def predict_logits(self, texts: Sequence[str]) -> np.ndarray:
        return self.embedder.embed_captions(texts) @ self.weight + self.bias

    def save(self, scale: TargetScale, directory: Path) -> None:
        config = {"reads": "captions", "thresholds": scale.thresholds, TOWER_KEY: self.tower}
        arrays = {"weight": self.weight, "bias": np.array([self.bias])}
        ArrayModel(directory, config, arrays).write(COMPLEXITY)
