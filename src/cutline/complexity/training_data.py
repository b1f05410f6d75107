"""The caption model's data: captioned samples with their region counts, targets and splits."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cutline.complexity.config import CaptionModelConfig
from cutline.complexity.regions import correct_greyscale_counts, get_cached_region_counts
from cutline.data.columns import parse_numeric_column
from cutline.data.dataset import SPLITS, TEST, TRAIN, VALIDATION, Dataset, Reading, Sample
from cutline.data.image_hashing import hash_images, log_skipped_samples
from cutline.data.names import normalize_name
from cutline.data.splits import Ratios, assign_splits, compute_leakage_groups
from cutline.errors import CutlineError
from cutline.features.duplicates.leakage import find_leaked_copies
from cutline.utils.parameter_names import format_parameter

type Mask = NDArray[np.bool_]
type Examples = list[tuple[str, float, int]]
"""Captions, each with a sigmoid target from 0 to 1 and the index of its image."""

MIN_IMAGES_PER_SPLIT = 5

_DEFAULT_COUNT_COLUMN, _GREY_SAFE_COLUMN = "distinct_regions", "grey_safe_regions"
_SUBJECT_COLUMNS = ("supercategories", "supercategory", "categories", "category", "label")
_DEFAULT_CLASS_PERCENTILES = (10, 90)
_GREYSCALE_PATTERN = re.compile(
    r"black[ -]*(and|&)[ -]*white|\bb ?[&/] ?w\b|gr[ae]yscale|monochrom", re.IGNORECASE
)
_TANH_SCALE = 80  # the regression target is tanh(count / _TANH_SCALE)


@dataclass(frozen=True)
class TargetScale:
    thresholds: tuple[float, float] | None
    """The highest count of the simple class and the lowest of the complex. None for regression."""

    @property
    def output_column(self) -> str:
        return "probability" if self.thresholds else "distinct_regions"

    def encode_counts(self, counts: np.ndarray) -> np.ndarray:
        """Return targets from 0 to 1, or NaN for a count that is in neither class."""
        if self.thresholds is None:
            return np.asarray(np.tanh(counts / _TANH_SCALE), np.float32)
        low, high = self.thresholds
        return np.select([counts <= low, counts >= high], [0, 1], np.nan).astype(np.float32)

    def decode_logits(self, logits: np.ndarray) -> np.ndarray:
        """Return probabilities of the complex class, or counts for regression."""
        sigmoid = (1 + np.tanh(logits.astype(np.float64) / 2)) / 2
        return np.asarray(
            sigmoid if self.thresholds else _TANH_SCALE * np.arctanh(sigmoid.clip(max=1 - 1e-6))
        )


@dataclass(frozen=True)
class CountDataset:
    """Samples, each in a split and with a region count."""

    source: Dataset
    samples: list[Sample]
    counts: np.ndarray
    is_greyscale: Mask
    """True if the pixels are known to be greyscale, or if a caption says so."""

    def select_rows(self, mask: Mask) -> Self:
        return replace(
            self,
            samples=[self.samples[row] for row in np.flatnonzero(mask)],
            counts=self.counts[mask],
            is_greyscale=self.is_greyscale[mask],
        )

    def get_split_mask(self, split: str) -> Mask:
        return np.array([sample.split == split for sample in self.samples], bool)

    def find_subject_column(self) -> str | None:
        return _find_column(self.source, *_SUBJECT_COLUMNS)

    def get_subjects(self, column: str) -> list[list[str]]:
        """Return each sample's subjects, which a cell separates with `;` or `|`."""
        cells = self.source.get_column(column, self.samples)
        return [list(filter(None, re.split(r"\s*[;|]\s*", cell.casefold()))) for cell in cells]

    def fit_target_scale(self, config: CaptionModelConfig) -> TargetScale:
        train_counts = self.counts[self.get_split_mask(TRAIN)]
        if config.regress or not len(train_counts):
            if (train_counts < 0).any():
                raise CutlineError(
                    f"{format_parameter('regress', True)} needs counts of at least 0, "
                    f"but the column contains {train_counts.min():g}."
                )
            return TargetScale(None)
        low, high = _choose_thresholds(train_counts, config)
        if not low < high:
            raise CutlineError(
                f"The classes overlap: {format_parameter('low', low)} must be less than "
                f"{format_parameter('high', high)}."
            )
        return TargetScale((low, high))


def find_count_column(dataset: Dataset, config: CaptionModelConfig) -> str | None:
    return config.column or _find_column(dataset, _DEFAULT_COUNT_COLUMN)


