"""The usual names of a table's image, caption and split columns, and parsing of numeric columns."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from cutline.data.dataset import Dataset, Sample
from cutline.data.names import normalize_name
from cutline.errors import CutlineError

# Patterns for normalized names, by priority. Two columns that match one pattern are ambiguous.
IMAGE_COLUMN_NAMES = (
    r"file(name|path)?|(image|img|picture|photo)(file|filename|name|path)?|path|jpg|png",
    r"(image|img|picture|photo)(url|link|src)",
    r"url",
    r"(variant|product|item)?sku|(image|img|picture|photo)id",
    r"(product|item|article)?(id|code|number)|key",
)
CAPTION_COLUMN_NAMES = (
    r"captions?\d*",
    r"text|txt|sentences?|(product)?descriptions?|alt(text)?|prediction|generatedtext",
    r"comment|prompt",
)
SPLIT_COLUMN_NAMES = (r"split",)
KEY_COLUMN_NAMES = ("id", "imageid", "sku")

KNOWN_COLUMN_NAME = re.compile(
    "|".join(
        (*IMAGE_COLUMN_NAMES, "images", *CAPTION_COLUMN_NAMES, "imagealttext", *SPLIT_COLUMN_NAMES)
    )
)
_MAX_UNBINNED_VALUES = 40
_BIN_COUNT = 5
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,(\d{1,2}|\d{4,})|[-+]?0,\d+")
_AMBIGUOUS_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")


def find_candidate_columns(columns: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Return the columns that match the first of `patterns` that matches any."""
    for pattern in patterns:
        if matches := [name for name in columns if re.fullmatch(pattern, normalize_name(name))]:
            return matches
    return []


def parse_numeric_column(dataset: Dataset, name: str, samples: Sequence[Sample]) -> list[float]:
    """Parse numbers with a decimal point or comma. An empty cell is NaN; other text is an error."""
    numbers, cells = [], dataset.get_column(name, samples)
    comma_cell = next(filter(_DECIMAL_COMMA.fullmatch, cells), None)
    for sample, cell in zip(samples, cells, strict=True):
        if comma_cell and _AMBIGUOUS_THOUSANDS.fullmatch(cell):
            raise CutlineError(
                f"{sample.source_location}: the point in '{cell}' may be a thousands separator, "
                f"as '{name}' also holds '{comma_cell}'. "
                "Use one decimal separator and no thousands separator."
            )
        try:
            number = float(
                cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell or "nan"
            )
        except ValueError:
            number = math.inf
        if math.isinf(number):
            hint = " Use a decimal point and no thousands separator." if "," in cell else ""
            raise CutlineError(
                f"{sample.source_location}: '{cell}' in '{name}' is not a number.{hint}"
            )
        numbers.append(number)
    return numbers


def bin_numeric_values(cells: Sequence[str]) -> list[str]:
    """Replace over 40 distinct numbers with quintile ranges. Return any other column unchanged."""
    try:
        numbers = {cell: float(cell) for cell in cells if cell}
    except ValueError:
        return list(cells)
    if len(numbers) <= _MAX_UNBINNED_VALUES or not all(map(math.isfinite, numbers.values())):
        return list(cells)
    ordered = sorted(numbers[cell] for cell in cells if cell)
    starts = sorted({ordered[len(ordered) * index // _BIN_COUNT] for index in range(_BIN_COUNT)})
    ends = [*(ordered[bisect_left(ordered, start) - 1] for start in starts[1:]), ordered[-1]]
    labels = [f"{start:.10g} to {end:.10g}" for start, end in zip(starts, ends, strict=True)]
    return [cell and labels[bisect_right(starts, numbers[cell]) - 1] for cell in cells]
