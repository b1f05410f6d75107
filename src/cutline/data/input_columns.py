"""Finding the values that a model takes from each image's row."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

from cutline.data.dataset import Dataset, Sample
from cutline.data.in_memory import (
    InMemoryData,
    format_source_name,
    is_dataframe,
    iterate_entries,
    iterate_rows,
)
from cutline.data.names import match_column
from cutline.data.tables import format_cell
from cutline.errors import CutlineError, format_truncated_list

type ColumnValues = Mapping[str, Any] | InMemoryData


def list_rows(columns: ColumnValues | None, image_count: int) -> list[Mapping[str, Any]]:
    """Return a row for each image. A mapping is one row, unless it has a list for each column."""
    source: Any = {} if columns is None else columns
    rows: list[Mapping[str, Any]]
    if is_dataframe(source):
        rows = list(iterate_rows(source, format_source_name(source)))
    elif not hasattr(source, "items"):  # a pandas Series has it, and is no Mapping
        rows = list(iterate_entries(source))
    elif (row := dict(source.items())) and all(
        _has_length(value, image_count) for value in row.values()
    ):
        rows = [dict(zip(row, cells, strict=True)) for cells in zip(*row.values(), strict=True)]
    else:
        rows = [row] * image_count
    if not all(hasattr(row, "items") for row in rows):
        raise CutlineError("Each row of columns must map column names to values.")
    if len(rows) != image_count:
        raise CutlineError(f"columns has {len(rows):,} rows for {image_count:,} images.")
    return rows


def _has_length(value: object, length: int) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str) and len(value) == length


def match_input_columns(
    source: object,
    columns: Sequence[str],
    required: Sequence[str],
    optional: Sequence[str] = (),
    advice: str = "",
) -> dict[str, str]:
    """Return the member of `columns` for each name. Raises CutlineError for a missing one."""
    matches = {name: match_column(source, columns, name) for name in (*required, *optional)}
    if missing := [f"'{name}'" for name in required if matches[name] is None]:
        available = f" It has: {format_truncated_list(columns, 20)}." if columns else ""
        raise CutlineError(
            f"{source} has no column {', '.join(missing)}, which the model or its prompt needs."
            f"{available}{advice and ' '}{advice}"
        )
    return {name: column for name, column in matches.items() if column is not None}


def select_input_values(
    source: object,
    row: Mapping[str, Any],
    required: Sequence[str],
    optional: Sequence[str] = (),
    advice: str = "",
) -> dict[str, str]:
    """Return the text of each of the named cells of `row`, under that name."""
    cells = {str(column): value for column, value in row.items()}
    matches = match_input_columns(source, list(cells), required, optional, advice)
    return {name: _format_value(cells[column]) for name, column in matches.items()}


def _format_value(value: object) -> str:
    is_pandas_null = type(value).__name__ in ("NAType", "NaTType")
    return "" if is_pandas_null else format_cell(value).encode(errors="replace").decode()


def bind_input_columns(
    dataset: Dataset,
    required: Sequence[str],
    optional: Sequence[str] = (),
    defaults: Mapping[str, str] | None = None,
    advice: str = "",
) -> Dataset:
    """Set each sample's `input_values`. Rows that share an image but differ in them are separated.

    `defaults`, keyed by the same names, fill empty cells and stand in for missing columns.
    """
    if not required and not optional:
        return dataset
    defaults = defaults or {}
    columns = dataset.columns
    roles = [name for name in (dataset.caption_column, dataset.image_column) if name]
    matches = match_input_columns(
        dataset.source,
        list(dict.fromkeys([*columns, *roles])),
        [name for name in required if name not in defaults],
        [*optional, *defaults],
        advice,
    )

    def get_value(sample: Sample, column: str) -> str:
        if column in columns:
            return sample.columns.get(column, "")
        if column == dataset.caption_column:
            return sample.captions[0] if sample.captions else ""
        return sample.id or sample.name

    def bind_values(sample: Sample) -> Sample:
        values = {name: get_value(sample, column) for name, column in matches.items()}
        values |= {name: value for name, value in defaults.items() if not values.get(name)}
        return replace(sample, input_values=values)

    return dataset.with_items(
        merged
        for sample in dataset.items
        for merged in _merge_equal_rows(map(bind_values, _separate_rows(sample)))
    )


def _separate_rows(sample: Sample) -> list[Sample]:
    """Return a sample for each record, with the columns that were added to their merged sample."""
    if not sample.merged_records:
        return [sample]
    first_columns = sample.merged_records[0].columns
    return [
        replace(
            sample,
            captions=tuple(filter(None, record.captions)),
            columns={
                **sample.columns,
                **{
                    name: value
                    for name, value in record.columns.items()
                    if value != first_columns.get(name)
                },
            },
            id=record.id or sample.id,
            source_locations=(record.source_location,),
            merged_records=(record,),
        )
        for record in sample.merged_records
    ]


def _merge_equal_rows(rows: Iterable[Sample]) -> Iterator[Sample]:
    groups: dict[tuple[str, ...], list[Sample]] = {}
    for row in rows:
        groups.setdefault(tuple(row.input_values.values()), []).append(row)
    for first, *others in groups.values():
        for other in others:
            first = replace(
                first,
                captions=first.captions + other.captions,
                source_locations=first.source_locations + other.source_locations,
                merged_records=first.merged_records + other.merged_records,
            )
        yield first
