"""Two-dimensional projections of embeddings, and the colors of their points."""

import colorsys
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cutline.evaluation.clustering import MAX_CLUSTERED_VECTORS, sample_indices
from cutline.features.similarity import Vectors

_PALETTE = (
    "#3b7dd8 #e8752a #35a35a #d8434e #9467d0 #a9744f #e06fb8 #1fb0bd "
    "#b0ad1f #5f6fa8 #f0b43c #2d7a6e"
).split()
_FALLBACK_COLOR = "#9aa0a6"
_QUANTILE_COUNT = 6
_MAX_LABEL_LENGTH = 24


@dataclass(frozen=True)
class Coloring:
    name: str
    colors: list[str]
    """One per point."""
    legend: list[tuple[str, str]]
    """(label, color) pairs."""


def project_pca(vectors: Vectors) -> Vectors:
    """Project `vectors` to [count, 2], on the principal components of a random sample of them.

    The result is scikit-learn's. `embed` would need a second longer to start if it imported that.
    """
    sample = vectors[sample_indices(len(vectors), MAX_CLUSTERED_VECTORS)]
    mean = sample.mean(0)
    components = np.linalg.eigh((sample - mean).T @ (sample - mean))[1][:, :-3:-1]
    # An eigenvector's sign depends on the LAPACK build, so make its largest entry positive.
    components *= np.sign(components[abs(components).argmax(0), [0, 1]])
    return np.asarray(vectors @ components - mean @ components, np.float32)


def project_umap(vectors: Vectors) -> Vectors:
    with warnings.catch_warnings(action="ignore"):
        from umap import UMAP

        reducer = UMAP(min(15, len(vectors) - 1), metric="cosine", init="pca", random_state=0)
        return np.asarray(reducer.fit_transform(vectors), np.float32)


def scale_to_unit_square(points: Vectors) -> Vectors:
    return np.asarray((points - points.min(0)) / np.ptp(points, axis=0).clip(1e-12))


def color_by_cluster(labels: Sequence[int], cluster_count: int) -> Coloring:
    extra_colors = (
        _format_hex_color(0.618 * index % 1, 0.45 + 0.1 * (index % 2))
        for index in range(cluster_count - len(_PALETTE))
    )
    colors = [*_PALETTE, *extra_colors][:cluster_count]
    legend = [(str(label), color) for label, color in enumerate(colors[: len(_PALETTE)])]
    return Coloring("cluster", [colors[label] for label in labels], legend)


def color_by_column(name: str, values: Sequence[str]) -> Coloring:
    """Give the most frequent values one color each, or color many distinct numbers by quantile."""
    counts, colors, labels = Counter(filter(None, values)), dict[str, str](), dict[str, str]()
    if len(counts) > len(_PALETTE) and all(map(_is_number, counts)):
        ranked = sorted(filter(None, values), key=float)
        for rank, value in enumerate(ranked):
            quantile = rank * _QUANTILE_COUNT // len(ranked) / (_QUANTILE_COUNT - 1)
            colors.setdefault(value, _format_hex_color(0.7 - 0.6 * quantile, 0.5))
            labels.setdefault(colors[value], f"from {value}")
    else:
        colors = dict(zip(dict(counts.most_common()), _PALETTE, strict=False))
        labels = {color: value for value, color in colors.items()}
    if len(colors) < len(set(values)):
        labels[_FALLBACK_COLOR] = "other or none"
    legend = [(label[:_MAX_LABEL_LENGTH], color) for color, label in labels.items()]
    return Coloring(name, [colors.get(value, _FALLBACK_COLOR) for value in values], legend)


def _is_number(value: str) -> bool:
    return value.removeprefix("-").replace(".", "", 1).isdecimal()


def _format_hex_color(hue: float, lightness: float) -> str:
    channels = colorsys.hls_to_rgb(hue, lightness, 0.65)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()
