"""The head's ridge classifier on pooled encoder tokens, and its spot classifier on pixels."""

import math
from collections.abc import Sequence

import numpy as np

from cutline.classification.inputs import Arrays

_SPOT_COUNT, _KERNEL_BANDWIDTH, _PSEUDOCOUNT = 4, 0.03 * 255, 0.05
_MIN_IMAGES, _MAX_IMAGES, _MIN_IMAGES_PER_CLASS = 100, 4000, 10
_MAX_WITHIN_CLASS_RATIO = 0.6
_MISALIGNED_PERCENTILE = 0.5


def pool_tokens(tokens: Sequence[np.ndarray], regions: str) -> np.ndarray:
    """Return [images, pools, channels]: the summary token, and the mean of each of `regions`."""
    grid_size = math.isqrt(len(tokens[0]) - 1)
    rows, columns = np.divmod(np.arange(grid_size**2), grid_size)
    upper, lower = rows < grid_size / 2, rows >= grid_size // 2
    middle = (columns >= grid_size // 4) & (columns < grid_size - grid_size // 4)
    masks = {
        "middle": [upper & middle, lower & middle],
        "halves": [upper, lower],
        "mean": [upper | lower],
        "none": [],
    }[regions]
    pooling = np.zeros((1 + len(masks), 1 + grid_size**2), np.float32)
    pooling[0, 0] = 1
    for index, mask in enumerate(masks, 1):
        pooling[index, 1:] = mask / mask.sum()
    return np.stack([pooling @ image_tokens.astype(np.float32) for image_tokens in tokens])


def fit_head(
    pooled: np.ndarray,
    labels: np.ndarray,
    class_count: int,
    example_weights: np.ndarray,
    penalty: float,
) -> Arrays:
    """Scale each pool to unit total variance, fit, and fold the scaling into the weights."""
    from sklearn.linear_model import Ridge

    scales = np.sqrt(pooled.var(0).sum(-1, keepdims=True)) + 1e-6
    ridge = Ridge(penalty, solver="cholesky", copy_X=False).fit(
        (pooled / scales).reshape(len(pooled), -1),
        np.eye(class_count, dtype=np.float32)[labels],
        example_weights,
    )
    weight = (ridge.coef_.reshape(class_count, *pooled.shape[1:]) / scales).reshape(class_count, -1)
    return {"head.weight": weight.T, "head.bias": ridge.intercept_}


def compute_head_logits(arrays: Arrays, pooled: np.ndarray) -> np.ndarray:
    weight = arrays["head.weight"]
    return np.asarray(pooled.reshape(-1, len(weight)) @ weight + arrays["head.bias"])


def fit_spots(thumbnails: np.ndarray, labels: np.ndarray) -> Arrays:
    """Fit a kernel vote on the colors of the few most discriminative pixels.

    It separates classes that differ by a small mark at a fixed position, in aligned images such as
    scans of one layout. It returns no arrays if there are too few images, or no such pixel.
    """
    step = math.ceil(len(labels) / _MAX_IMAGES)
    thumbnails, labels = thumbnails[::step], labels[::step]
    if len(labels) < max(_MIN_IMAGES, _MIN_IMAGES_PER_CLASS * len(set(labels))):
        return {}
    pixels = thumbnails.reshape(len(labels), -1, 3)
    within_class = sum(_sum_deviations(pixels[labels == label]) for label in set(labels))
    ratios = (within_class + 1) / (_sum_deviations(pixels) + 1)
    if ratios.min() > _MAX_WITHIN_CLASS_RATIO:
        return {}
    positions, mean_image = ratios.argsort()[:_SPOT_COUNT], thumbnails.mean(0, np.float32)
    alignments = _compute_alignments(thumbnails, mean_image)
    return {
        "spots.places": positions,
        "spots.colours": pixels[:, positions].reshape(len(labels), -1),
        "spots.labels": labels,
        "spots.layout": mean_image,
        "spots.least": np.percentile(alignments, [_MISALIGNED_PERCENTILE]),
    }


def compute_spot_logits(arrays: Arrays, thumbnails: np.ndarray, class_count: int) -> np.ndarray:
    """Return [images, classes], with zeros for an image that does not match the layout."""
    spots = thumbnails.reshape(len(thumbnails), -1, 3)[:, arrays["spots.places"]]
    queries = spots.reshape(len(spots), -1).astype(float)  # [images, spots * 3]
    references = arrays["spots.colours"].astype(float)
    distances = (queries**2).sum(1)[:, None] + (references**2).sum(1) - 2 * queries @ references.T
    kernel = np.exp(-distances / queries.shape[1] / (2 * _KERNEL_BANDWIDTH**2))
    votes = kernel @ np.eye(class_count)[arrays["spots.labels"]]
    is_aligned = _compute_alignments(thumbnails, arrays["spots.layout"]) >= arrays["spots.least"]
    return np.asarray(np.log1p(votes / _PSEUDOCOUNT) * is_aligned[:, None])


def _sum_deviations(pixels: np.ndarray) -> np.ndarray:
    """Reduce [images, positions, 3] to each position's total absolute deviation from its median."""
    return np.asarray(np.abs(pixels - np.median(pixels, axis=0).astype(np.int16)).sum((0, 2)))


def _compute_alignments(thumbnails: np.ndarray, mean_image: np.ndarray) -> np.ndarray:
    """Return the cosine similarity of each thumbnail's gradients to those of `mean_image`."""

    def compute_gradients(pixels: np.ndarray) -> np.ndarray:
        intensity = pixels.sum(-1, dtype=np.float32)
        gradients = np.concatenate([np.diff(intensity, axis=axis).ravel() for axis in (0, 1)])
        return np.asarray(gradients / (np.linalg.norm(gradients) + 1e-6))

    reference = compute_gradients(mean_image)
    return np.array([compute_gradients(thumbnail) @ reference for thumbnail in thumbnails])
