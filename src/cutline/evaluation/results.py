"""The results of `score` and `evaluate`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from cutline.evaluation.bootstrap import Difference
from cutline.evaluation.metrics.health import CaptionHealth
from cutline.utils.tabular_result import TabularResult

FACT_PREFIX = "fact:"
"""Prefixed to a column's name, it names the column's fact accuracy among the other metrics."""


@dataclass(frozen=True)
class ImageScores:
    """The sentence-level scores of one caption."""

    file_name: str
    """The image's name in the dataset."""
    caption: str
    """The predicted caption."""
    references: tuple[str, ...]
    """The references that it was scored against."""
    scores: dict[str, float | None]
    """The score by metric name. None where the metric is undefined."""


@dataclass(frozen=True)
class Slice:
    """The scores of the images that have one value of a column."""

    pictures: int
    """The number of images."""
    scores: dict[str, float]
    """The corpus-level score by metric name."""


@dataclass(frozen=True)
class Scores(TabularResult):
    """The result of `score` and `evaluate`."""

    _rows_field = "per_picture"

    pictures: int
    """The number of images scored."""
    scores: dict[str, float | None]
    """The corpus-level score by metric, on pycocoevalcap's scale. An undefined CIDEr is None."""
    facts: dict[str, float]
    """By column, the fraction of captions that state the image's value."""
    fact_pictures: dict[str, int]
    """By column, the number of images that have a value."""
    intervals: dict[str, tuple[float, float]]
    """The 95% bootstrap confidence interval by metric name."""
    against: dict[str, Difference]
    """The paired test against the other system, by metric name."""
    slices: dict[str, dict[str, Slice]]
    """The scores by column, then by value."""
    health: CaptionHealth
    """Diagnostics for degenerate captions."""
    signature: str
    """The version and settings, to quote with a score."""
    warnings: list[str]
    """The warnings that were logged."""
    missing: list[str]
    """The images that have references but no prediction."""
    extra: list[str]
    """The predictions that were not scored."""
    per_picture: list[ImageScores] = field(repr=False)
    """The scores of each image, or with `pairs` of each image and reference."""
    input_columns: list[str] = field(default_factory=list)
    """The columns that the model was given with each image, if the model is known."""
    input_facts: list[str] = field(default_factory=list)
    """The keys of `facts` that are input columns: they measure copying, not recognition."""

    @property
    def measures(self) -> dict[str, float | None]:
        """`scores` and `facts` together. A fact is named `fact:COLUMN`."""
        return self.scores | {FACT_PREFIX + column: value for column, value in self.facts.items()}

    def _iterate_rows(self) -> Iterator[dict[str, Any]]:
        for row in self.per_picture:
            texts = {"caption": row.caption, "references": list(row.references)}
            yield {"file_name": row.file_name, **texts, **row.scores}

    def _summarize_fields(self) -> dict[str, Any]:
        summary: dict[str, Any] = {"images": self.pictures}
        for name, value in self.measures.items():
            summary[name] = "undefined" if value is None else f"{value:.4f}"
            if interval := self.intervals.get(name):
                summary[name] += " ({:.4f} to {:.4f})".format(*interval)
            if test := self.against.get(name):
                summary[name] += f", difference {test.difference:+.4f}, p = {test.p_value:.3f}"
        if self.input_columns:
            summary["input columns"] = ", ".join(self.input_columns)
        return summary | {
            "health": self.health,
            "warnings": self.warnings,
            "signature": self.signature,
        }
