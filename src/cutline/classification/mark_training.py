"""Training of the mark network, and the crops of held-out examples."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np

from cutline.classification.augmentation import create_augmented_view, create_rng
from cutline.classification.inputs import (
    Arrays,
    LabeledSet,
    compute_example_weights,
    get_image_size,
    load_square_image,
)
from cutline.classification.marks import MARK_CORNER, MARK_PREFIX, MARK_SOURCE_SIZE, crop_mark
from cutline.classification.training_data import ClassifierTrainingData, create_encoder_view
from cutline.data.dataset import TRAIN
from cutline.data.images import load_picture
from cutline.features.extractor import FeatureExtractor
from cutline.utils.parallel import parallel_map
from cutline.utils.progress import create_progress_bar

_VIEWS = {"per_image": 5, "min_per_class": 600, "max_per_image": 40, "max_total": 12_000}
_LOADED_SIZE = 5 * MARK_SOURCE_SIZE // 4
_PHOTO_PROBABILITY, _EPOCHS = 0.85, 10


def fit_mark_network(data: ClassifierTrainingData, corner: np.ndarray, seed: int) -> Arrays:
    from cutline.classification.network_training import train_color_network

    image_indices = data.allocate_views(**_VIEWS)
    image_indices = image_indices[data.splits[image_indices] == TRAIN]
    view_counts = Counter(image_indices.tolist())

    def create_crops(row: int) -> list[np.ndarray]:
        (sample, content_hash), count = data.hashed_samples[row], view_counts[row]
        (image := load_picture(sample.path, _LOADED_SIZE)).thumbnail((_LOADED_SIZE,) * 2)
        arguments = np.asarray(image), create_rng(content_hash, seed), MARK_SOURCE_SIZE
        views = (create_augmented_view(*arguments, _PHOTO_PROBABILITY, True) for _ in range(count))
        return [crop_mark(view, corner) for view, _ in views]

    crops: list[np.ndarray] = []
    with create_progress_bar("Augmenting marks", len(image_indices), "view") as bar:
        for image_crops in parallel_map(create_crops, view_counts):
            crops += image_crops
            bar.update(len(image_crops))
    weights = compute_example_weights(labels := data.labels[image_indices], balance=0.5)
    return {MARK_CORNER: corner} | train_color_network(
        np.stack(crops), labels, weights, len(data.classes), seed, MARK_PREFIX, _EPOCHS
    )


def add_marks(
    examples: LabeledSet,
    data: ClassifierTrainingData,
    corner: np.ndarray,
    extractor: FeatureExtractor,
) -> LabeledSet:
    """`examples` has its clean images first. Its cached views are too small, so are redrawn."""

    def crop_image(row: int) -> np.ndarray:
        return crop_mark(load_square_image(data.hashed_samples[row][0].path, extractor)[0], corner)

    def crop_view(pair: tuple[int, int]) -> np.ndarray:
        row, view_index = pair
        (sample, content_hash), size = data.hashed_samples[row], get_image_size(extractor)
        pixels, _ = create_encoder_view((sample.path, content_hash, view_index), size, rectify=True)
        return crop_mark(pixels, corner)

    clean_rows, view_rows = (
        examples.image_indices[mask].tolist() for mask in (examples.is_clean, ~examples.is_clean)
    )
    views = ((row, index) for row, count in Counter(view_rows).items() for index in range(count))
    clean_marks = parallel_map(crop_image, clean_rows)
    marks = np.array(list(itertools.chain(clean_marks, parallel_map(crop_view, views))))
    return replace(examples, inputs=replace(examples.inputs, marks=marks))
