"""A classifier's training data: cached thumbnails, tokens and augmented views, and their splits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cutline.classification.augmentation import create_augmented_view, create_rng
from cutline.classification.inputs import (
    ENCODER_DEVICE,
    ClassifierInputs,
    LabeledSet,
    get_image_size,
    get_resize,
    load_square_image,
    resize_pixels,
    restore_aspect_ratio,
)
from cutline.classification.labels import list_classes, read_labels
from cutline.data.dataset import SPLITS, TEST, TRAIN, VALIDATION, Dataset, Sample, SkippedSample
from cutline.data.image_hashing import hash_images, log_skipped_samples
from cutline.data.images import load_picture
from cutline.data.splits import SPLIT_VERSION, assign_splits, compute_leakage_groups
from cutline.features.cache import get_or_compute_image_rows, get_or_compute_rows
from cutline.features.duplicates.leakage import find_leaked_copies
from cutline.features.encoded_dataset import EncodedDataset, build_encoded_dataset, encode_samples
from cutline.features.extractor import FEATURES_VERSION, FeatureExtractor
from cutline.features.rectification.rectifier import Rectifier
from cutline.features.store import FeatureRows, FeatureStore
from cutline.models.config import THUMBNAIL_SIZE
from cutline.utils.hashing import hash_value
from cutline.utils.parallel import parallel_map
from cutline.utils.progress import create_progress_bar

_MIN_IMAGES_FOR_TEST_SPLIT = 100

type _View = tuple[Path, str, int]
"""An image's path and content hash, and the index of the view among that image's views."""

# Increment it when a change to the corruptions or to the augmentation changes the views.
_VIEWS_VERSION = 1
# A cached row is bytes: a thumbnail, a float32 aspect ratio and, for a view, float16 tokens.
_THUMBNAIL_END = THUMBNAIL_SIZE**2 * 3
_ASPECT_RATIO_END = _THUMBNAIL_END + 4
_OVERSAMPLING, _THUMBNAIL_VIEW_SOURCE_SIZE = 2, 80


@dataclass(frozen=True)
class ClassifierTrainingData:
    """A row for each image, sorted by content hash, with the dataset's own test split last."""

    hashed_samples: list[tuple[Sample, str]]
    inputs: ClassifierInputs
    classes: list[str]
    label_names: list[str]
    labels: np.ndarray
    """Indices into `classes`, or -1 for a class that only the dataset's test split has."""
    splits: np.ndarray
    skipped: list[SkippedSample]
    rectifier: Rectifier | None = None

    def with_rectifier(self) -> "ClassifierTrainingData":
        paths = [self.hashed_samples[row][0].path for row in np.flatnonzero(self.splits == TRAIN)]
        return replace(self, rectifier=Rectifier.fit(paths))

    def compute_hash(self) -> str:
        """Hash everything that a search depends on, which excludes the dataset's test split."""
        hashes = [key for sample, key in self.hashed_samples if sample.split != TEST]
        count = len(hashes)
        return hash_value([hashes, self.labels[:count].tolist(), self.splits[:count].tolist()])

    def allocate_views(
        self, per_image: int, min_per_class: int, max_per_image: int, max_total: int
    ) -> np.ndarray:
        """Return the sorted image index of each augmented view. Small classes are oversampled."""
        rows = np.flatnonzero(self.splits != TEST)
        sizes = np.bincount(self.labels[rows])
        counts = np.maximum(per_image * sizes, np.minimum(min_per_class, max_per_image * sizes))
        if counts.sum() > max_total:  # cap the largest classes first
            caps = np.linspace(1, counts.max(), 500)
            valid_caps = [cap for cap in caps if np.minimum(counts, cap).sum() <= max_total]
            counts = np.minimum(counts, int(max(valid_caps, default=1)))
        indices = [
            np.resize(rows[self.labels[rows] == label], count) for label, count in enumerate(counts)
        ]
        return np.sort(np.concatenate(indices))

    def split_with_views(
        self, views: ClassifierInputs, image_indices: np.ndarray
    ) -> tuple[LabeledSet, LabeledSet]:
        """Return the train and validation sets, each with the views of its own images."""
        indices = np.append(np.arange(len(self.inputs)), image_indices)
        is_clean, splits = np.arange(len(indices)) < len(self.inputs), self.splits[indices]
        inputs = ClassifierInputs(
            np.concatenate([self.inputs.thumbnails, views.thumbnails]),
            np.concatenate([self.inputs.aspect_ratios, views.aspect_ratios]),
            [*self.inputs.tokens, *views.tokens],
        )
        examples = LabeledSet(inputs, self.labels[indices], is_clean, indices)
        return examples[splits == TRAIN], examples[splits == VALIDATION]


