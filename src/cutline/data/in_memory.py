"""Datasets that are Python objects: DataFrames, Hugging Face datasets and (image, caption) pairs.

Each becomes a `Table`, so its columns are detected as a file's are. An image that has no file is
written to the cache, as one in a Parquet file is.
"""

import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

from cutline.data.columns import IMAGE_COLUMN_NAMES, find_candidate_columns
from cutline.data.dataset import Dataset, StrPath
from cutline.data.formats.record import EmbeddedImage, cache_embedded_image
from cutline.data.names import normalize_name
from cutline.data.tables import Table
from cutline.errors import CutlineError, PictureError

if TYPE_CHECKING:
    from narwhals.typing import IntoFrame

    from cutline.data.images import ImageSource

type InMemoryData = (
    IntoFrame
    | Iterable[tuple[ImageSource, str | Sequence[str]]]
    | Iterable[Mapping[str, Any]]
    | Iterable[ImageSource]
    | Mapping[str, InMemoryData]
)
"""A DataFrame, pairs, rows such as a `datasets.Dataset` yields, or one of those for each split."""

type DataSource = StrPath | Dataset | InMemoryData
"""The `DATA` of every function that reads a dataset."""

type _Row = dict[str, Any]

_EXPECTED_TYPES = (
    "a path, a pandas or Polars DataFrame, a datasets.Dataset, or a list of (image, caption) pairs"
)
_ARROW_BATCH_SIZE = 64


def is_in_memory(source: DataSource) -> TypeGuard[InMemoryData]:
    return not isinstance(source, str | os.PathLike | Dataset)


def is_dataframe(value: object) -> bool:
    """Whether `value` is a DataFrame, a lazy frame, an Arrow table or a Hugging Face dataset."""
    return _is_hub_dataset(value) or any(
        hasattr(type(value), name) for name in ("columns", "collect_schema")
    )


def list_data_sources(inputs: Any) -> list[DataSource]:
    """Split the `inputs` of a command that takes several. A list of images or pairs is one."""
    if not is_in_memory(inputs) or is_dataframe(inputs):
        return [inputs]
    if isinstance(inputs, Mapping) and not is_image_object(inputs):
        return [inputs]
    entries: list[Any] = [inputs] if is_image_object(inputs) else list(iterate_entries(inputs))
    are_sources = all(not is_in_memory(entry) or is_dataframe(entry) for entry in entries)
    return entries if are_sources else [entries]


def format_source_name(data: object) -> Path:
    """Return the name of `data` in messages, such as `<DataFrame>`. It is not a file."""
    return Path(f"<{type(data).__name__}>")


def build_tables(
    data: InMemoryData, image_column: str | None = None
) -> list[tuple[Table, str | None]]:
    """Return each table of `data`, with its split if `data` is a mapping from split names."""
    if not isinstance(data, Mapping):
        return [(build_table(data, format_source_name(data), image_column), None)]
    for split, part in data.items():
        if isinstance(part, str) or (isinstance(part, list) and part and isinstance(part[0], str)):
            raise CutlineError(
                f"A dict must map each split's name to its rows, and '{split}' maps to text. "
                "Pass a DataFrame, or .items() if the dict maps images to captions."
            )
    name = type(data).__name__
    return [
        (build_table(part, Path(f"<{name}[{split!r}]>"), image_column), str(split))
        for split, part in data.items()
    ]


def build_table(data: Any, name: Path, image_column: str | None = None) -> Table:
    """Convert `data` row by row, so that an iterator's images are never all in memory."""
    rows = iterate_rows(data, name)
    if (first_row := next(rows, None)) is None:
        raise CutlineError(f"{name} has no rows.")
    ignored_columns = _find_ignored_columns(first_row, image_column)
    converted_rows = []
    for number, row in enumerate(itertools.chain([first_row], rows), 1):
        try:
            cells = {key: _convert_cell(row[key]) for key in row if key not in ignored_columns}
        except PictureError as error:
            raise CutlineError(f"{name}, row {number}: {error.reason}.") from None
        converted_rows.append(cells)
    return Table.from_rows(name, converted_rows)


def _is_hub_dataset(value: object) -> bool:
    return hasattr(type(value), "features") and hasattr(type(value), "with_format")


def is_image_object(value: Any) -> bool:
    """Whether `value` is an image that is not a name, including the `datasets` library's dict."""
    if value is None or isinstance(value, str | int | float | os.PathLike):
        return False
    from cutline.data.images import is_single_image

    return is_single_image(value) or (isinstance(value, Mapping) and "bytes" in value)


def iterate_entries(data: Any) -> Iterator[Any]:
    try:
        entries: Iterator[Any] = iter(data)
    except TypeError:
        raise CutlineError(f"Expected {_EXPECTED_TYPES}, not {type(data).__name__}.") from None
    return entries


