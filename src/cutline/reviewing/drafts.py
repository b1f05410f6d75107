"""A model's caption for an image, and the reading of such captions from a predictions file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cutline.data.dataset import Sample
from cutline.data.predictions import index_predictions, read_predictions
from cutline.errors import format_truncated_list
from cutline.inference.review_reasons import parse_reasons
from cutline.utils.progress import logger


@dataclass(frozen=True, slots=True)
class Draft:
    caption: str
    """Empty if the model could not read the image."""
    confidence: float | None = None
    review_reasons: Sequence[str] = ()
    error_probability: float | None = None
    generation: int = 0
    """The number of retrains that preceded it."""


def read_drafts(path: Path, samples: Sequence[Sample]) -> dict[Path, Draft]:
    """Return the predictions in the file at `path`, by image path."""
    matched, unmatched = index_predictions(read_predictions(path), samples)
    if unmatched:
        logger.warning(
            "%s has predictions for no image of the dataset: %s.",
            path,
            format_truncated_list([prediction.names[0] for prediction in unmatched]),
        )
    return {
        samples[index].path: Draft(
            prediction.caption,
            prediction.confidence,
            parse_reasons(prediction.review_reasons),
            prediction.error_probability,
        )
        for index, prediction in matched.items()
    }
