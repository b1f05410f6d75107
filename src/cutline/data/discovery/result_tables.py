"""Recognition of the tables that Cutline wrote, which must never pass for human annotations."""

from pathlib import Path

from cutline.data.formats.record import Annotations

EMBEDDING_INDEX_SUFFIX = ".rows.csv"

# Any one of these identifies a table of results.
_RESULT_COLUMNS = frozenset({"rouge_l", "distinct_in_grey", "cutline_answers", "review_reasons"})
_PREDICTION_COLUMNS = frozenset(
    {"confidence", "truncated", "image_id", "label", "agreement", "rank", "source_location"}
    | {"needs_review", "review_reasons", "error_probability"}
)


def is_atlas_table(path: Path) -> bool:
    """Return whether `embed` wrote `path`. Its thumbnails make it unreadable as a dataset."""
    if path.suffix.lower() != ".parquet":
        return False
    import pyarrow.parquet

    try:
        columns: list[str] = pyarrow.parquet.read_schema(path).names
    except (OSError, pyarrow.ArrowException):
        return False
    return columns[:1] + columns[-4:] == ["file_name", "image", "x", "y", "embedding"]


def has_result_columns(table: Annotations) -> bool:
    """Return whether `table` has columns that Cutline may have written."""
    if not (records := table.records):
        return False
    columns = records[0].columns
    if table.path.name.lower().endswith(EMBEDDING_INDEX_SUFFIX):
        return not columns and not records[0].captions
    if not _RESULT_COLUMNS.isdisjoint(columns):
        return True
    confidences = (
        {record.columns.get("confidence") for record in records}
        if "confidence" in columns
        else set()
    )
    return bool(confidences) and all(map(_is_probability, filter(None, confidences)))


def has_only_results(table: Annotations) -> bool:
    """False for a filled spreadsheet or an audited copy, which also hold the user's data."""
    has_own_names = {*table.image_columns, *table.caption_columns} <= {
        "file_name",
        "caption",
        "label",
    }
    return has_result_columns(table) and all(
        has_own_names
        and (record.columns["confidence"] or "review_reasons" in record.columns)
        and record.columns.keys() <= _PREDICTION_COLUMNS
        and not record.split
        for record in table.records
        if "confidence" in record.columns
    )


def _is_probability(text: str) -> bool:
    try:
        return 0 <= float(text.replace(",", ".")) <= 1
    except ValueError:
        return False
