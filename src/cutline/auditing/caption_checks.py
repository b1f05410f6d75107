"""Checks that need only a dataset's captions and columns."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from cutline.auditing.caption_fit import MAD_TO_STD
from cutline.auditing.findings import Finding
from cutline.data.dataset import Dataset, Sample
from cutline.data.directories import is_image_name
from cutline.data.names import normalize_name
from cutline.data.splits import are_class_labels, group_by_caption
from cutline.errors import format_truncated_list

_PLACEHOLDER_CAPTIONS = frozenset(
    "na nan none null nil todo tbd untitled unknown nocaption nodescription".split()
)
_MOJIBAKE = re.compile("\ufffd|Ã[\x80-\xbf]|â€")
_MIN_OUTLIER_Z_SCORE = 5
_MIN_OUTLIER_LENGTH_RATIO = 4
_MAX_CLASS_COUNT = 100
_MIN_IMBALANCE_RATIO = 10


def find_outlying_captions(samples: Sequence[Sample]) -> Iterator[Finding]:
    log_lengths = np.log([len(caption) for sample in samples for caption in sample.captions] or [1])
    median = float(np.median(log_lengths))
    max_deviation = max(
        _MIN_OUTLIER_Z_SCORE * MAD_TO_STD * np.median(np.abs(log_lengths - median)),
        np.log(_MIN_OUTLIER_LENGTH_RATIO),
    )
    min_length, max_length = np.exp([median - max_deviation, median + max_deviation]).tolist()
    for sample in samples:
        for caption in sample.captions:
            normalized = normalize_name(caption)
            if not normalized or normalized in _PLACEHOLDER_CAPTIONS:
                reason = "it is a placeholder, not a caption"
            elif " " not in caption and (is_image_name(caption) or "://" in caption):
                reason = "it is a file name or a URL"
            elif _MOJIBAKE.search(caption):
                reason = "it was decoded with the wrong character encoding"
            elif not min_length <= len(caption) <= max_length:
                reason = f"it has {len(caption):,} characters; the median is {np.exp(median):.0f}"
            else:
                continue
            yield Finding("outlying_caption", sample.name, reason, caption=caption)


def find_repeated_captions(samples: Sequence[Sample]) -> Iterator[Finding]:
    for sample in samples:
        if len(set(sample.captions)) < len(sample.captions):
            caption, _ = Counter(sample.captions).most_common(1)[0]
            yield Finding("repeated_caption", sample.name, "twice on this image", caption=caption)
    if are_class_labels(indices_by_caption := group_by_caption(samples)):
        return
    for normalized, (first, *others) in indices_by_caption.items():
        for sample in (samples[index] for index in others):
            caption = next(text for text in sample.captions if normalize_name(text) == normalized)
            detail = f"on {len(others) + 1:,} images"
            yield Finding("repeated_caption", sample.name, detail, samples[first].name, caption)


def find_class_imbalances(dataset: Dataset) -> Iterator[Finding]:
    """Check each categorical column. A numeric one counts only if named "label" or "class"."""
    for column in dataset.columns:
        counts = Counter(filter(None, dataset.get_column(column))).most_common()
        is_numeric = all(value.replace(".", "").isdigit() for value, _ in counts)
        if is_numeric and normalize_name(column) not in ("label", "class"):
            continue
        if 1 < len(counts) <= min(_MAX_CLASS_COUNT, len(dataset) // 5):
            majority_value, majority_count = counts[0]
            if rare_values := [
                f"{value} ({count:,})"
                for value, count in reversed(counts)
                if count * _MIN_IMBALANCE_RATIO <= majority_count
            ]:
                detail = (
                    f"{column}: {majority_value} has {majority_count:,} images, "
                    f"against {format_truncated_list(rare_values)}"
                )
                yield Finding("class_imbalance", "", detail)