def iterate_rows(data: Any, name: Path) -> Iterator[_Row]:
    if _is_hub_dataset(data):
        return _iterate_hub_dataset_rows(data)
    if is_dataframe(data):
        return _iterate_dataframe_rows(data, name)
    if is_image_object(data):
        raise CutlineError(f"Expected {_EXPECTED_TYPES}, not one image.")
    entries = enumerate(iterate_entries(data), 1)
    return (_convert_entry(entry, f"{name}, row {number}") for number, entry in entries)


def _convert_entry(entry: Any, location: str) -> _Row:
    if isinstance(entry, str | os.PathLike) or is_image_object(entry):
        return {"image": entry}
    if isinstance(entry, Mapping):
        return {str(key): value for key, value in entry.items()}
    if not isinstance(entry, tuple | list) or len(entry) != 2:
        actual = f"{len(entry)} values" if isinstance(entry, tuple | list) else type(entry).__name__
        raise CutlineError(f"{location}: expected an (image, caption) pair, not {actual}.")
    if is_image_object(entry[1]):
        raise CutlineError(f"{location}: the second value is an image. Pass (image, caption).")
    return {"image": entry[0], "caption": entry[1]}


def _iterate_dataframe_rows(data: Any, name: Path) -> Iterator[_Row]:
    import narwhals

    index_names = getattr(getattr(data, "index", None), "names", ())
    if levels := [level for level in index_names if level and level not in data.columns]:
        data = data.reset_index(levels)  # a named pandas index is a column
    try:
        frame = narwhals.from_native(data)
    except (TypeError, narwhals.exceptions.NarwhalsError) as error:
        raise CutlineError(f"{name} cannot be read: {' '.join(str(error).split())}") from None
    if isinstance(frame, narwhals.LazyFrame):
        frame = frame.collect()
    columns = [
        [
            None if is_null else value
            for value, is_null in zip(column.to_list(), column.is_null().to_list(), strict=True)
        ]
        for column in frame.iter_columns()
    ]
    names = list(map(str, frame.columns))
    return (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))


def _iterate_hub_dataset_rows(data: Any) -> Iterator[_Row]:
    """Read the Arrow storage if possible, which has each image's file and needs no decoding."""
    rows, features = data, data.features or {}
    if hasattr(data, "format") and data.format["type"] != "custom":
        batches = data.with_format("arrow").iter(_ARROW_BATCH_SIZE)
        rows = (row for batch in batches for row in batch.to_pylist())
    for row in rows:
        yield {key: _decode_feature(value, features.get(key)) for key, value in row.items()}


def _decode_feature(value: Any, feature: Any) -> Any:
    """Replace a class index with its name, and nested lists with the array that they store."""
    if isinstance(value, int) and hasattr(feature, "int2str"):
        return feature.int2str(value) if value >= 0 else None
    if isinstance(value, list) and hasattr(feature, "shape"):
        import numpy as np

        return np.asarray(value, feature.dtype)
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_decode_feature(element, feature.feature) for element in value]
    return value


def _find_ignored_columns(row: _Row, image_column: str | None) -> set[str]:
    """Return the columns of arrays or images, such as masks, that are not the image column."""
    candidates = [key for key, value in row.items() if is_image_object(value)]
    if image_column:
        return {key for key in candidates if normalize_name(key) != normalize_name(image_column)}
    named = find_candidate_columns(list(row), IMAGE_COLUMN_NAMES[:1])
    named_candidates = set(named) & set(candidates)
    if named_candidates:
        return set(candidates) - named_candidates
    return {key for key in candidates if named and getattr(row[key], "ndim", 0) == 2}


def _convert_cell(value: Any) -> Any:
    """Convert to the types that a Parquet file's cells have."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if is_image_object(value):
        return _cache_image(value)
    if isinstance(value, list | tuple | set):
        return list(map(_convert_cell, sorted(value) if isinstance(value, set) else value))
    return _convert_cell(value.tolist()) if hasattr(value, "tolist") else value


def _cache_image(image: Any) -> str | EmbeddedImage | None:
    from cutline.data.images import format_image_name, load_picture, read_stream

    if isinstance(image, Mapping):
        content, path = image["bytes"], image.get("path")
        return cache_embedded_image(content, path) if content else path
    name = format_image_name(image)
    if getattr(image, "tile", None) and not image.tell() and os.path.isfile(name):
        return os.path.abspath(name)  # not decoded yet, so the pixels are the file's
    if isinstance(image, bytes | bytearray):
        content = bytes(image)
    elif hasattr(image, "read"):
        content = read_stream(image)
    else:
        load_picture(image).save(file := io.BytesIO(), "PNG", compress_level=1)
        content = file.getvalue()
    return cache_embedded_image(content, None if name == format_image_name(b"") else name)
