"""Writing rows as a table in the format of its extension, and datasets as image directories."""

import csv
import itertools
import json
import posixpath
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, TextIO

from cutline.data.columns import (
    CAPTION_COLUMN_NAMES,
    IMAGE_COLUMN_NAMES,
    KEY_COLUMN_NAMES,
    SPLIT_COLUMN_NAMES,
    find_candidate_columns,
)
from cutline.data.dataset import Dataset, Sample
from cutline.data.directories import is_image_name
from cutline.data.downloads import is_url
from cutline.data.formula_escaping import escape_formula
from cutline.data.names import casefold_path, normalize_name
from cutline.data.tables import format_cell
from cutline.errors import CutlineError
from cutline.utils.atomic_io import atomic_write_file
from cutline.utils.cache_directory import is_cached_path

type Row = Mapping[str, Any]

OUTPUT_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".xlsx", ".parquet")

_INVALID_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def check_output_format(path: Path, suffixes: Sequence[str] = OUTPUT_SUFFIXES) -> None:
    if path.suffix.lower() not in suffixes:
        raise CutlineError(
            f"Cannot write {path}: its name must end in one of {', '.join(suffixes)}."
        )


def write_rows(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Write `columns` of each row atomically. A missing value is null or an empty cell."""
    check_output_format(path)
    full_rows = ({name: row.get(name) for name in columns} for row in rows)
    if (suffix := path.suffix.lower()) in (".csv", ".tsv", ".xlsx"):
        grid: Iterable[Iterable[object]] = itertools.chain(
            [columns], (map(_flatten_list, row.values()) for row in full_rows)
        )
        escaped_grid = (
            [escape_formula(cell) if isinstance(cell, str) else cell for cell in row]
            for row in grid
        )
        write_grid(path, grid if suffix == ".xlsx" else escaped_grid)
    elif suffix == ".parquet":
        import pyarrow.parquet

        records = list(full_rows)
        table = pyarrow.table({name: [row[name] for row in records] for name in columns})
        with atomic_write_file(path) as temporary_path:
            pyarrow.parquet.write_table(table, temporary_path)
    else:
        lines = (json.dumps(row, ensure_ascii=False) for row in full_rows)
        with atomic_write_file(path) as temporary_path, _open_text_output(temporary_path) as file:
            if suffix == ".jsonl":
                file.writelines(line + "\n" for line in lines)
            else:
                elements = (f"{',' * bool(index)}\n{line}" for index, line in enumerate(lines))
                file.writelines(itertools.chain(["["], elements, ["\n]\n"]))


def _flatten_list(value: object) -> object:
    return format_cell(value) or None if isinstance(value, list) else value


def write_grid(path: Path, grid: Iterable[Iterable[object]]) -> None:
    """Write CSV, TSV or xlsx. In CSV and TSV, escaping formulas is the caller's responsibility."""
    with atomic_write_file(path) as temporary_path:
        if (suffix := path.suffix.lower()) == ".xlsx":
            _write_workbook(temporary_path, grid)
        else:
            with _open_text_output(temporary_path) as file:
                csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",").writerows(grid)


def write_dataset(dataset: Dataset, hashes: Sequence[str], directory: Path, link: bool) -> None:
    """Write a Hugging Face ImageFolder, keeping the image names where possible.

    Images are copied, or symlinked if `link` is true. An image in the cache is always copied,
    because trimming or clearing the cache deletes it.
    """
    renamed = {name: _rename_reserved_column(name) for name in dataset.columns}
    max_caption_count = max((len(sample.captions) for sample in dataset.items), default=0)
    has_key = any(normalize_name(name) in KEY_COLUMN_NAMES for name in renamed)
    rows: list[Row] = []
    used_names = set()
    for sample, content_hash in zip(dataset.items, hashes, strict=True):
        name = _choose_file_name(sample, content_hash)
        if casefold_path(name) in used_names:
            name = f"images/{len(rows)}-{content_hash}{posixpath.splitext(name)[1]}"
        used_names.add(casefold_path(name))
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if link and not is_cached_path(sample.path):
            (directory / name).symlink_to(sample.path.resolve())
        else:
            shutil.copyfile(sample.path, directory / name)
        caption = list(sample.captions) if max_caption_count > 1 else "".join(sample.captions)
        row = {"file_name": name, "caption": caption, "split": sample.split, "id": sample.id}
        rows.append(row | {renamed[column]: value for column, value in sample.columns.items()})
    columns = ["file_name", *(["caption"] if max_caption_count else []), "split", *renamed.values()]
    if not has_key and any(sample.id for sample in dataset.items):
        columns.append("id")
    write_rows(directory / "metadata.jsonl", columns, rows)


def _rename_reserved_column(column: str) -> str:
    """Prefix a column that would be read back as the image, the caption or the split."""
    reserved = (IMAGE_COLUMN_NAMES[0], CAPTION_COLUMN_NAMES[0], *SPLIT_COLUMN_NAMES)
    return f"original_{column}" if find_candidate_columns([column], reserved) else column


def _choose_file_name(sample: Sample, content_hash: str) -> str:
    name = posixpath.normpath(sample.name)
    if not is_image_name(name):
        return f"images/{content_hash}.jpg"
    is_outside = name.startswith("..") or PureWindowsPath(name).anchor or is_url(sample.name)
    return f"images/{content_hash}{posixpath.splitext(name)[1]}" if is_outside else name


def replace_control_characters(text: str) -> str:
    """Replace the characters that XML cannot represent with spaces."""
    return _INVALID_IN_XML.sub(" ", text)


def _open_text_output(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def _write_workbook(path: Path, grid: Iterable[Iterable[object]]) -> None:
    import openpyxl.cell

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def create_cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        cell = openpyxl.cell.WriteOnlyCell(sheet, replace_control_characters(value))
        cell.data_type = "s"  # openpyxl types text that starts with '=' as a formula
        return cell

    for row in grid:
        sheet.append(list(map(create_cell, row)))
    workbook.save(path)
