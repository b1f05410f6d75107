"""The columns that a model takes from each row, and how a job's samples get their values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from cutline.data.dataset import Dataset, Sample
from cutline.data.input_columns import bind_input_columns, select_input_values
from cutline.data.names import match_column
from cutline.errors import CutlineError, format_truncated_list
from cutline.inference.model import ImageWithColumns
from cutline.utils.parameter_names import format_parameter


@dataclass(frozen=True)
class ColumnRequest:
    required: Sequence[str] = ()
    optional: Sequence[str] = ()
    defaults: Mapping[str, str] = field(default_factory=dict)
    """The values for the rows that have none, under the names in `required` and `optional`."""
    caption_column: str | None = None
    """The column to read the captions from, if the dataset has it."""

    @classmethod
    def create(
        cls,
        required: Sequence[str],
        optional: Sequence[str],
        caption_column: str | None,
        columns: Mapping[str, Any],
    ) -> Self:
        """`columns` are the caller's defaults. A name that is not used is likely misspelled."""
        names, parameter = list(dict.fromkeys([*required, *optional])), format_parameter("columns")
        for name in columns:
            if match_column(parameter, names, name) is None:
                raise CutlineError(
                    f"{parameter} sets '{name}', which neither the model nor its prompt uses. "
                    f"They use: {format_truncated_list(names, 20) or 'no column'}."
                )
        defaults = select_input_values(parameter, columns, (), names)
        return cls(required, optional, defaults, caption_column)

    @property
    def unset_columns(self) -> list[str]:
        """The required columns that only a row can supply."""
        return [name for name in self.required if name not in self.defaults]

    def bind_dataset(self, dataset: Dataset) -> Dataset:
        return bind_input_columns(
            dataset, self.required, self.optional, self.defaults, self._format_advice()
        )

    def bind_image(self, sample: Sample, source: object) -> Sample:
        """Give an image that has no row the defaults."""
        if not self.required and not self.defaults:
            return sample
        values = select_input_values(
            source, self.defaults, self.required, self.optional, self._format_advice()
        )
        return replace(sample, input_values=values)

    def _format_advice(self) -> str:
        example = dict.fromkeys(self.unset_columns[:1], "VALUE")
        return (
            "Caption a table with a row for each image, or give all the images one value, as in "
            f"{format_parameter('columns', example)}."
        )


def get_caption_input(sample: Sample) -> ImageWithColumns[Path]:
    return ImageWithColumns(sample.path, sample.input_values)
