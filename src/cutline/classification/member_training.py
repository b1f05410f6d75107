"""Fitting and calibrating one ensemble member, of either kind, from its settings."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from cutline.classification.calibration import calibrate_components
from cutline.classification.ensemble import (
    COMPONENT_WEIGHTS,
    Member,
    compute_shared_logits,
    is_component_enabled,
)
from cutline.classification.head import compute_head_logits, fit_head, fit_spots, pool_tokens
from cutline.classification.inputs import Arrays, LabeledSet, compute_example_weights
from cutline.classification.mark_training import add_marks, fit_mark_network
from cutline.classification.marks import locate_mark
from cutline.classification.networks import (
    COLOR_IMAGE_SIZE,
    compute_mlp_logits,
    flatten_pixels,
    resize_for_mlp,
)
from cutline.classification.training_data import (
    ClassifierTrainingData,
    create_thumbnail_views,
    encode_augmented_views,
)
from cutline.data.dataset import TRAIN
from cutline.features.extractor import FeatureExtractor

if TYPE_CHECKING:
    from cutline.classification.network_training import PcaProjection

type MemberSettings = Mapping[str, Any]

_MIN_IMAGES_FOR_NETWORKS = 200
_FULL_PENALTY_EXAMPLES = 5000
# The arguments of `allocate_views`.
_HEAD_VIEWS = {"per_image": 2, "min_per_class": 300, "max_per_image": 12, "max_total": 6000}
_MLP_VIEWS = {"per_image": 6, "min_per_class": 3000, "max_per_image": 60, "max_total": 24_000}
_COLOR_VIEWS = {"per_image": 24, "min_per_class": 2000, "max_per_image": 100, "max_total": 40_000}


class MemberTrainer(ABC):
    """Fits members with any settings, and caches the work that they have in common."""

    train: LabeledSet
    validation: LabeledSet

    @abstractmethod
    def fit_components(self, settings: MemberSettings) -> tuple[Arrays, dict[str, np.ndarray]]:
        """Return weights fitted on the train split, and each component's validation logits."""

    @abstractmethod
    def finalize_member(self, member: Member) -> Member:
        """Return the member to store."""

    def finalize_shared_arrays(self) -> Arrays:
        return {}

    def fit_member(self, settings: MemberSettings) -> tuple[Member, np.ndarray]:
        """Return a member calibrated on the validation split, and its probabilities there."""
        arrays, logits = self.fit_components(settings)
        weights, probabilities = calibrate_components(logits, self.validation)
        return Member(dict(settings), arrays | {COMPONENT_WEIGHTS: weights}), probabilities


class HeadTrainer(MemberTrainer):
    """Fits ridge heads. The spot classifier and the two networks are fitted once, and shared."""

    def __init__(
        self,
        data: ClassifierTrainingData,
        extractor: FeatureExtractor,
        augment: bool,
        fixed: MemberSettings,
        seed: int,
    ) -> None:
        """`fixed` has the settings that no member changes."""
        image_indices = data.allocate_views(**_HEAD_VIEWS) if augment else np.arange(0)
        views = encode_augmented_views(data, image_indices, extractor)
        self.train, self.validation = data.split_with_views(views, image_indices)
        self._class_count = len(data.classes)
        self._labels = np.append(self.train.labels, self.validation.labels)
        tokens = [*self.train.inputs.tokens, *self.validation.inputs.tokens]
        self._get_pooled = cache(lambda regions: pool_tokens(tokens, regions))
        self._spot_arrays = _fit_spots_on_clean_images(self.train)
        self._network_arrays: Arrays = {}
        if augment and (data.splits == TRAIN).sum() >= _MIN_IMAGES_FOR_NETWORKS:
            if fixed.get("colours", True):
                self._network_arrays |= _fit_color_network(data, seed)
            if fixed.get("spots", True) and self._spot_arrays and data.rectifier:
                corner = locate_mark(self._spot_arrays)
                self._network_arrays |= fit_mark_network(data, corner, seed)
                self.validation = add_marks(self.validation, data, corner, extractor)
        self._shared_logits = compute_shared_logits(
            self._spot_arrays | self._network_arrays, self.validation.inputs, self._class_count
        )

    def fit_components(self, settings: MemberSettings) -> tuple[Arrays, dict[str, np.ndarray]]:
        arrays = self._fit_head(settings, train_count := len(self.train.labels))
        logits = compute_head_logits(arrays, self._get_pooled(settings["regions"])[train_count:])
        enabled = {
            name: shared
            for name, shared in self._shared_logits.items()
            if is_component_enabled(name, settings)
        }
        return arrays, {"head": logits} | enabled

    def finalize_member(self, member: Member) -> Member:
        """Refit the head on the train and validation splits together, keeping its calibration."""
        return Member(
            member.settings, member.arrays | self._fit_head(member.settings, len(self._labels))
        )

    def finalize_shared_arrays(self) -> Arrays:
        """Return only the components that were calibrated. The spots are refitted like the head."""
        arrays = self._network_arrays if self._shared_logits else {}
        if "spots" not in self._shared_logits:
            return arrays
        return (
            _fit_spots_on_clean_images(self.train, self.validation) or self._spot_arrays
        ) | arrays

    def _fit_head(self, settings: MemberSettings, row_count: int) -> Arrays:
        return fit_head(
            self._get_pooled(settings["regions"])[:row_count],
            self._labels[:row_count],
            self._class_count,
            compute_example_weights(self._labels, settings["balance"])[:row_count],
            # With few examples, the full penalty would shrink the head to the class means.
            settings["penalty"] * min(1, row_count / _FULL_PENALTY_EXAMPLES) ** 0.5,
        )


