"""The rating model: ridge regression from image features, region counts and detail to ratings."""

import io
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np

from cutline.complexity.regions import COUNT_COLUMNS, COUNTS_VERSION, get_cached_region_counts
from cutline.complexity.results import RatingModelResult
from cutline.data.columns import parse_numeric_column
from cutline.data.dataset import Dataset, Reading, Sample, SkippedSample
from cutline.data.image_hashing import hash_images, log_skipped_samples
from cutline.data.images import load_picture
from cutline.errors import CutlineError
from cutline.evaluation.bootstrap import bootstrap_statistic, compute_interval
from cutline.evaluation.statistics import compute_pearson
from cutline.features.cache import get_or_compute_image_rows
from cutline.features.encoded_dataset import EncodedDataset, encode_samples
from cutline.features.extractor import FeatureExtractor, load_default_extractor
from cutline.features.store import FeatureStore
from cutline.inference.jobs.batch_job import Row
from cutline.inference.jobs.inputs import Inputs, collect_samples
from cutline.models.array_model import COMPLEXITY, ArrayModel
from cutline.utils.cache_directory import trim_cache_on_exit
from cutline.utils.devices import DeviceConfig
from cutline.utils.parallel import parallel_map
from cutline.utils.serialization import serialize

_MIN_IMAGE_COUNT, _FOLD_COUNT, _RESAMPLE_COUNT = 20, 10, 500
_RIDGE_ALPHA = 1.0
_BLOCK_WEIGHTS = (1, 1, 1, 0.4, 0.4)  # in the order of `_compute_feature_blocks`
_DETAIL_SIZES = (384, 192, 96, 48)
_COUNT_FEATURES = COUNT_COLUMNS[: COUNT_COLUMNS.index("grey")]
_IS_HUE_INVARIANT = np.isin(_COUNT_FEATURES, ("distinct_in_grey", "grey_safe_regions"))
_DEVICE = DeviceConfig("cpu", "int8")  # a stored model holds only the int8 encoder


def train_rating_model(
    dataset: Dataset, column: str, reading: Reading, seed: int, output: Path, directory: Path
) -> RatingModelResult:
    """Cross-validate and fit the model, and save it in `directory`, which becomes `output`."""
    cells = zip(dataset.items, parse_numeric_column(dataset, column, dataset.items), strict=True)
    rated_samples = [sample for sample, rating in cells if not np.isnan(rating)]
    _check_image_count(len(rated_samples), column)
    extractor = load_default_extractor()
    encoded, counts, _ = _encode_and_measure(rated_samples, extractor, reading)
    ratings = np.array(parse_numeric_column(dataset, column, encoded.samples))
    groups = encoded.compute_leakage_groups()
    _check_image_count(len(set(groups)), column)
    if ratings.min() == ratings.max():
        raise CutlineError(f"Every image has the same value in column '{column}': {ratings[0]:g}.")
    # Counts that depend on hue are zeroed, which gives them zero weight.
    color_blocks = _compute_feature_blocks(encoded, counts * _IS_HUE_INVARIANT)
    grey_blocks = _compute_greyscale_blocks(encoded, counts * _IS_HUE_INVARIANT, extractor)
    blocks = [np.vstack(pair) for pair in zip(color_blocks, grey_blocks, strict=True)]
    targets = np.tile(ratings, 2)
    predicted = _predict_out_of_fold(blocks, targets, groups * 2, seed)[: len(ratings)]
    resampled = bootstrap_statistic(
        lambda rows: compute_pearson(predicted[rows], ratings[rows]), len(ratings), _RESAMPLE_COUNT
    )
    config = {"reads": "pictures", "column": column, "encoder": serialize(extractor.config)}
    ArrayModel(directory, config, _fit_ridge(blocks, targets)).write(COMPLEXITY)
    extractor.copy_graph_to(directory)
    return RatingModelResult(
        output,
        column,
        len(ratings),
        float(compute_pearson(predicted, ratings)),
        compute_interval(resampled, interpolate=True),
        {
            name: float(compute_pearson(values, ratings))
            for name, values in zip(_COUNT_FEATURES, counts.T, strict=True)
        },
        list(zip(ratings.tolist(), predicted.tolist(), strict=True)),
    )


def rate_images(
    stored: ArrayModel, inputs: Inputs, reading: Reading
) -> tuple[list[Row], list[SkippedSample]]:
    samples, skipped = collect_samples(inputs, None, reading, None)
    with trim_cache_on_exit():
        extractor = FeatureExtractor.from_array_model(stored)
        encoded, counts, unreadable = _encode_and_measure(samples, extractor, reading)
        blocks = _compute_feature_blocks(encoded, counts)
    with stored.report_corruption():
        ratings = _predict_ratings(stored.arrays, blocks).tolist()
    return [
        {"file_name": sample.name, "rating": round(rating, 4)}
        for sample, rating in zip(encoded.samples, ratings, strict=True)
    ], skipped + unreadable


def _check_image_count(count: int, column: str) -> None:
    if count < _MIN_IMAGE_COUNT:
        raise CutlineError(
            f"A rating model needs {_MIN_IMAGE_COUNT} distinct images with a value in column "
            f"'{column}', but there are {count}."
        )


