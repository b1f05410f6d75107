"""An ensemble of calibrated members, and its majority vote."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cutline.classification.head import compute_head_logits, compute_spot_logits, pool_tokens
from cutline.classification.inputs import Arrays, ClassifierInputs
from cutline.classification.marks import MARK_CORNER, MARK_PREFIX, crop_mark
from cutline.classification.networks import (
    compute_color_logits,
    compute_mlp_logits,
    flatten_pixels,
    resize_for_mlp,
    run_color_network,
)

HEAD, PIXELS = "head", "pixels"
COMPONENT_WEIGHTS = "trust"
"""The stored name of a member's calibrated weights, one for the logits of each component."""

_BATCH_SIZE = 256


@dataclass(frozen=True)
class Member:
    settings: dict[str, Any]
    """The values of `HeadSettings` or `PixelSettings`."""
    arrays: Arrays
    """The weights of its ridge head or MLP, and `COMPONENT_WEIGHTS`."""


@dataclass(frozen=True)
class Votes:
    labels: np.ndarray
    """The index of the class with the most votes."""
    confidences: np.ndarray
    """The members' mean probability for that class."""
    agreements: np.ndarray
    """The fraction of the members that chose it."""


@dataclass(frozen=True)
class Ensemble:
    kind: str
    classes: list[str]
    members: Sequence[Member]
    shared_arrays: Arrays
    """The spot classifier and the two networks, which every head member may use."""

    def compute_probabilities(self, inputs: ClassifierInputs) -> np.ndarray:
        """Return [members, images, classes]."""
        starts = range(0, len(inputs), _BATCH_SIZE)
        batches = (inputs[start : start + _BATCH_SIZE] for start in starts)
        return np.concatenate(list(map(self._run_batch, batches)), axis=1)

    def crop_marks(self, images: Iterable[np.ndarray]) -> np.ndarray | None:
        """Return `ClassifierInputs.marks` of square `images`, which may go unread."""
        if (corner := self.shared_arrays.get(MARK_CORNER)) is None:
            return None
        return np.stack([crop_mark(pixels, corner) for pixels in images])

    def _run_batch(self, inputs: ClassifierInputs) -> np.ndarray:
        get_resized = functools.cache(lambda fit: resize_for_mlp(inputs, fit))
        shared_logits = compute_shared_logits(self.shared_arrays, inputs, len(self.classes))
        probabilities = []
        for member in self.members:
            settings, arrays = member.settings, member.arrays
            if self.kind == HEAD:
                logits = compute_head_logits(
                    arrays, pool_tokens(inputs.tokens, settings["regions"])
                )
            else:
                images = get_resized(settings["fit"])
                features = flatten_pixels(images, settings["colour"], settings["part"])
                logits = compute_mlp_logits(arrays, features)
            enabled = (
                shared_logits[name]
                for name in shared_logits
                if is_component_enabled(name, settings)
            )
            stacked = np.stack([logits, *enabled], -1)  # [images, classes, components]
            probabilities.append(compute_softmax(stacked @ arrays[COMPONENT_WEIGHTS]))
        return np.stack(probabilities)


def compute_shared_logits(
    arrays: Arrays, inputs: ClassifierInputs, class_count: int
) -> dict[str, np.ndarray]:
    """Return each shared component's logits, by its name."""
    logits, batches = {}, np.array_split(inputs.thumbnails, len(inputs) // _BATCH_SIZE + 1)
    if "spots.places" in arrays and len(inputs):
        logits["spots"] = np.vstack(
            [compute_spot_logits(arrays, batch, class_count) for batch in batches]
        )
    if "colour.0.weight" in arrays and len(inputs):
        logits["colours"] = np.vstack([compute_color_logits(arrays, batch) for batch in batches])
    if MARK_CORNER in arrays and inputs.marks is not None and len(inputs):
        batches = np.array_split(inputs.marks, len(batches))
        logits["marks"] = np.vstack(
            [run_color_network(arrays, MARK_PREFIX, batch) for batch in batches]
        )
    return logits


def is_component_enabled(component: str, settings: Mapping[str, Any]) -> bool:
    """The mark network looks at the spot, so one setting enables both."""
    return bool(settings["spots" if component == "marks" else component])


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(-1, keepdims=True))


def count_votes(probabilities: np.ndarray) -> Votes:
    """Vote on [members, images, classes]. The higher mean probability breaks a tie."""
    member_count, image_count, class_count = probabilities.shape
    votes, mean = np.eye(class_count)[probabilities.argmax(-1)].sum(0), probabilities.mean(0)
    rows, labels = np.arange(image_count), (votes + mean / 2).argmax(-1)
    return Votes(labels, mean[rows, labels], votes[rows, labels] / member_count)
