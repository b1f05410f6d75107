"""Split assignment, leakage grouping and the choice of evaluation images."""

import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from cutline.data.dataset import (
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
    Dataset,
    Reading,
    Sample,
    normalize_split_name,
)
from cutline.data.image_hashing import hash_images
from cutline.data.names import normalize_name
from cutline.errors import CutlineError, format_truncated_list
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger

type Ratios = tuple[float, float, float]

DEFAULT_RATIOS: Ratios = (80, 10, 10)
ALL_SPLITS = "all"
SPLIT_VERSION = 2
"""Version 1 neither grouped near-duplicates nor excluded copies of held-out images."""

_SIZE_TOLERANCE = 0.2
_MAX_IMAGES_PER_RARE_CAPTION = 50


# Split assignment


def parse_ratios(ratios: str | Sequence[float] | None) -> Ratios:
    """Parse and validate train, validation and test ratios, such as "80/10/10"."""
    ratios = ratios or DEFAULT_RATIOS
    parts = re.split(r"[\s/:,%]+", ratios.strip(" %")) if isinstance(ratios, str) else ratios
    error = CutlineError(
        f"{format_parameter('ratios', ratios)} must be three numbers from 0 up, for train, "
        "validation and test, such as 80/10/10."
    )
    try:
        train, validation, test = values = tuple(map(float, parts))
    except ValueError:
        raise error from None
    if min(values) < 0 or not 0 < sum(values) < math.inf:
        raise error
    return train, validation, test


def assign_splits(
    keys: Sequence[str],
    groups: Sequence[int] | None = None,
    ratios: Ratios = DEFAULT_RATIOS,
    seed: int = 0,
    strata: Sequence[str] | None = None,
    fixed_splits: Sequence[str | None] | None = None,
    previous_splits: Mapping[str, str | None] | None = None,
) -> list[str]:
    """Assign a split to each sample, keeping each group in one split.

    A group's split follows from a hash of its smallest key, so adding or removing other samples
    does not move it. Only when a split is over 20% off its target size do the groups nearest to
    its boundary change split.

    Args:
        keys: A stable key for each sample, normally its content hash.
        groups: A group id for each sample, from `compute_leakage_groups`. None groups nothing.
        ratios: The relative sizes of the train, validation and test splits.
        seed: Seeds the hash.
        strata: A stratum for each sample. Each stratum is split as exactly as its groups allow.
        fixed_splits: For each sample, a split that it keeps and its group joins, or None.
        previous_splits: Splits by key, from an earlier run. They override `fixed_splits`.
    """
    fractions = {name: ratio / sum(ratios) for name, ratio in zip(SPLITS, ratios, strict=True)}
    splits = [
        (previous_splits or {}).get(key) or split
        for key, split in zip(keys, fixed_splits or [None] * len(keys), strict=True)
    ]
    members = defaultdict(list)
    for index, group in enumerate(range(len(keys)) if groups is None else groups):
        members[group].append(index)
    # Strata that are too small to give each split a sample are merged into the stratum None.
    min_stratum_size = round(1 / min(filter(None, fractions.values())))
    sizes = Counter(strata or ())
    merged_strata = [
        name if sizes[name] >= min_stratum_size else None for name in strata or [""] * len(keys)
    ]
    groups_by_stratum = defaultdict(list)
    for indices in members.values():
        majority_stratum = Counter(merged_strata[index] for index in indices).most_common(1)[0][0]
        groups_by_stratum[majority_stratum].append(indices)

    tolerance = 0 if strata else _SIZE_TOLERANCE
    for stratum_groups in groups_by_stratum.values():
        unassigned = []
        for indices in stratum_groups:
            if group_split := next((splits[index] for index in indices if splits[index]), None):
                for index in indices:
                    splits[index] = splits[index] or group_split
            else:
                key = min(keys[index] for index in indices)
                unassigned.append((_hash_to_unit_interval(key, seed), indices))
        counts = Counter(splits[index] for indices in stratum_groups for index in indices)
        for name, indices in _assign_groups(sorted(unassigned), counts, fractions, tolerance):
            for index in indices:
                splits[index] = name
    return [name or TRAIN for name in splits]