def load_count_dataset(
    dataset: Dataset, config: CaptionModelConfig, reading: Reading
) -> CountDataset:
    """Read each captioned sample's count from a column, or else measure it. Assign the splits."""
    samples = [sample for sample in dataset.items if sample.captions]
    if not samples:
        raise CutlineError(
            f"{dataset.source} has no captions. "
            f"To learn ratings from its images, pass {format_parameter('ratings')}."
        )
    if column := find_count_column(dataset, config):
        keys = [sample.name for sample in samples]
        counts, is_greyscale = _read_counts(dataset, samples, column)
    else:
        samples, keys, counts, is_greyscale = _measure_counts(dataset, samples, reading)
    is_greyscale |= [any(map(_GREYSCALE_PATTERN.search, sample.captions)) for sample in samples]

    splits = [sample.split if sample.split in SPLITS else None for sample in samples]
    if not set(splits) >= set(SPLITS):
        # A missing held-out split is taken from the train split and the samples with none.
        ratios = (80, 10 * (VALIDATION not in splits), 10 * (TEST not in splits))
        rows = [row for row, split in enumerate(splits) if split in (None, TRAIN)]
        if all(sample.path == dataset.source and len(sample.captions) == 1 for sample in samples):
            assigned = _assign_splits_by_count(dataset, counts[rows], ratios, config)
        else:
            # Unrelated photos often share a caption, and their counts are independent.
            groups = compute_leakage_groups(samples, keys, link_captions=False)
            assigned = assign_splits(
                [keys[row] for row in rows], [groups[row] for row in rows], ratios, config.seed
            )
        for row, split in zip(rows, assigned, strict=True):
            splits[row] = split
    samples = [replace(sample, split=split) for sample, split in zip(samples, splits, strict=True)]
    return CountDataset(dataset, samples, counts, is_greyscale).select_rows(~np.isnan(counts))


def _read_counts(dataset: Dataset, samples: list[Sample], column: str) -> tuple[np.ndarray, Mask]:
    counts = np.array(parse_numeric_column(dataset, column, samples))
    cells = (
        dataset.get_column("grey", samples)
        if _find_column(dataset, "grey")
        else [""] * len(samples)
    )
    is_greyscale = np.array([cell.lower() in ("true", "1", "yes") for cell in cells])
    is_default_column = normalize_name(column) == normalize_name(_DEFAULT_COUNT_COLUMN)
    if is_default_column and _find_column(dataset, _GREY_SAFE_COLUMN):
        grey_safe = np.array(parse_numeric_column(dataset, _GREY_SAFE_COLUMN, samples))
        counts = correct_greyscale_counts(counts, grey_safe, is_greyscale)
    return counts, is_greyscale


def _measure_counts(
    dataset: Dataset, samples: list[Sample], reading: Reading
) -> tuple[list[Sample], list[str], np.ndarray, Mask]:
    """Return the usable samples, their content hashes, their counts and which are greyscale."""
    hashed_samples, missing = hash_images(samples, reading.allow_private)
    leaks = find_leaked_copies(hashed_samples)
    measured, unreadable = get_cached_region_counts(
        [pair for index, pair in enumerate(hashed_samples) if index not in leaks]
    )
    if not measured.samples:
        raise CutlineError(
            f"No image of {dataset.source} can be measured ({[*missing, *unreadable][0]}). "
            f"If a column holds the counts, name it with {format_parameter('column')}."
        )
    log_skipped_samples([*missing, *unreadable, *leaks.values()])
    _, distinct, _, grey_safe, grey = np.array(measured.features.rows).T
    counts = correct_greyscale_counts(distinct, grey_safe, grey > 0)
    return measured.samples, measured.hashes, counts, grey > 0


def _assign_splits_by_count(
    dataset: Dataset, counts: np.ndarray, ratios: Ratios, config: CaptionModelConfig
) -> list[str]:
    """Split rows that name no image. An image's rows have one count, so equal counts stay together.

    The counts of the low class, the high class and the rest are split separately.
    """
    if not len(valid_counts := counts[~np.isnan(counts)]):
        return [TRAIN] * len(counts)
    low, high = _choose_thresholds(valid_counts, config)
    values = np.unique(valid_counts)
    strata = np.select([values <= low, values >= high], [0, 2], 1) * (not config.regress)
    # The final thresholds come from the train split, so counts near these may leave their class.
    if not config.regress:
        for indices in (np.flatnonzero(strata == 0), np.flatnonzero(strata == 2)[::-1]):
            strata[indices[max(len(SPLITS), len(indices) // 2) :]] = 1
    splits: dict[float, str] = {}
    for stratum in np.unique(strata):
        members = values[strata == stratum].tolist()
        if stratum != 1 and len(members) < len(SPLITS):
            raise CutlineError(
                f"{dataset.source} has no id column, and too few different counts to keep each "
                "image's captions in one split. Add an 'id' column with one value for each image."
            )
        assigned = assign_splits(list(map(repr, members)), None, ratios, config.seed)
        splits.update(zip(members, assigned, strict=True))
    return [splits.get(count, TRAIN) for count in counts.tolist()]


def _choose_thresholds(counts: np.ndarray, config: CaptionModelConfig) -> tuple[float, float]:
    low, high = np.percentile(counts, _DEFAULT_CLASS_PERCENTILES)
    return (
        float(low if config.low is None else config.low),
        float(high if config.high is None else config.high),
    )


def _find_column(dataset: Dataset, *names: str) -> str | None:
    columns = set(map(normalize_name, dataset.columns))
    return next((name for name in names if normalize_name(name) in columns), None)
