"""Finds the rows of a spreadsheet that have no caption, and writes a copy with them filled."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Self

from cutline.data.columns import CAPTION_COLUMN_NAMES, find_candidate_columns
from cutline.data.dataset import Reading, Sample
from cutline.data.discovery.result_tables import has_result_columns
from cutline.data.editing.filled_copy import FilledRow, write_filled_copy
from cutline.data.formats import caption_lines
from cutline.data.formats.annotation_file import AnnotationFile
from cutline.data.formats.record import Annotations
from cutline.data.formats.registry import choose_format
from cutline.data.names import match_column
from cutline.data.tables import Table
from cutline.inference.jobs.batch_job import Row
from cutline.inference.jobs.caption_rows import expand_row
from cutline.inference.jobs.inputs import SampleStream
from cutline.inference.review_reasons import compute_review_key, format_reasons
from cutline.utils.progress import logger

_SPREADSHEET_SUFFIXES = {".csv", ".tsv", ".xlsx", ".xlsm"}


@dataclass(frozen=True)
class TableFiller:
    table: Table
    annotations: Annotations
    caption_column: str
    """The column to fill, which the table may lack."""
    existing_captions: dict[int, str]
    """By row number."""
    blank_row_samples: dict[int, list[Sample]]
    """The images of each row that has no caption, by row number."""
    encoding: str | None = None

    @classmethod
    def from_inputs(
        cls,
        sources: Sequence[object],
        stream: SampleStream,
        output: Path | None,
        reading: Reading,
        model_column: str | None = None,
    ) -> Self | None:
        """Return None unless the only source and the output are both spreadsheets."""
        if len(sources) != 1 or not isinstance(sources[0], str | PathLike) or output is None:
            return None
        path = Path(sources[0])
        suffixes = {path.suffix.lower(), output.suffix.lower()}
        if not (path.is_file() and suffixes <= _SPREADSHEET_SUFFIXES):
            return None
        file = AnnotationFile(path, reading)
        if (file_format := choose_format(file)) is caption_lines:  # it has no columns to fill
            return None
        new_column = None
        if model_column and not reading.caption_column:
            if column := match_column(path, file.table.columns, model_column):
                file = AnnotationFile(path, replace(reading, caption_column=column))
            elif not find_candidate_columns([model_column], CAPTION_COLUMN_NAMES):
                new_column = model_column  # a column of descriptions is no column of titles
        annotations, table = file_format.read(file), file.table
        if annotations.import_column:
            new_column = None
        samples_by_location = defaultdict(list)
        for sample in stream.iterate_samples():
            for location in sample.source_locations:
                samples_by_location[location].append(sample)
        existing_captions, blank_row_samples = {}, {}
        records = {record.source_location: record for record in annotations.records}
        for row_number in table.row_numbers:
            if (record := records.get(table.format_location(row_number))) is None:
                continue
            if any(record.captions) and not new_column:
                existing_captions[row_number] = record.captions[0]
            else:
                blank_row_samples[row_number] = samples_by_location[record.source_location]
        read_columns = (name for name in annotations.caption_columns if name in table.columns)
        column = new_column or next(read_columns, model_column or "caption")
        logger.info(
            "Filling '%s': %s rows have a caption, and %s are blank.",
            column,
            f"{len(existing_captions):,}",
            f"{len(blank_row_samples):,}",
        )
        return cls(
            table, annotations, column, existing_captions, blank_row_samples, reading.encoding
        )

    def list_blank_samples(self) -> list[Sample]:
        samples = (sample for group in self.blank_row_samples.values() for sample in group)
        return list(
            {_get_key(sample.path, sample.input_values): sample for sample in samples}.values()
        )

    def write_copy(self, output: Path, caption_rows: Iterable[Row]) -> None:
        """Write the filled copy. A row with several images gets the caption of least concern."""
        results = {
            _get_key(Path(row["path"]), row.get("columns", {})): expand_row(row)
            for row in caption_rows
        }
        generated = {}
        for row_number, samples in self.blank_row_samples.items():
            keys = (_get_key(sample.path, sample.input_values) for sample in samples)
            if candidates := [results[key] for key in keys if key in results]:
                best, *others = max(candidates, key=lambda rows: _get_review_key(rows[0]))
                generated[row_number] = FilledRow(
                    best["caption"],
                    best["confidence"],
                    format_reasons(best["review_reasons"]),
                    best["error_probability"],
                    [row["caption"] for row in others],
                )
        write_filled_copy(
            self.table,
            self.caption_column,
            self.existing_captions,
            generated,
            output,
            self.annotations.import_column,
            self.encoding,
            are_existing_human=not has_result_columns(self.annotations),
        )

    def log_unmarked_rows(self, caption_rows: Iterable[Row]) -> None:
        """A shop's export gains no column, so its flags would otherwise be lost."""
        for best, *_ in map(expand_row, caption_rows) if self.annotations.import_column else ():
            if reasons := format_reasons(best["review_reasons"]):
                logger.warning("%s needs review: %s.", best["file_name"], reasons)


def _get_key(path: Path, values: Mapping[str, str]) -> tuple[Path, str]:
    return path, json.dumps(values, sort_keys=True)


def _get_review_key(row: Row) -> tuple[int, float, float]:
    return compute_review_key(row["review_reasons"], row["error_probability"], row["confidence"])