def load_training_data(
    dataset: Dataset,
    samples: list[Sample],
    column: str,
    extractor: FeatureExtractor | None,
    allow_private: bool,
    seed: int,
    split_version: int = SPLIT_VERSION,
) -> ClassifierTrainingData:
    """Hash, resize and encode `samples`, and assign the splits that the dataset lacks."""
    hashed_samples, skipped = hash_images(samples, allow_private)
    leaks = find_leaked_copies(hashed_samples) if split_version > 1 else {}
    hashed_samples = [pair for index, pair in enumerate(hashed_samples) if index not in leaks]
    # Sorted by hash, so that the dataset's row order does not affect the model.
    hashed_samples.sort(key=lambda pair: (pair[0].split == TEST, pair[1]))
    cache_key = "shapes" + hash_value(
        [FEATURES_VERSION, get_image_size(extractor), get_resize(extractor)]
    )
    rows_by_hash = get_or_compute_image_rows(
        FeatureStore(cache_key, (_ASPECT_RATIO_END,), "u1"),
        {content_hash: sample.path for sample, content_hash in hashed_samples},
        lambda path: _pack_row(*load_square_image(path, extractor)),
        "Resizing",
    )
    thumbnails, unreadable = build_encoded_dataset(hashed_samples, rows_by_hash)
    skipped = [*dataset.problems, *skipped, *leaks.values(), *unreadable]
    thumbnails.check_not_empty(skipped)
    log_skipped_samples(skipped := [entry for entry in skipped if entry.kind != "empty_caption"])
    hashed_samples, samples = thumbnails.hashed_samples, thumbnails.samples
    encoded = encode_samples(hashed_samples, extractor, ENCODER_DEVICE)[0] if extractor else None
    inputs = _unpack_inputs(thumbnails.features.rows, encoded.features.rows if encoded else ())

    classes = list_classes(dataset, column, samples)
    names = read_labels(dataset, column, samples, classes)
    class_indices = {name: index for index, name in enumerate(classes)}
    labels = np.array([class_indices.get(name, -1) for name in names])
    splits = np.array([sample.split or TRAIN for sample in samples], np.array(SPLITS).dtype)
    count = int((splits != TEST).sum())
    if VALIDATION not in splits:
        needs_test = TEST not in dataset.splits and count >= _MIN_IMAGES_FOR_TEST_SPLIT
        ratios = (75, 15, 10) if needs_test else (80, 20, 0)
        unsplit = (encoded or thumbnails).select(range(count))
        groups = _compute_groups(unsplit, encoded is not None, split_version)
        splits[:count] = assign_splits(unsplit.hashes, groups, ratios, seed, names[:count])
    # A class that has no training image moves to the train split.
    splits[:count][~np.isin(labels[:count], labels[splits == TRAIN])] = TRAIN
    return ClassifierTrainingData(hashed_samples, inputs, classes, names, labels, splits, skipped)


def _compute_groups(images: EncodedDataset, has_tokens: bool, split_version: int) -> list[int]:
    if not has_tokens:
        if split_version == 1:
            return compute_leakage_groups(images.samples, images.hashes)
        # With constant features, near-duplicates are matched by their pixels alone.
        constant_rows = [np.ones((1, 1), np.float32)] * len(images.samples)
        images = replace(images, features=FeatureRows(constant_rows))
    return images.compute_leakage_groups(split_version=split_version)