class PixelTrainer(MemberTrainer):
    """Fits MLPs on the principal components of the pixels."""

    def __init__(self, data: ClassifierTrainingData, augment: bool, seed: int) -> None:
        image_indices = data.allocate_views(**_MLP_VIEWS) if augment else np.arange(0)
        views = create_thumbnail_views(data, image_indices, seed, photo_probability=0.2)
        self.train, self.validation = sets = data.split_with_views(views, image_indices)
        self._class_count, self._seed = len(data.classes), seed
        self._get_resized = cache(lambda fit: [resize_for_mlp(split.inputs, fit) for split in sets])
        self._get_projected = cache(self._project_pixels)

    def fit_components(self, settings: MemberSettings) -> tuple[Arrays, dict[str, np.ndarray]]:
        from cutline.classification.network_training import train_mlp

        _, train_features, validation_features = self._get_projected(*_get_input_form(settings))
        hidden_sizes = [settings[f"units{layer + 1}"] for layer in range(settings["layers"])]
        arrays = train_mlp(
            train_features,
            self.train.labels,
            compute_example_weights(self.train.labels, settings["balance"]),
            [*hidden_sizes, self._class_count],
            settings["rate"],
            self._seed,
        )
        return arrays, {"mlp": compute_mlp_logits(arrays, validation_features)}

    def finalize_member(self, member: Member) -> Member:
        projection = self._get_projected(*_get_input_form(member.settings))[0]
        return Member(member.settings, projection.fold_into_mlp(member.arrays))

    def _project_pixels(
        self, fit: str, color: str, part: str
    ) -> tuple["PcaProjection", np.ndarray, np.ndarray]:
        from cutline.classification.network_training import PcaProjection

        train, validation = (
            flatten_pixels(images, color, part) for images in self._get_resized(fit)
        )
        projection = PcaProjection.from_features(train)
        return (
            projection,
            projection.project_features(train),
            projection.project_features(validation),
        )


def _get_input_form(settings: MemberSettings) -> tuple[str, str, str]:
    return settings["fit"], settings["colour"], settings["part"]


def _fit_spots_on_clean_images(*splits: LabeledSet) -> Arrays:
    return fit_spots(
        np.concatenate([split.inputs.thumbnails[split.is_clean] for split in splits]),
        np.concatenate([split.labels[split.is_clean] for split in splits]),
    )


def _fit_color_network(data: ClassifierTrainingData, seed: int) -> Arrays:
    from cutline.classification.network_training import train_color_network

    image_indices = data.allocate_views(**_COLOR_VIEWS)
    image_indices = image_indices[data.splits[image_indices] == TRAIN]
    views = create_thumbnail_views(data, image_indices, seed, 0.7, COLOR_IMAGE_SIZE)
    weights = compute_example_weights(labels := data.labels[image_indices], balance=0.5)
    return train_color_network(views.thumbnails, labels, weights, len(data.classes), seed)
