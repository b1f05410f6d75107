"""Reading Parquet and Arrow files, with the images and class names of Hugging Face datasets."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cutline.data.formats.record import cache_embedded_image
from cutline.data.tables.table import Table
from cutline.errors import CutlineError
from cutline.utils.parsing import parse_json

_IMAGE_BATCH_SIZE = 64
_TEXT_BATCH_SIZE = 65_536
_IPC_FILE_SIGNATURE = b"ARROW1"


def read_arrow_table(path: Path) -> Table:
    """Read the file in batches, and write each embedded image to the cache."""
    import pyarrow

    is_parquet = path.suffix.lower() == ".parquet"
    try:
        with (_open_parquet if is_parquet else _open_ipc)(path) as (schema, batches):
            cells: dict[str, list[Any]] = {name: [] for name in schema.names}
            if len(cells) < len(schema.names):
                raise ValueError("two columns have the same name")
            row_count = 0
            for batch in batches:
                row_count += batch.num_rows
                for values, column in zip(cells.values(), batch.columns, strict=True):
                    is_image = _holds_bytes(column.type)
                    batch_values = column.to_pylist()
                    values += map(_extract_images, batch_values) if is_image else batch_values
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        if getattr(error, "errno", None):  # an operating system error, such as a full disk
            raise
        format_name = "Parquet" if is_parquet else "Arrow"
        raise CutlineError(f"{path} is not a readable {format_name} file ({error}).") from None
    for name, class_names in _read_class_names(schema).items():
        if name in cells:
            cells[name] = [_decode_class(value, class_names) for value in cells[name]]
    return Table(path, cells, range(1, row_count + 1))


@contextmanager
def _open_parquet(path: Path) -> Iterator[tuple[Any, Any]]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        has_images = any(map(_holds_bytes, file.schema_arrow.types))
        batch_size = _IMAGE_BATCH_SIZE if has_images else _TEXT_BATCH_SIZE
        yield file.schema_arrow, file.iter_batches(batch_size)


@contextmanager
def _open_ipc(path: Path) -> Iterator[tuple[Any, Any]]:
    """`save_to_disk` writes the stream format. Polars and Feather use the file format."""
    import pyarrow.ipc

    def validate_batch(batch: Any) -> Any:
        batch.validate(full=True)  # the reader does not check a corrupt file's offsets
        return batch

    with pyarrow.memory_map(str(path)) as file:
        if file.read_at(len(_IPC_FILE_SIGNATURE), 0) == _IPC_FILE_SIGNATURE:
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(file)
        yield reader.schema, map(validate_batch, batches)


def _holds_bytes(column_type: Any) -> bool:
    return str(column_type) in ("binary", "large_binary", "binary_view") or any(
        _holds_bytes(column_type.field(index).type) for index in range(column_type.num_fields)
    )


def _extract_images(value: Any) -> Any:
    match value:
        case bytes():
            return cache_embedded_image(value, None)
        case {"bytes": bytes(content)} if content:
            return cache_embedded_image(content, value.get("path"))
        case {"bytes": _}:
            return value.get("path")
        case dict():
            return {key: _extract_images(child) for key, child in value.items()}
        case list():
            return list(map(_extract_images, value))
    return value


def _read_class_names(schema: Any) -> dict[str, list[Any]]:
    """Return the names of each `ClassLabel` column, which `datasets` stores in the schema."""
    try:
        features = parse_json(schema.metadata[b"huggingface"])["info"]["features"].items()
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}
    class_names = {}
    for column, feature in features:
        match feature:
            case {"names": [*names]} | {"feature": {"names": [*names]}} | [{"names": [*names]}]:
                class_names[column] = names
    return class_names


def _decode_class(value: Any, class_names: list[Any]) -> Any:
    if isinstance(value, list):
        return [_decode_class(element, class_names) for element in value]
    if type(value) is not int or value >= len(class_names):
        return value
    return class_names[value] if value >= 0 else None  # -1 marks an unlabelled row
