"""The choice of the columns that a model takes as input, and of those that it checks."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

from cutline.data.dataset import Dataset, Sample
from cutline.data.names import match_column
from cutline.errors import CutlineError, format_truncated_list
from cutline.models.model_directory import ModelDirectory
from cutline.tokenization.placeholders import RowPlaceholders
from cutline.utils.hashing import hash_value
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger

MAX_INPUT_COLUMNS = 16

_MAX_SAMPLED_ROWS = 500
_MIN_QUOTED_FRACTION, _MIN_FRACTION_ABOVE_CHANCE, _MIN_QUOTED_COUNT = 0.2, 0.1, 3
# One or two rows without a caption in a large table are an omission, not the work to be done.
_MIN_UNCAPTIONED_FRACTION = 0.01
_MIN_FILL_RATIO = 0.75
_ALTERNATIVE_COLUMN = re.compile(r"alternative_\d+")  # `caption` writes these


def find_quoted_columns(columns: Sequence[str], samples: Sequence[Sample]) -> list[str]:
    """Return the `columns` whose values occur in their own captions more than in the others."""
    columns = [name for name in columns if not _ALTERNATIVE_COLUMN.fullmatch(name)]
    samples = samples[:: len(samples) // _MAX_SAMPLED_ROWS + 1]
    filled, quoted, coincident = Counter[str](), Counter[str](), Counter[str]()
    for sample, other in itertools.pairwise([*samples, *samples[:1]]):
        placeholders = RowPlaceholders(columns, sample.columns)
        filled.update(name for name in columns if sample.columns.get(name, "").strip())
        quoted.update(placeholders.list_quoted_columns(sample.captions[0]))
        coincident.update(placeholders.list_quoted_columns(other.captions[0]))
    # "Men" is in half of all titles by chance, so the excess is relative to what chance leaves.
    selected = {
        name
        for name, count in quoted.items()
        if count >= max(_MIN_QUOTED_COUNT, _MIN_QUOTED_FRACTION * filled[name])
        and count - coincident[name]
        > _MIN_FRACTION_ABOVE_CHANCE * (filled[name] - coincident[name])
    }
    return [name for name in columns if name in selected][:MAX_INPUT_COLUMNS]


def select_input_columns(
    dataset: Dataset,
    quoted_columns: Sequence[str],
    requested: Sequence[str] | None,
    parent: ModelDirectory | None,
) -> list[str]:
    """Return the dataset's names of the input columns. With `requested` None, detect them."""
    if parent and (inherited := parent.config.input_columns):
        columns = _match_columns(dataset, inherited)
        if requested is not None and set(_match_columns(dataset, requested)) != set(columns):
            raise CutlineError(
                f"{parent.path} takes the input columns {', '.join(inherited)}, and training "
                f"from it cannot change them. Remove {format_parameter('input_columns')}."
            )
        return columns
    if requested is not None:
        return _match_columns(dataset, [requested] if isinstance(requested, str) else requested)
    columns = [] if parent else _find_columns_known_in_advance(dataset, quoted_columns)
    if columns:
        logger.info(
            "Using the input columns %s: the captions quote them, and the rows that have no "
            "caption fill them. To caption from the image alone, pass %s.",
            ", ".join(columns),
            format_parameter("image_only", True),
        )
    elif quoted_columns and not parent:
        logger.info(
            "The captions quote the columns %s, but the model will see only the image. If new "
            "rows will have them, pass %s.",
            ", ".join(quoted_columns),
            format_parameter("input_columns"),
        )
    return columns


def hash_image_and_row(content_hash: str, sample: Sample, columns: Sequence[str]) -> str:
    """Return the cache key of a result that depends on an image and on its row's `columns`."""
    cells = [(name, sample.columns.get(name, "")) for name in columns]
    return (
        hash_value([content_hash, cells]).ljust(len(content_hash), "0") if cells else content_hash
    )


def _find_columns_known_in_advance(dataset: Dataset, columns: Sequence[str]) -> list[str]:
    captioned = [sample for sample in dataset.items if sample.captions]
    uncaptioned = [sample for sample in dataset.items if not sample.captions]
    if len(uncaptioned) < _MIN_UNCAPTIONED_FRACTION * len(dataset):
        return []

    def compute_fill_rate(samples: Sequence[Sample], name: str) -> float:
        return sum(bool(sample.columns.get(name, "").strip()) for sample in samples) / len(samples)

    return [
        name
        for name in columns
        if compute_fill_rate(uncaptioned, name)
        >= _MIN_FILL_RATIO * compute_fill_rate(captioned, name)
    ]


def _match_columns(dataset: Dataset, names: Sequence[str]) -> list[str]:
    available, columns = dataset.columns, []
    for name in names:
        if (column := match_column(dataset.source, available, name)) is None:
            raise CutlineError(
                f"{dataset.source} has no input column '{name}'. Besides the image, the caption "
                f"and the split, it has: {format_truncated_list(available, 20) or 'none'}."
            )
        columns.append(column)
    if len(columns := list(dict.fromkeys(columns))) > MAX_INPUT_COLUMNS:
        raise CutlineError(
            f"There are {len(columns)} input columns. The limit is {MAX_INPUT_COLUMNS}."
        )
    return columns
