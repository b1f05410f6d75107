"""Comparison of a caption with one column: with the row's value, and with what the image shows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cutline.features.similarity import Vectors
from cutline.tokenization.facts import FactChecker, Value, parse_cell
from cutline.tokenization.placeholders import PLACEHOLDER, RowPlaceholders

_MIN_PROBABILITY = 0.01


@dataclass(frozen=True)
class ColumnCheck:
    name: str
    values: Sequence[str]
    """The values that several training rows share, each as its normalized words."""
    is_always_stated: bool
    """Whether nearly every training caption states its row's value."""

    def list_stated_indices(self, text: str) -> list[int]:
        """Return the indices of the `values` in `text`."""
        return sorted(self._indices[value] for value in self._fact_checker.find_values(text))

    def is_contradicted(self, caption: str, row: Mapping[str, str]) -> bool:
        """Whether `caption` lacks the row's value, and has another or is expected to have it."""
        expected = parse_cell(cell := row.get(self.name, ""))
        if not expected or FactChecker([cell]).find_values(caption):
            return False
        if self.is_always_stated:
            return True
        # The brand "Red Tape" does not state a color, and "Blue" does not contradict "Navy Blue".
        remainder = PLACEHOLDER.sub("|", RowPlaceholders(list(row), row).insert(caption))
        stated = self._fact_checker.find_values(remainder)
        return bool(stated) and not any(
            set(value) <= set(expected_value) for value in stated for expected_value in expected
        )

    def compute_support(self, caption: str, probabilities: Vectors) -> float:
        """Return the log-probability of the values in `caption`, or 0 if it need state none.

        `probabilities` has one for each of `values`, and a last one for any other value.
        """
        indices = self.list_stated_indices(caption) or [-1] * self.is_always_stated
        return math.log(_MIN_PROBABILITY + np.sum(probabilities[indices])) if indices else 0.0

    @cached_property
    def _fact_checker(self) -> FactChecker:
        return FactChecker(self.values)

    @cached_property
    def _indices(self) -> dict[Value, int]:
        return {
            value: index for index, cell in enumerate(self.values) for value in parse_cell(cell)
        }
