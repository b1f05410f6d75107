"""The result types of an audit, and the kinds of finding."""

from dataclasses import dataclass, field
from pathlib import Path

from cutline.utils.tabular_result import TabularResult

FINDING_KINDS = {
    "missing": "The file does not exist, or its download failed.",
    "unreadable": "The file cannot be decoded as an image.",
    "blank": "A placeholder or a solid color instead of a real image.",
    "leak": "The same image is in two splits, which inflates a model's scores.",
    "duplicate": "A copy of another image, possibly resized, recompressed or cropped.",
    "look_alike": "A distinct image that differs only in fine detail from one in another split.",
    "unmatched_row": "A row that has no image.",
    "unmatched_picture": "An image that no row refers to.",
    "empty_caption": "The caption is empty.",
    "caption_mismatch": "The caption matches this image no better than a random image.",
    "outlying_caption": "The caption is a placeholder, is garbled, or has an extreme length.",
    "repeated_caption": "The same caption is on another image, or twice on this one.",
    "tiny": "The image's resolution is very low.",
    "greyscale": "A greyscale image in a dataset that is mostly in color.",
    "class_imbalance": "Some values of a column have very few images.",
}
"""The description of each kind, in report order."""


@dataclass(frozen=True)
class Finding:
    """One defect in a dataset."""

    kind: str
    """The type of defect, such as "blank", "duplicate" or "leak"."""
    file_name: str
    """The affected image. Empty if the finding is about the whole dataset."""
    detail: str = ""
    """The reason for the finding."""
    other: str | None = None
    """The image that this one duplicates, resembles or shares a caption with."""
    caption: str | None = None
    """The affected caption, if the finding is about one."""


@dataclass(frozen=True)
class CaptionFit:
    """How well one caption matches its image."""

    file_name: str
    """The image."""
    caption: str
    """The caption."""
    fit: float | None
    """Standard deviations above a caption on a random image. None if no word is a frequent one."""


@dataclass(frozen=True)
class AuditResult(TabularResult):
    """The result of `audit`."""

    _rows_field = "findings"

    folder: Path
    """The output directory, which holds the cleaned dataset and the reports."""
    pictures: int
    """The number of images in the input dataset."""
    kept: int
    """The number of images in the cleaned dataset."""
    splits: dict[str, int]
    """The number of images in each split of the cleaned dataset."""
    counts: dict[str, int]
    """The number of findings of each kind."""
    findings: list[Finding]
    """Every finding, grouped by kind."""
    fits: list[CaptionFit] = field(repr=False)
    """The rows of caption_fit.csv."""
