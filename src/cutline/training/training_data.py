"""The images of a training run: loading, subsampling, splitting and the validation index."""

import contextlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from cutline.data.dataset import (
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
    Dataset,
    HashedSamples,
    Reading,
    Sample,
    SkippedSample,
)
from cutline.data.image_hashing import hash_images, log_skipped_samples
from cutline.data.in_memory import DataSource
from cutline.data.input_columns import bind_input_columns
from cutline.data.loading import read_model_dataset
from cutline.data.splits import DEFAULT_RATIOS, SPLIT_VERSION, Ratios, assign_splits
from cutline.errors import CutlineError, format_truncated_list
from cutline.features.duplicates.leakage import find_leaked_copies
from cutline.features.encoded_dataset import EncodedDataset
from cutline.models.model_directory import CAPTIONER_WEIGHTS, SPLIT_FILE, ModelDirectory
from cutline.tokenization.placeholders import RowPlaceholders
from cutline.training.input_columns import find_quoted_columns, select_input_columns
from cutline.utils.atomic_io import atomic_write_text
from cutline.utils.cache_directory import get_cache_path
from cutline.utils.hashing import hash_files, hash_value
from cutline.utils.parameter_names import PARENT_MODEL_LABEL, format_parameter
from cutline.utils.parsing import parse_json
from cutline.utils.progress import logger

_MIN_IMAGES = 3
_MIN_VALIDATION_IMAGES = 100  # with `limit`; scores on fewer images are mostly noise
_MAX_INDEXED_IMAGES = 5000
_FITTED_SPLITS = (TRAIN, VALIDATION, None)