def _unpack_inputs(
    rows: Sequence[np.ndarray], tokens: Sequence[np.ndarray] = ()
) -> ClassifierInputs:
    thumbnails = np.array([row[:_THUMBNAIL_END] for row in rows], np.uint8)
    aspect_ratios = [row[_THUMBNAIL_END:_ASPECT_RATIO_END].view("<f4")[0] for row in rows]
    return ClassifierInputs(
        thumbnails.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3),
        np.array(aspect_ratios, np.float32),
        tokens,
    )


def create_encoder_view(view: _View, size: int, rectify: bool) -> tuple[np.ndarray, float]:
    image = load_picture(view[0], at_least=_OVERSAMPLING * size)
    image.thumbnail((_OVERSAMPLING * size,) * 2)
    return create_augmented_view(np.asarray(image), create_rng(*view[1:]), size, rectify=rectify)


def encode_augmented_views(
    data: ClassifierTrainingData,
    image_indices: np.ndarray,
    extractor: FeatureExtractor,
) -> ClassifierInputs:
    """Return a different cached view, with its tokens, for each of the sorted `image_indices`."""
    size, shape = get_image_size(extractor), extractor.config.feature_shape
    hashed_samples, rectify = data.hashed_samples, bool(data.rectifier)
    view_indices = np.arange(len(image_indices)) - np.searchsorted(image_indices, image_indices)
    views = [
        (hashed_samples[image][0].path, hashed_samples[image][1], view_index)
        for image, view_index in zip(image_indices, view_indices.tolist(), strict=True)
    ]
    keys = [hash_value([content_hash, index]).ljust(32, "0") for _, content_hash, index in views]

    def compute_rows(missing_views: list[_View]) -> Iterator[np.ndarray]:
        backend = extractor.load_backend(ENCODER_DEVICE)

        def compute_row(view: _View) -> np.ndarray:
            pixels, ratio = create_encoder_view(view, size, rectify)
            tokens = backend.encode(pixels[None], 1).astype("<f2")
            return np.append(_pack_row(pixels, ratio), tokens.view(np.uint8))

        return parallel_map(compute_row, missing_views)

    cache_key = f"views{_VIEWS_VERSION}x{extractor.get_cache_key(ENCODER_DEVICE.precision)}"
    cache_key += "rectified" * rectify
    store = FeatureStore(cache_key, (_ASPECT_RATIO_END + 2 * shape[0] * shape[1],), "u1")
    rows_by_key = get_or_compute_rows(
        store, dict(zip(keys, views, strict=True)), compute_rows, "Encoding augmented views"
    )
    rows = [np.asarray(rows_by_key[key]) for key in keys]
    return _unpack_inputs(
        rows, [row[_ASPECT_RATIO_END:].view("<f2").reshape(shape) for row in rows]
    )


def create_thumbnail_views(
    data: ClassifierTrainingData,
    image_indices: np.ndarray,
    seed: int,
    photo_probability: float,
    size: int = THUMBNAIL_SIZE,
) -> ClassifierInputs:
    """Augment the thumbnail of each of `image_indices`. These views are too cheap to cache."""
    inputs, views = data.inputs, np.empty((len(image_indices), size, size, 3), np.uint8)
    aspect_ratios, rng = np.empty(len(views), np.float32), np.random.default_rng(seed)
    with create_progress_bar("Augmenting", len(views), "view") as bar:
        for row, image in enumerate(image_indices):
            thumbnail, ratio = inputs.thumbnails[image], float(inputs.aspect_ratios[image])
            pixels = restore_aspect_ratio(thumbnail, ratio, _THUMBNAIL_VIEW_SOURCE_SIZE)
            views[row], aspect_ratios[row] = create_augmented_view(
                pixels, rng, size, photo_probability, bool(data.rectifier)
            )
            bar.update()
    return ClassifierInputs(views, aspect_ratios)


def _pack_row(pixels: np.ndarray, aspect_ratio: float) -> np.ndarray:
    return np.append(resize_pixels(pixels), np.array([aspect_ratio], "<f4").view(np.uint8))
