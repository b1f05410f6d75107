"""The results of `inspect`, and their summary in a few sentences."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cutline.data.dataset import Sample, SkippedSample
from cutline.errors import format_truncated_list
from cutline.features.similarity import Vectors

# Kaufman and Rousseeuw's (1990) interpretation of a mean silhouette.
_SEPARATION_LEVELS = ((0.7, "strongly"), (0.5, "clearly"), (0.25, "weakly"))
_MAX_SUMMARIZED_VALUES = 2


@dataclass(frozen=True)
class Cluster:
    """One k-medoids cluster."""

    medoid: str
    """File name of the medoid image."""
    pictures: int
    """Number of images in the cluster."""
    silhouette: float
    """Mean silhouette of those images."""


@dataclass(frozen=True)
class ClusterOverlap:
    """The images that have one column value and lie in one cluster."""

    cluster: int
    """Index of the cluster."""
    pictures: int
    """Number of such images."""
    mostly: str | None = None
    """Their majority value in the `explained_by` column, if there is one."""


@dataclass(frozen=True)
class ValueAnalysis:
    """How the images with one column value are distributed over the clusters."""

    value: str
    """The column value."""
    pictures: int
    """Number of images with this value."""
    silhouette: float
    """Their mean silhouette, with the column's values as labels."""
    medoids: int
    """Number of cluster medoids with this value."""
    parts: list[ClusterOverlap]
    """Clusters that hold at least 15% of these images, and at least three."""
    explained_by: str | None
    """Another column that explains why the value is split over several clusters."""


@dataclass(frozen=True)
class ProbeResult:
    """The cross-validated score of a linear probe that predicts a column from the embeddings."""

    accuracy: float
    """Balanced accuracy: the mean recall over the classes."""
    chance: float
    """Balanced accuracy of random guessing."""
    values: int
    """Number of classes."""
    pictures: int
    """Number of images used."""


@dataclass(frozen=True)
class ColumnAnalysis:
    """How well the embeddings separate the values of one column."""

    silhouette: float
    """Mean silhouette, with the column's values as labels."""
    pictures: int
    """Number of images that have a value. The others are excluded."""
    values: list[ValueAnalysis]
    """One entry per value, most frequent first."""
    probe: ProbeResult | None
    """Linear probe, if at least two values have enough images."""


@dataclass(frozen=True)
class ClusterAnalysis:
    """A k-medoids clustering of one set of embeddings."""

    curve: dict[int, float]
    """Mean silhouette for each number of clusters."""
    k: int
    """Selected number of clusters."""
    silhouette: float
    """Mean silhouette of all images with `k` clusters."""
    clusters: list[Cluster]
    """The clusters, largest first."""
    by: dict[str, ColumnAnalysis]
    """Analysis of each `by` column."""
    medoid_indices: list[int] = field(repr=False)
    labels: NDArray[np.intp] = field(repr=False)
    image_silhouettes: NDArray[np.float64] = field(repr=False)


@dataclass(frozen=True)
class ClusterSummary:
    """The scores by which embedding types are compared."""

    k: int
    """Selected number of clusters."""
    silhouette: float
    """Mean silhouette with `k` clusters."""
    silhouette_by: dict[str, float]
    """Mean silhouette for each `by` column."""


@dataclass(frozen=True)
class AttentionMap:
    """The decoder's attention for each word of one generated caption."""

    sample: Sample
    grid_size: int
    ocr_boxes: list[list[float]]
    """Center and size of each OCR word, as fractions of the image's width and height."""
    words: list[tuple[str, list[float], list[float]]]
    """Each word's text, its attention over the regions and then the OCR words, and for each OCR
    word the fraction of its probability due to copying."""


@dataclass(frozen=True)
class Neighbor:
    """A nearest neighbor of a query image."""

    file_name: str
    """Name of the image."""
    cosine: float
    """Cosine similarity to the query image."""
    index: int = field(repr=False)


@dataclass(frozen=True)
class ModelInspection:
    """The analysis of one model's or encoder's embeddings."""

    name: str
    """Name of the model or encoder."""
    embedding: str
    """Embedding type that was analyzed."""
    found: ClusterAnalysis
    """Clustering of the embeddings."""
    kinds: dict[str, ClusterSummary]
    """Scores for each available embedding type, on one random sample of the images."""
    trained_pictures: int
    """Number of inspected images that are in the model's training split."""
    trained_columns: dict[str, str]
    """For each `by` column that training had access to, how it was used."""
    neighbours: dict[str, list[Neighbor]]
    """Nearest neighbors of each `like` image."""
    vectors: Vectors = field(repr=False)
    attention_maps: list[AttentionMap] = field(repr=False)


@dataclass(frozen=True)
class InspectionResult:
    """The result of `inspect`."""

    folder: Path
    """Output directory."""
    split: str
    """Name of the inspected split, or `all`."""
    pictures: int
    """Number of inspected images."""
    summary: list[str]
    """The main findings, as sentences."""
    silhouette_by: dict[str, float]
    """Mean silhouette for each `by` column, from the first of `models`."""
    models: list[ModelInspection]
    """Analysis of `model`, then of `against`."""
    skipped: list[SkippedSample]
    """Samples that could not be read."""


def summarize_inspection(inspections: list[ModelInspection]) -> list[str]:
    analysis = inspections[0].found
    sentences = [
        f"With {inspections[0].name}, the {len(analysis.labels):,} images are "
        f"{_describe_separation(analysis.silhouette)} separated into {analysis.k} clusters "
        f"(silhouette {analysis.silhouette:.2f})."
    ]
    for name, column in analysis.by.items():
        sentences += _summarize_column(name, column)
    for other in inspections[1:]:
        column_scores = "".join(
            f", and {column.silhouette:.2f} by {name}" for name, column in other.found.by.items()
        )
        sentences.append(
            f"With {other.name}, the silhouette is {other.found.silhouette:.2f} "
            f"for {other.found.k} clusters{column_scores}."
        )
    for inspection in inspections:
        sentences += [f"{inspection.name} {use}." for use in inspection.trained_columns.values()]
        if count := inspection.trained_pictures:
            sentences.append(f"{inspection.name} was trained on {count:,} of these images.")
    return sentences


def _describe_separation(silhouette: float) -> str:
    return next((level for bound, level in _SEPARATION_LEVELS if silhouette > bound), "barely")


def _summarize_column(name: str, column: ColumnAnalysis) -> list[str]:
    text = (
        f"They are {_describe_separation(column.silhouette)} separated by {name} "
        f"({column.silhouette:.2f})."
    )
    if probe := column.probe:
        text += (
            f" A linear probe predicts {name} with {probe.accuracy:.0%} balanced accuracy "
            f"(chance: {probe.chance:.0%})."
        )
    if uncovered := [entry.value for entry in column.values if not entry.medoids]:
        text += (
            f" The medoids cover {len(column.values) - len(uncovered):,} of its "
            f"{len(column.values):,} values, and miss {format_truncated_list(uncovered, 3)}."
        )
    explained = [entry for entry in column.values if entry.explained_by]
    return [text] + [
        f"{entry.value} is split over {len(entry.parts)} clusters, by {entry.explained_by}: "
        f"{', '.join(dict.fromkeys(part.mostly for part in entry.parts if part.mostly))}."
        for entry in explained[:_MAX_SUMMARIZED_VALUES]
    ]
