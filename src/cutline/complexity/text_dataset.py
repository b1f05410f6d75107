"""Reading a dataset's captions and columns without its images."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

from cutline.data.dataset import Dataset, Reading, Sample, normalize_split_name
from cutline.data.formats.table import read_rows
from cutline.data.formats.table_columns import MissingImageColumnError
from cutline.data.in_memory import DataSource
from cutline.data.loading import read_dataset
from cutline.data.summary import format_summary
from cutline.data.tables import read_table
from cutline.utils.progress import logger

_ROW_ID_COLUMN = "\0row"


def read_text_dataset(source: DataSource, reading: Reading) -> Dataset:
    """In a table that has no image column, each row is treated as one image."""
    try:
        return read_dataset(source, reading, find_pictures=False)
    except MissingImageColumnError:
        if not isinstance(source, str | PathLike) or not (path := Path(source)).is_file():
            raise
    table = read_table(path, reading.sheet, reading.named_columns, reading.encoding)
    numbered = table.with_cells({_ROW_ID_COLUMN: [f"row {number}" for number in table.row_numbers]})
    annotations = read_rows(numbered, replace(reading, picture_column=_ROW_ID_COLUMN))
    annotations.image_columns = ()
    samples = (
        Sample(
            str(record.image),
            path,
            tuple(filter(None, record.captions)),
            record.columns,
            normalize_split_name(record.split) if record.split else None,
            source_locations=(record.source_location,),
        )
        for record in annotations.records
    )
    dataset = Dataset(path, tuple(samples))
    logger.info("%s", format_summary(str(path), dataset, [annotations], []))
    return dataset
