"""The validated options of the segmenter and of the caption model."""

import math
from dataclasses import dataclass

from cutline.errors import CutlineError
from cutline.utils.parameter_names import format_parameter


@dataclass(frozen=True)
class SegmentationConfig:
    """The parameters of `measure`, which documents them. Their order is part of the cache key."""

    size: int = 560
    spatial_radius: int = 3
    range_radius: float = 10.0
    min_region: int = 300
    area_gap: float = 0.05
    colour_gap: float = 4.0

    def __post_init__(self) -> None:
        bounds = {
            "size": (0, 4000),
            "spatial_radius": (1, 32),
            "range_radius": (0.1, 200),
            "min_region": (0, math.inf),
            "area_gap": (0, 1),
            "colour_gap": (0, 200),
        }
        for name, (low, high) in bounds.items():
            if not low <= (value := getattr(self, name)) <= high:
                raise CutlineError(
                    f"{format_parameter(name)} must be from {low} to {high}, not {value}."
                )


@dataclass(frozen=True)
class CaptionModelConfig:
    """The parameters of `learn` that configure a caption model. `learn` documents them."""

    column: str | None = None
    regress: bool = False
    low: float | None = None
    high: float | None = None
    by: str | None = None
    only: str | None = None
    without_grey: bool = False
    mask_content: bool = False
    encoder: str = "google-bert/bert-base-uncased"
    layers: int = 4
    epochs: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, minimum in {"layers": 0, "seed": 0, "epochs": 1}.items():
            if (value := getattr(self, name)) is not None and value < minimum:
                raise CutlineError(
                    f"{format_parameter(name)} must be at least {minimum}, not {value}."
                )
        if self.regress and (self.low, self.high) != (None, None):
            raise CutlineError(
                f"{format_parameter('low')} and {format_parameter('high')} are class thresholds, "
                f"but {format_parameter('regress', True)} has no classes."
            )