@dataclass(frozen=True)
class TrainingData:
    dataset: Dataset
    samples: HashedSamples
    """(sample, content hash) pairs. A sample's split is None until it is assigned."""
    skipped: list[SkippedSample]
    uncaptioned_samples: HashedSamples = field(default_factory=list)
    """Held-out images with no caption. Their copies must not be trained on either."""
    split_version: int = SPLIT_VERSION
    is_distilled: bool = False
    """Whether a teacher model wrote training captions."""
    input_columns: Sequence[str] = ()
    quoted_columns: Sequence[str] = ()
    """The columns whose values the captions state, whether or not they are inputs."""

    def __post_init__(self) -> None:
        if (count := len(self.fitted_samples)) < _MIN_IMAGES:
            skipped = self.skipped
            cause = f" {len(skipped):,} were skipped. The first: {skipped[0]}." if skipped else ""
            raise CutlineError(
                f"Training needs {_MIN_IMAGES} or more readable images with captions, "
                f"and {self.dataset.source} has {count}.{cause}"
            )

    @classmethod
    def load(
        cls,
        data: DataSource,
        reading: Reading | None,
        limit: int | None,
        parent: ModelDirectory | None = None,
    ) -> Self:
        """Read and hash the captioned images, keeping about `limit` for training."""
        if limit is not None and limit < _MIN_IMAGES:
            raise CutlineError(f"{format_parameter('limit', limit)} must be {_MIN_IMAGES} or more.")
        dataset = read_model_dataset(
            data, reading or Reading(), parent.config.caption_column if parent else None
        )
        allow_private = bool(reading and reading.allow_private)
        samples, unreadable = hash_images(_select_usable_samples(dataset), allow_private)
        uncaptioned_samples, _ = hash_images(
            [
                sample
                for sample in dataset.items
                if sample.split not in _FITTED_SPLITS and not sample.captions
            ],
            allow_private,
        )
        # Sorting by content makes the run independent of row order and file names.
        samples.sort(key=lambda pair: (pair[1], pair[0].captions))
        training_data = cls(dataset, samples, [*unreadable, *dataset.problems], uncaptioned_samples)
        log_skipped_samples(training_data.skipped)
        return training_data._subsample(limit) if limit else training_data

    def select_columns(
        self, requested: Sequence[str], image_only: bool, parent: ModelDirectory | None
    ) -> Self:
        """Set `input_columns` to those `requested`, or else to the parent's or the detected."""
        if requested and image_only:
            raise CutlineError(
                f"{format_parameter('input_columns')} cannot be used with "
                f"{format_parameter('image_only', True)}."
            )
        samples = [sample for sample, _ in self.fitted_samples]
        quoted = find_quoted_columns(self.dataset.columns, samples)
        requested_columns = requested if requested or image_only else None
        columns = select_input_columns(self.dataset, quoted, requested_columns, parent)
        hashes = {sample.path: content_hash for sample, content_hash in self.samples}
        dataset = self.dataset.with_items(sample for sample, _ in self.samples)
        # Rows that share an image, such as a product's variants, may differ in these columns.
        rows = bind_input_columns(dataset, (), columns).items
        return replace(
            self,
            samples=[(row, hashes[row.path]) for row in rows],
            input_columns=columns,
            quoted_columns=quoted,
        )

    def list_templates(self, sample: Sample) -> tuple[str, ...]:
        """Return the captions of `sample` as the model learns them, with placeholders."""
        if not self.input_columns:
            return sample.captions
        placeholders = RowPlaceholders(self.input_columns, sample.columns)
        return tuple(map(placeholders.insert, sample.captions))

    @property
    def fitted_samples(self) -> HashedSamples:
        """The train, validation and unassigned samples. Test images are never encoded."""
        return [pair for pair in self.samples if pair[0].split in _FITTED_SPLITS]

    @property
    def split_ratios(self) -> Ratios | None:
        """The ratios by which to assign splits, or None if the dataset has a validation split."""
        splits = {sample.split for sample, _ in self.samples}
        if VALIDATION in splits:
            return None
        return DEFAULT_RATIOS if splits == {None} else (90, 10, 0)

    @property
    def has_test_split(self) -> bool:
        """Whether there are test images, or will be once the splits are assigned."""
        splits = {sample.split for sample, _ in self.samples}
        return TEST in splits or splits == {None}

    @property
    def expected_train_captions(self) -> list[tuple[str, ...]]:
        """The captions of the train split by image, or of 80% of the images if it is unassigned."""
        return [
            sample.captions
            for index, (sample, _) in enumerate(self.samples)
            if sample.split == TRAIN or (sample.split is None and index % 5)
        ]

    def compute_input_hashes(self, parent: ModelDirectory | None) -> dict[str, str]:
        """Return the resume fingerprint's hashes of the data and `parent`, by stored label."""
        rows = [
            (content_hash, sample.captions, sample.split) for sample, content_hash in self.samples
        ]
        cells = [
            [name, *self.dataset.get_column(name, (sample for sample, _ in self.samples))]
            for name in self.input_columns
        ]
        return {
            "the data": hash_value([*rows, *cells]),
            PARENT_MODEL_LABEL: hash_files([parent.get_file(CAPTIONER_WEIGHTS)] if parent else []),
        }

    def exclude_leaks(self) -> Self:
        """Move the copies of held-out images from `samples` to `skipped`."""
        leaks = find_leaked_copies([*self.samples, *self.uncaptioned_samples])
        if not leaks:
            return self
        samples = [pair for index, pair in enumerate(self.samples) if index not in leaks]
        if not any(sample.split in (TRAIN, None) for sample, _ in samples):
            raise CutlineError(
                f"Every training image in {self.dataset.source} is a copy of a held-out image. "
                "Give the splits distinct images, or remove the splits."
            )
        return self._replace_samples(samples, list(leaks.values()))

    def replace_fitted_samples(
        self, samples: HashedSamples, skipped: Sequence[SkippedSample] = ()
    ) -> Self:
        test_samples = [pair for pair in self.samples if pair[0].split not in _FITTED_SPLITS]
        return self._replace_samples([*samples, *test_samples], skipped)

    def assign_splits(
        self, encoded: EncodedDataset, ratios: Ratios, seed: int, parent: ModelDirectory | None
    ) -> Self:
        """Split the encoded `fitted_samples`. An image in `parent`'s record keeps its split."""
        target_splits = {name for name, ratio in zip(SPLITS, ratios, strict=True) if ratio}
        records = parent.split_records if parent else []
        # Train sorts last, so it wins for an image that was recorded in two splits.
        previous_splits = {
            record.hash: record.split
            for record in sorted(records, key=lambda record: record.split == TRAIN)
            if record.split in target_splits
        }
        groups = encoded.compute_leakage_groups(split_version=self.split_version)
        splits = assign_splits(
            encoded.hashes, groups, ratios, seed, previous_splits=previous_splits
        )
        samples = [
            (replace(sample, split=split), content_hash)
            for (sample, content_hash), split in zip(encoded.hashed_samples, splits, strict=True)
        ]
        return self.replace_fitted_samples(samples)

    def _replace_samples(self, samples: HashedSamples, skipped: Sequence[SkippedSample]) -> Self:
        log_skipped_samples(skipped)
        return replace(self, samples=samples, skipped=[*skipped, *self.skipped])

    def _subsample(self, limit: int) -> Self:
        """Keep about `limit` training images, and the same fraction of the validation images."""
        ratios, samples = self.split_ratios, []
        train_count = sum(sample.split in (TRAIN, None) for sample, _ in self.samples)
        fraction = limit / (
            train_count * ratios[0] / sum(ratios) if ratios else max(train_count, 1)
        )
        for split in dict.fromkeys(sample.split for sample, _ in self.samples):
            members = [pair for pair in self.samples if pair[0].split == split]
            count = math.ceil(round(fraction * len(members), 6))
            if split == VALIDATION:
                count = max(count, min(limit, _MIN_VALIDATION_IMAGES))
            samples += members[:count] if split in _FITTED_SPLITS else members
        return replace(self, samples=sorted(samples, key=lambda pair: pair[1]))


