"""Checks of the images: duplicates, leaks, look-alikes across splits, size and greyscale."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from cutline.auditing.findings import Finding
from cutline.data.dataset import TEST, TRAIN, VALIDATION
from cutline.features.encoded_dataset import EncodedDataset

_MIN_IMAGE_SIZE = 64


def find_duplicates(
    encoded: EncodedDataset, blanks: Collection[int], resplit: bool
) -> tuple[list[tuple[int, Finding]], dict[int, int]]:
    """Return (index, finding) for each duplicate, and a map from its index to its original's.

    The original of a group is by preference captioned, then held out, so that a given test split
    does not change, then largest.
    """
    samples, areas = encoded.samples, encoded.image_statistics.sizes.prod(1)
    splits = [None if resplit else sample.split for sample in samples]
    findings, originals = [], {}
    for group in (group for group in encoded.matches.copy_groups if group[0] not in blanks):
        original = min(
            group,
            key=lambda index: (
                not samples[index].captions,
                _rank_split(splits[index]),
                -areas[index],
            ),
        )
        for index in (index for index in group if index != original):
            originals[index] = original
            name, other = samples[index].name, samples[original].name
            is_identical = encoded.hashes[index] == encoded.hashes[original]
            detail = "the files are identical" if is_identical else "it shows the same image"
            findings.append((index, Finding("duplicate", name, detail, other)))
            if splits[index] and splits[original] and splits[index] != splits[original]:
                detail = f"in {splits[index]}, and in {splits[original]}"
                findings.append((index, Finding("leak", name, detail, other)))
    return findings, originals


def find_split_look_alikes(
    encoded: EncodedDataset, kept_indices: Sequence[int], splits: Sequence[str | None]
) -> Iterator[Finding]:
    """Find the kept images that `splits` separates from a look-alike."""
    split_by_index = {
        index: split for index, split in zip(kept_indices, splits, strict=True) if split
    }
    for group in encoded.matches.look_alike_groups:
        members = sorted(
            (index for index in group if index in split_by_index),
            key=lambda index: _rank_split(split_by_index[index]),
        )
        for index in members[1:]:
            if (split := split_by_index[index]) != (other_split := split_by_index[members[0]]):
                name, other = encoded.samples[index].name, encoded.samples[members[0]].name
                yield Finding("look_alike", name, f"in {split}, and in {other_split}", other)


def find_low_quality_images(
    encoded: EncodedDataset, blanks: Collection[int]
) -> Iterator[tuple[int, Finding]]:
    """Yield (index, finding) for tiny images, and for greyscale ones unless those are the norm."""
    sizes, is_greyscale = encoded.image_statistics.sizes, encoded.image_statistics.is_greyscale
    for index in np.flatnonzero(sizes[:, 0] < _MIN_IMAGE_SIZE).tolist():
        detail = "{:.0f} by {:.0f} pixels".format(*sizes[index])
        yield index, Finding("tiny", encoded.samples[index].name, detail)
    for index in np.flatnonzero(is_greyscale & (is_greyscale.mean() <= 0.5)).tolist():
        if index not in blanks:
            yield index, Finding("greyscale", encoded.samples[index].name)


def _rank_split(split: str | None) -> int:
    """The lowest rank has priority as the original."""
    return {TEST: 0, VALIDATION: 1, TRAIN: 2}.get(split or "", 3)