def _encode_and_measure(
    samples: Sequence[Sample], extractor: FeatureExtractor, reading: Reading
) -> tuple[EncodedDataset, np.ndarray, list[SkippedSample]]:
    """Return the encoded samples, their counts [images, `_COUNT_FEATURES`] and the skipped ones."""
    hashed_samples, skipped = hash_images(samples, reading.allow_private)
    encoded, unreadable = encode_samples(hashed_samples, extractor, _DEVICE)
    encoded.check_not_empty(skipped := skipped + unreadable)
    log_skipped_samples(skipped)
    counts = get_cached_region_counts(encoded.hashed_samples)[0].features.rows
    return encoded, np.array(counts)[:, : len(_COUNT_FEATURES)], skipped


def _compute_feature_blocks(encoded: EncodedDataset, counts: np.ndarray) -> list[np.ndarray]:
    """Return five [images, features] blocks.

    They are the summary token, the mean and the standard deviation of the patch tokens, the log
    counts and the detail features.
    """
    detail = get_or_compute_image_rows(
        FeatureStore(f"detail{COUNTS_VERSION}", (2 * len(_DETAIL_SIZES),), "<f4"),
        {content_hash: sample.path for sample, content_hash in encoded.hashed_samples},
        _compute_detail_features,
        "Measuring detail",
    )
    pooled = np.array(
        [
            [tokens[0], tokens[1:].mean(0, np.float32), tokens[1:].std(0, np.float32)]
            for tokens in encoded.features.rows
        ]
    )
    detail_rows = np.array([detail[content_hash] for content_hash in encoded.hashes])
    return [*pooled.swapaxes(0, 1), np.log1p(counts), detail_rows]


def _compute_greyscale_blocks(
    encoded: EncodedDataset, counts: np.ndarray, extractor: FeatureExtractor
) -> list[np.ndarray]:
    """Return the blocks of a greyscale copy of each image, which is given the same rating."""
    with tempfile.TemporaryDirectory() as directory:

        def write_copy(index: int) -> Sample:
            sample, path = encoded.samples[index], Path(directory, f"{index}.png")
            image = load_picture(sample.path, at_least=_DETAIL_SIZES[0]).convert("L")
            image.thumbnail((2 * _DETAIL_SIZES[0],) * 2)
            image.save(path, compress_level=1)
            return Sample(sample.name, path)

        copies = list(parallel_map(write_copy, range(len(encoded.samples))))
        hashed_copies, _ = hash_images(copies, allow_private=False)
        return _compute_feature_blocks(encode_samples(hashed_copies, extractor, _DEVICE)[0], counts)


def _compute_detail_features(path: Path) -> np.ndarray:
    """Return the log JPEG size and the root of the edge density at each of `_DETAIL_SIZES`."""
    image = load_picture(path, at_least=_DETAIL_SIZES[0]).resize((_DETAIL_SIZES[0],) * 2)
    features = []
    for size in _DETAIL_SIZES:
        (resized := image.resize((size, size))).save(jpeg := io.BytesIO(), "JPEG", quality=75)
        edges = cv2.Canny(np.asarray(resized.convert("L")), 80, 160)
        features += [np.log(jpeg.tell()), np.sqrt((edges > 0).mean())]
    return np.array(features, np.float32)


def _fit_ridge(blocks: Sequence[np.ndarray], ratings: np.ndarray) -> dict[str, np.ndarray]:
    """Fit on standardized blocks, and fold the scaling into the returned weights."""
    from sklearn.linear_model import Ridge

    scale = np.concatenate(
        [
            weight / np.sqrt(block.shape[1]) / np.where(block.std(0) > 1e-6, block.std(0), np.inf)
            for block, weight in zip(blocks, _BLOCK_WEIGHTS, strict=True)
        ]
    )
    ridge = Ridge(_RIDGE_ALPHA).fit(np.hstack(blocks) * scale, ratings)
    limits = np.array([ratings.min(), ratings.max()])
    return {"weights": ridge.coef_ * scale, "bias": np.array([ridge.intercept_]), "limits": limits}


def _predict_ratings(weights: Mapping[str, np.ndarray], blocks: Sequence[np.ndarray]) -> np.ndarray:
    return np.asarray(
        np.clip(np.hstack(blocks) @ weights["weights"] + weights["bias"], *weights["limits"])
    )


def _predict_out_of_fold(
    blocks: Sequence[np.ndarray], ratings: np.ndarray, groups: Sequence[int], seed: int
) -> np.ndarray:
    """Predict each rating with a model that is fitted without its leakage group."""
    unique_groups, group_indices = np.unique(groups, return_inverse=True)
    folds = np.random.default_rng(seed).permutation(len(unique_groups))[group_indices] % _FOLD_COUNT
    predicted = np.zeros_like(ratings)
    for is_test in (folds == fold for fold in np.unique(folds)):
        weights = _fit_ridge([block[~is_test] for block in blocks], ratings[~is_test])
        predicted[is_test] = _predict_ratings(weights, [block[is_test] for block in blocks])
    return predicted