def _assign_groups(
    groups: list[tuple[float, list[int]]],
    counts: Counter[str | None],
    fractions: dict[str, float],
    tolerance: float,
) -> Iterator[tuple[str, list[int]]]:
    """Yield a split for each (hash value, sample indices) of `groups`, which is sorted.

    Test takes the lowest hash values and validation the highest, so neither shifts the other.
    `counts` holds the stratum's sample count by fixed split, and under None the unassigned count.
    """
    total = counts.total()
    remaining = dict(enumerate(groups))
    for name, descending in ((TEST, False), (VALIDATION, True)):
        target_size, size = fractions[name] * total, counts[name]
        min_size = max(target_size * (1 - tolerance), 1 if total >= 3 else 0)
        max_size = max(min_size, target_size * (1 + tolerance))
        for position in sorted(remaining, reverse=descending) if target_size else ():
            hash_value, indices = remaining[position]
            if len(remaining) == 1 and fractions[TRAIN] and not counts[TRAIN]:
                break
            is_in_range = (1 - hash_value if descending else hash_value) < fractions[name]
            if size + len(indices) / 2 <= (max_size if is_in_range else min_size):
                size += len(indices)
                yield name, remaining.pop(position)[1]
        unfilled = (TRAIN, VALIDATION) if name == TEST else (TRAIN,)
        reserved_count = sum(bool(fractions[split]) and not counts[split] for split in unfilled)
        is_empty = target_size and not size and total >= 3
        if tolerance and is_empty and len(remaining) > reserved_count:
            # Every group exceeds the target, and an oversized split is better than an empty one.
            smallest = min(remaining, key=lambda position: len(remaining[position][1]))
            yield name, remaining.pop(smallest)[1]
    remainder_split = next(name for name in SPLITS if fractions[name])
    yield from ((remainder_split, indices) for _, indices in remaining.values())


def _hash_to_unit_interval(key: str, seed: int) -> float:
    return int.from_bytes(hashlib.sha256(f"{seed}:{key}".encode()).digest()[:7]) / 2**56


# Leakage grouping


def compute_leakage_groups(
    samples: Sequence[Sample],
    keys: Sequence[str],
    extra_links: Iterable[tuple[int, int]] = (),
    *,
    link_captions: bool = True,
) -> list[int]:
    """Return a group id for each sample, such that splitting by group leaks nothing.

    Samples are linked by an equal key (normally the content hash), by a shared source row, by the
    index pairs in `extra_links`, such as near-duplicates, and with `link_captions` by a shared rare
    caption.
    """
    row_links = link_by_value(sample.source_location for sample in samples)
    caption_links = link_by_caption(samples) if link_captions else []
    links = [*link_by_value(keys), *row_links, *caption_links, *extra_links]
    return find_connected_components(len(samples), links)


def find_connected_components(node_count: int, links: Iterable[tuple[int, int]]) -> list[int]:
    """Return the smallest node index in each node's connected component."""
    parents = list(range(node_count))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for first, second in links:
        low, high = sorted((find_root(first), find_root(second)))
        parents[high] = low
    return [find_root(index) for index in range(node_count)]


def link_by_value(values: Iterable[Hashable]) -> list[tuple[int, int]]:
    """Link each index to the first index with an equal value. Falsy values link nothing."""
    first: dict[Hashable, int] = {}
    pairs = ((first.setdefault(value, index), index) for index, value in enumerate(values) if value)
    return [pair for pair in pairs if pair[0] != pair[1]]


def group_by_caption(samples: Sequence[Sample]) -> dict[str, list[int]]:
    """Map each normalized caption to the indices of the samples that have it."""
    indices_by_caption = defaultdict(list)
    for index, sample in enumerate(samples):
        for caption in dict.fromkeys(map(normalize_name, sample.captions)):
            indices_by_caption[caption].append(index)
    return indices_by_caption


