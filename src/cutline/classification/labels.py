"""Reading class labels from a dataset, and selecting the samples to train or test on."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from cutline.data.dataset import (
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
    Dataset,
    Reading,
    Sample,
    SkippedSample,
)
from cutline.data.image_hashing import hash_images
from cutline.data.names import normalize_name
from cutline.data.splits import RecordedSplits, exclude_fitted_samples, select_evaluation_samples
from cutline.errors import CutlineError, format_truncated_list
from cutline.inference.jobs.batch_job import raise_if_unreadable
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger

UNSURE = "unsure"

_MAX_CLASSES = 2000


def read_labels(
    dataset: Dataset, column: str, samples: Sequence[Sample], classes: Sequence[str] = ()
) -> list[str]:
    """Return each sample's label, or "" if it has none.

    Labels that differ only in case or whitespace get one spelling: that of `classes`, or else the
    most frequent.
    """
    is_caption_column = normalize_name(column) in ("caption", "captions")
    if is_caption_column and any(sample.captions for sample in samples):
        cells = [sample.captions[0] if sample.captions else "" for sample in samples]
    else:
        cells = dataset.get_column(column, samples)
    spellings = {_normalize_label(name): name for name in classes}
    for cell, _ in Counter(cells).most_common():
        spellings.setdefault(_normalize_label(cell), " ".join(cell.split()))
    return [spellings[_normalize_label(cell)] for cell in cells]


def select_labeled_samples(dataset: Dataset, column: str) -> list[Sample]:
    """Return the samples that have a label. Only those outside the test split are trained on."""
    labels = read_labels(dataset, column, dataset.items)
    if blank_count := labels.count(""):
        logger.info("Excluded, as column '%s' is blank: %s images.", column, f"{blank_count:,}")
    splits = SPLITS if TRAIN in dataset.splits else (None, VALIDATION, TEST)
    pairs = zip(dataset.items, labels, strict=True)
    samples = [sample for sample, label in pairs if label and sample.split in splits]
    unassigned = [sample.name for sample in dataset.items if not sample.split]
    if TRAIN in dataset.splits and unassigned:
        logger.info("Excluded, as they are in no split: %s.", format_truncated_list(unassigned, 3))
    list_classes(dataset, column, samples)  # fail before any image is read
    return samples


def list_classes(dataset: Dataset, column: str, samples: Sequence[Sample]) -> list[str]:
    """Return the sorted labels of the samples outside the test split, and validate them."""
    fitted_samples = [sample for sample in samples if sample.split != TEST]
    classes = sorted(set(read_labels(dataset, column, fitted_samples)))
    if not 2 <= len(classes) <= _MAX_CLASSES:
        raise CutlineError(
            f"A classifier needs from 2 to {_MAX_CLASSES:,} classes to train on, but "
            f"{format_parameter('label', column)} has "
            f"{len(classes):,}{': ' * bool(classes)}{format_truncated_list(classes)}."
        )
    if UNSURE in map(_normalize_label, classes):
        raise CutlineError(
            f"The label '{UNSURE}' is reserved for rejected predictions. Rename that class."
        )
    return classes


def select_test_samples(
    dataset: Dataset,
    split: str | None,
    has_reference: Callable[[Sample], object],
    fitted_hashes: Collection[str],
    reading: Reading,
    recorded_splits: RecordedSplits | None = None,
) -> tuple[list[tuple[Sample, str]], list[SkippedSample], list[str]]:
    """Return the held-out samples with their content hashes, the skipped samples, and warnings.

    The samples are sorted by content hash, so any prefix is a random sample.
    """
    _, samples = select_evaluation_samples(
        dataset, split, recorded_splits, reading, has_reference=has_reference
    )
    samples, warnings = exclude_fitted_samples(
        samples, fitted_hashes, split, reading, (TRAIN, VALIDATION)
    )
    hashed_samples, skipped = hash_images(samples, reading.allow_private)
    if not hashed_samples:
        raise_if_unreadable(skipped)
    return sorted(hashed_samples, key=lambda pair: pair[1]), skipped, warnings


def _normalize_label(label: str) -> str:
    return " ".join(label.casefold().split())