def _select_usable_samples(dataset: Dataset) -> list[Sample]:
    """Return the samples that have a caption and, if the dataset has splits, a split."""
    samples = [sample for sample in dataset.items if sample.captions]
    if not samples:
        advice = ""
        if empty := [skipped for skipped in dataset.problems if skipped.kind == "empty_caption"]:
            advice = f" The first: {empty[0]}."
        elif dataset.columns:
            columns = format_truncated_list(dataset.columns, 20)
            advice = f" Name the column with {format_parameter('caption_column')}: {columns}."
        raise CutlineError(f"{dataset.source} has images but no captions.{advice}")
    if set(dataset.splits) <= {TRAIN}:
        samples = [replace(sample, split=None) for sample in samples]
    elif TRAIN not in dataset.splits:
        raise CutlineError(
            f"{dataset.source} has no train split. It has: {', '.join(dataset.splits)}."
        )
    elif names := [sample.name for sample in samples if not sample.split]:
        logger.info("Excluded, as they have no split: %s.", format_truncated_list(names, 3))
        samples = [sample for sample in samples if sample.split]
    for split in sorted(set(dataset.splits) - set(SPLITS)):
        names = [sample.name for sample in samples if sample.split == split]
        logger.warning(
            "Not trained on, as their split is '%s': %s.", split, format_truncated_list(names, 3)
        )
    return samples


def save_validation_index(model_directory: Path, samples: Sequence[Sample]) -> None:
    """Record the paths and captions of the validation images in the cache, as models get shared."""
    rows = [
        [str(sample.path.resolve()), sample.captions, dict(sample.input_values)]
        for sample in samples[:_MAX_INDEXED_IMAGES]
    ]
    atomic_write_text(_get_index_path(model_directory, writable=True), json.dumps(rows))


def load_validation_index(model_directory: Path) -> list[Sample]:
    """Return the validation samples whose files still exist, or none if the index was evicted."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return [
            Sample(path, Path(path), tuple(captions), input_values=dict(*values))
            for path, captions, *values in parse_json(_get_index_path(model_directory).read_bytes())
            if Path(path).is_file()
        ]
    return []


def _get_index_path(model_directory: Path, writable: bool = False) -> Path:
    split_hash = hash_files([model_directory / SPLIT_FILE])
    return get_cache_path("tables", f"validation-{split_hash}.json", writable)
