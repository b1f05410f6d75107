"""Adding columns to a dataset, from another table or from patterns in its captions."""

import re
from dataclasses import replace

from cutline.data.dataset import Dataset
from cutline.data.formats.record import Annotations
from cutline.data.names import NameMatcher, get_basename, get_directory, get_stem, normalize_path
from cutline.errors import CutlineError
from cutline.utils.parameter_names import format_parameter


def join_table(dataset: Dataset, table: Annotations, replaces_values: bool = False) -> Dataset:
    """Add the columns of `table`. Non-empty values are kept, unless `replaces_values`."""
    rows: dict[str, dict[str, str]] = {}
    sample_names, prefix = {sample.name for sample in dataset.items}, get_directory(table.name)
    for record in table.records:
        name = normalize_path(str(record.image))
        name = f"{prefix}/{name}" if f"{prefix}/{name}" in sample_names else name
        if rows.setdefault(name, dict(record.columns)) != record.columns and record.image:
            raise CutlineError(
                f"{record.source_location}: an earlier row gives {record.image} other values."
            )
    queries = [
        (
            sample.url or sample.name,
            sample.id or sample.name,
            get_basename(sample.name),
            get_stem(sample.name),
        )
        for sample in dataset.items
    ]
    matcher = NameMatcher(((name, name) for name in rows), queries)
    matches = (matcher.find_targets(query, str(table.path)) for query in queries)
    joined_rows = [rows[names[0]] if names else {} for names in matches]
    if not any(joined_rows):
        raise CutlineError(
            f"{table.path} names none of the images in {dataset.source}, or adds no column."
        )
    return dataset.with_items(
        replace(
            sample,
            columns={**sample.columns, **row}
            if replaces_values
            else row
            | {name: value for name, value in sample.columns.items() if value or name not in row},
        )
        for sample, row in zip(dataset.items, joined_rows, strict=True)
    )


def extract_pattern_columns(dataset: Dataset, pattern: str) -> Dataset:
    """Add a column for each named group of `pattern`, from the first caption that it matches."""
    parameter = format_parameter("pattern", pattern)
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise CutlineError(f"{parameter} is not a regular expression: {error}.") from None
    if not regex.groupindex:
        raise CutlineError(
            f"{parameter} has no named group. Write it like 'of type (?P<type>\\w+)'."
        )
    matches = [
        next(filter(None, map(regex.search, sample.captions)), None) for sample in dataset.items
    ]
    if not any(matches):
        raise CutlineError(f"{parameter} matches no caption in {dataset.source}.")
    empty = dict.fromkeys(regex.groupindex, "")
    return dataset.with_items(
        replace(sample, columns={**sample.columns, **(match.groupdict("") if match else empty)})
        for sample, match in zip(dataset.items, matches, strict=True)
    )
