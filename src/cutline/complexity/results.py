"""The results of `measure`, `learn` and `predict`. Their field names are the JSON keys."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cutline.data.dataset import SkippedSample
from cutline.utils.tabular_result import TabularResult


@dataclass(frozen=True)
class MeasurementRow:
    """The region counts of one image."""

    file_name: str
    """The image's name in its input."""
    regions: int
    """The number of regions that the segmenter found."""
    distinct_regions: int
    """The number of regions that differ from the others in area or color."""
    distinct_in_grey: int
    """`distinct_regions` of a greyscale copy."""
    grey_safe_regions: int
    """`regions` of a greyscale copy, which is comparable between greyscale and color images."""
    grey: bool
    """Whether the image is greyscale."""
    complexity: str
    """The image's tercile in this run: `low`, `middle` or `high`."""


@dataclass(frozen=True)
class GreyscaleComparison:
    """The distinct regions of the color images, compared with those of their greyscale copies."""

    pictures: int
    """The number of color images."""
    median_in_colour: float
    """The median of `distinct_regions`."""
    median_in_grey: float
    """The median of `distinct_in_grey`."""
    spearman: float
    """Spearman's correlation between the two counts."""


@dataclass(frozen=True)
class MeasurementResult(TabularResult):
    """The result of `measure`."""

    _rows_field = "pictures"

    pictures: list[MeasurementRow]
    """A row for each image. Empty with `keep=False`."""
    skipped: list[SkippedSample]
    """The images that could not be measured."""
    count: int
    """The number of images measured."""
    grey: int
    """The number of greyscale images."""
    grey_test: GreyscaleComparison | None
    """How greyscale conversion changes the counts. None with under three color images."""


@dataclass(frozen=True)
class Estimate:
    """A test metric with its confidence interval."""

    value: float
    """Accuracy over captions for classification, or Pearson's r over images for regression."""
    interval: tuple[float, float]
    """The 95% bootstrap interval, resampling images."""
    balanced: float | None
    """Balanced accuracy. None for regression, or if the captions have only one class."""
    pictures: int
    """The number of test images."""


@dataclass(frozen=True)
class ShortcutCheck:
    """The model and a bag-of-words baseline on a subset of the test captions."""

    name: str
    """The subset."""
    model: Estimate | None
    """The model, which is trained once on all captions. None with under five test images."""
    words: Estimate | None
    """A bag-of-words model that is trained on the same subset of the train split."""
    words_across: Estimate | None = None
    """A bag-of-words model that is trained on the other subjects."""


@dataclass(frozen=True)
class CaptionModelResult:
    """The result of `learn` for a model that reads captions."""

    model: Path
    """The model directory."""
    measure: str
    """The test metric: `accuracy` or `pearson`."""
    test: Estimate
    """The model on the test split."""
    baseline: Estimate | None
    """A bag-of-words model on the test split."""
    thresholds: tuple[float, float] | None
    """The highest count of the simple class and the lowest of the complex. None for regression."""
    pictures: dict[str, int]
    """The number of images in each split."""
    captions_a_second: float
    """The training throughput."""
    checks: list[ShortcutCheck]
    """Metrics on all captions, without greyscale images, and with content words masked."""
    by: str | None
    """The subject column."""
    by_subject: list[ShortcutCheck]
    """Metrics within each of the most frequent subjects."""
    complex_words: list[str]
    """The words that raise the model's output most."""
    simple_words: list[str]
    """The words that lower the model's output most."""
    surest_complex: list[tuple[str, float, float]]
    """The test captions with the highest predictions: (caption, prediction, true count)."""
    surest_simple: list[tuple[str, float, float]]
    """The test captions with the lowest predictions: (caption, prediction, true count)."""
    test_pictures: list[str]
    """The names of the test images."""


@dataclass(frozen=True)
class RatingModelResult:
    """The result of `learn` for a model that rates images."""

    model: Path
    """The model directory."""
    column: str
    """The rating column."""
    pictures: int
    """The number of rated images."""
    pearson: float
    """The cross-validated Pearson's r between predictions and ratings."""
    interval: tuple[float, float]
    """The 95% bootstrap interval of `pearson`."""
    alone: dict[str, float]
    """Pearson's r between each count and the ratings, with nothing fitted."""
    points: list[tuple[float, float]] = field(repr=False)
    """Each image's rating and its out-of-fold prediction."""


@dataclass(frozen=True)
class PredictionResult(TabularResult):
    """The result of `predict`."""

    _rows_field = "predictions"

    answer: str
    """The key of the predicted value in each row: `probability`, `distinct_regions` or `rating`."""
    predictions: list[dict[str, Any]]
    """A row for each caption or image."""
    skipped: list[SkippedSample]
    """The images that could not be read."""
    count: int
    """The number of rows."""