def are_class_labels(indices_by_caption: dict[str, list[int]]) -> bool:
    """Return whether the captions are class labels: the median caption has over 4 images."""
    sizes = sorted(map(len, indices_by_caption.values()))
    return not sizes or sizes[len(sizes) // 2] > 4


def link_by_caption(samples: Sequence[Sample]) -> list[tuple[int, int]]:
    """Link samples that share a rare caption, as reprints of a card do."""
    indices_by_caption = group_by_caption(samples)
    if are_class_labels(indices_by_caption):
        return []
    max_count = min(max(4, len(samples) // 50), _MAX_IMAGES_PER_RARE_CAPTION)
    rare_groups = (group for group in indices_by_caption.values() if len(group) <= max_count)
    return [(group[0], index) for group in rare_groups for index in group[1:]]


# Evaluation images


class RecordedSplits(Protocol):
    """The splits that a model's training recorded. `ModelDirectory` implements it."""

    def get_split_hashes(self, split: str) -> set[str]: ...


def select_split(
    dataset: Dataset, split: str, model: RecordedSplits | None, reading: Reading
) -> Dataset:
    """Select the dataset's split of that name, or else the one that `model` recorded."""
    name = normalize_split_name(split)
    if name not in dataset.splits and model is not None:
        samples = find_samples_by_hash(dataset.items, model.get_split_hashes(name), reading)
        if samples:
            return dataset.with_items(samples)
    return dataset.select_split(split)


def select_evaluation_samples(
    dataset: Dataset,
    split: str | None,
    model: RecordedSplits | None,
    reading: Reading,
    *,
    default_split: str = TEST,
    fallback_split: str | None = None,
    has_reference: Callable[[Sample], object] = lambda sample: sample.captions,
) -> tuple[str, list[Sample]]:
    """Return the name of the split to evaluate on, and its samples that have a reference.

    An explicit `split` must exist, in the dataset or in the model's record. Without one, the
    order of preference is `default_split` from either source, the dataset's `fallback_split`,
    and, only if the dataset has no splits, all of it, which is named `ALL_SPLITS`.
    """
    name = normalize_split_name(split or default_split)
    try:
        dataset = select_split(dataset, split or default_split, model, reading)
    except CutlineError:
        if not split and not dataset.splits:
            name = ALL_SPLITS
            logger.info("%s has no splits, so all of it is used.", dataset.source)
        elif not split and fallback_split in dataset.splits:
            name, dataset = fallback_split, dataset.select_split(fallback_split)
        else:
            raise
    if not (samples := list(filter(has_reference, dataset.items))):
        raise CutlineError(
            f"{dataset.source} has no captions or labels to evaluate against in split '{name}'."
        )
    return name, samples


def exclude_fitted_samples(
    samples: list[Sample],
    fitted_hashes: Collection[str],
    split: str | None,
    reading: Reading,
    fitted_splits: Collection[str] = (TRAIN,),
) -> tuple[list[Sample], list[str]]:
    """Return the samples whose content hash is not in `fitted_hashes`, and any warnings.

    If the requested `split` is one of `fitted_splits`, every sample is kept, with a warning.
    """
    if not (fitted := find_samples_by_hash(samples, fitted_hashes, reading)):
        return samples, []
    names = format_truncated_list([sample.name for sample in fitted], 3)
    if split and normalize_split_name(split) in fitted_splits:
        return samples, [f"The model trained on {len(fitted):,} of these images: {names}."]
    if len(fitted) == len(samples):
        raise CutlineError(
            f"The model trained on all {len(samples):,} of these images, so none is held out. "
            f"Use other images, or pass {format_parameter('split', TRAIN)}."
        )
    fitted_ids = set(map(id, fitted))
    warning = f"Excluded, as the model trained on them ({len(fitted):,}): {names}."
    return [sample for sample in samples if id(sample) not in fitted_ids], [warning]


def find_samples_by_hash(
    samples: Sequence[Sample], hashes: Collection[str], reading: Reading
) -> list[Sample]:
    """Return the readable samples whose content hash is in `hashes`."""
    hashed_samples = hash_images(samples, reading.allow_private)[0] if hashes else []
    return [sample for sample, content_hash in hashed_samples if content_hash in hashes]
