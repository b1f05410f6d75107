"""A dataset's samples with their content hashes and features: the first step of most commands."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from cutline.data.dataset import Sample, SkippedSample
from cutline.data.image_hashing import create_skipped_sample
from cutline.data.splits import SPLIT_VERSION, compute_leakage_groups, link_by_value
from cutline.errors import CutlineError, PictureError
from cutline.features.cache import EstimateCallback, RowOrError, get_cached_features
from cutline.features.duplicates.detection import ImageMatches
from cutline.features.extractor import FeatureExtractor
from cutline.features.image_statistics import (
    ImageStatistics,
    get_statistics_rows,
    stack_statistics_rows,
)
from cutline.features.store import FeatureRows
from cutline.utils.devices import DeviceConfig


@dataclass(frozen=True)
class EncodedDataset:
    samples: list[Sample]
    hashes: list[str]
    features: FeatureRows

    @property
    def hashed_samples(self) -> list[tuple[Sample, str]]:
        return list(zip(self.samples, self.hashes, strict=True))

    def select(self, indices: Sequence[int]) -> "EncodedDataset":
        return EncodedDataset(
            [self.samples[index] for index in indices],
            [self.hashes[index] for index in indices],
            self.features.select(indices),
        )

    def check_not_empty(self, skipped: Sequence[SkippedSample]) -> None:
        if not self.samples:
            raise CutlineError(f"No image could be read.{f' {skipped[0]}.' if skipped else ''}")

    @cached_property
    def image_statistics(self) -> ImageStatistics:
        return stack_statistics_rows(get_statistics_rows(self.hashed_samples))

    @cached_property
    def matches(self) -> ImageMatches:
        return ImageMatches(
            self.hashed_samples, self.image_statistics, self.features.stack_pooled_tokens()
        )

    def compute_leakage_groups(
        self,
        extra_links: Iterable[tuple[int, int]] = (),
        indices: Sequence[int] | None = None,
        *,
        split_version: int = SPLIT_VERSION,
    ) -> list[int]:
        """Return `data.splits.compute_leakage_groups`, with look-alikes also linked.

        With `indices`, only those samples are grouped, and `extra_links` index that subset.
        """
        indices = range(len(self.samples)) if indices is None else indices
        subset, matches = self.select(indices), self.matches
        groups = matches.find_groups_v1() if split_version == 1 else matches.look_alike_groups
        group_ids = {index: group_id for group_id, group in enumerate(groups, 1) for index in group}
        links = [*link_by_value(map(group_ids.get, indices)), *extra_links]
        return compute_leakage_groups(subset.samples, subset.hashes, links)


def encode_samples(
    hashed_samples: Sequence[tuple[Sample, str]],
    extractor: FeatureExtractor,
    device_config: DeviceConfig,
    on_estimate: EstimateCallback = lambda seconds: None,
) -> tuple[EncodedDataset, list[SkippedSample]]:
    """Return the samples that could be encoded, and the reason for each of the others."""
    paths = {content_hash: sample.path for sample, content_hash in hashed_samples}
    return build_encoded_dataset(
        hashed_samples, get_cached_features(paths, extractor, device_config, on_estimate)
    )


def build_encoded_dataset(
    hashed_samples: Sequence[tuple[Sample, str]], rows_by_hash: Mapping[str, RowOrError]
) -> tuple[EncodedDataset, list[SkippedSample]]:
    """Pair each sample with its row. A sample whose row is an error is skipped."""
    valid, skipped = [], []
    for sample, content_hash in hashed_samples:
        if isinstance(row := rows_by_hash[content_hash], PictureError):
            skipped.append(create_skipped_sample(sample, row))
        else:
            valid.append((sample, content_hash, row))
    return EncodedDataset(
        [sample for sample, _, _ in valid],
        [content_hash for _, content_hash, _ in valid],
        FeatureRows([row for _, _, row in valid]),
    ), skipped
