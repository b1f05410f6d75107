"""A classifier's input arrays, with and without labels, and the resizing that produces them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from cutline.data.images import DEFAULT_RESIZE, ImageSource, load_picture, load_square_pixels
from cutline.features.extractor import FeatureExtractor
from cutline.models.config import THUMBNAIL_SIZE
from cutline.utils.devices import DeviceConfig

type Arrays = dict[str, np.ndarray]
"""Weights, by their stored names."""

# A stored classifier holds only the int8 encoder, so it must be trained on that encoder's features.
ENCODER_DEVICE = DeviceConfig("cpu", "int8")

_DEFAULT_IMAGE_SIZE = 224
_MAX_CLASS_IMBALANCE = 12


@dataclass(frozen=True)
class ClassifierInputs:
    thumbnails: np.ndarray
    """[images, size, size, 3] uint8, stretched to a square."""
    aspect_ratios: np.ndarray
    """[images]: each original's width divided by its height."""
    tokens: Sequence[np.ndarray] = ()
    """Each image's encoder tokens [tokens, channels]. Empty without an encoder."""
    marks: np.ndarray | None = None
    """Each image's result of `crop_mark`, if the classifier has a mark network."""

    def __len__(self) -> int:
        return len(self.aspect_ratios)

    def __getitem__(self, rows: np.ndarray | slice) -> "ClassifierInputs":
        tokens = [self.tokens[row] for row in np.arange(len(self))[rows]] if self.tokens else ()
        marks = None if self.marks is None else self.marks[rows]
        return ClassifierInputs(self.thumbnails[rows], self.aspect_ratios[rows], tokens, marks)


@dataclass(frozen=True)
class LabeledSet:
    """Training or validation examples: clean images and their augmented views."""

    inputs: ClassifierInputs
    labels: np.ndarray
    """The class index of each example."""
    is_clean: np.ndarray
    """False for an augmented view."""
    image_indices: np.ndarray
    """The source image of each example."""

    def __getitem__(self, rows: np.ndarray) -> "LabeledSet":
        return LabeledSet(
            self.inputs[rows], self.labels[rows], self.is_clean[rows], self.image_indices[rows]
        )


def compute_example_weights(labels: np.ndarray, balance: float) -> np.ndarray:
    """With `balance=1`, all classes weigh the same, up to a ratio of `_MAX_CLASS_IMBALANCE`."""
    counts = np.bincount(labels)
    weights = np.maximum(counts, counts.max() / _MAX_CLASS_IMBALANCE)[labels] ** -balance
    return np.asarray(weights / weights.mean(), np.float32)


def load_square_image(
    source: ImageSource, extractor: FeatureExtractor | None
) -> tuple[np.ndarray, float]:
    """Return the pixels at the size of `get_image_size`, and the original aspect ratio."""
    image = load_picture(source, at_least=(size := get_image_size(extractor)))
    return load_square_pixels(image, size, get_resize(extractor)), image.width / image.height


def get_resize(extractor: FeatureExtractor | None) -> str:
    return extractor.config.resize if extractor else DEFAULT_RESIZE


def get_image_size(extractor: FeatureExtractor | None) -> int:
    return extractor.config.vision.image_size if extractor else _DEFAULT_IMAGE_SIZE


def resize_pixels(
    pixels: np.ndarray, width: int = THUMBNAIL_SIZE, height: int = THUMBNAIL_SIZE
) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BOX))


def restore_aspect_ratio(
    thumbnail: np.ndarray, aspect_ratio: float, longer_side: int
) -> np.ndarray:
    scales = min(aspect_ratio, 1), min(1 / aspect_ratio, 1)
    return resize_pixels(thumbnail, *(max(1, round(longer_side * scale)) for scale in scales))
