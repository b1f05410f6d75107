"""Reader for Label Studio's exports: JSON, and the flat JSON-MIN and CSV."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from cutline.data.cells import parse_literal
from cutline.data.formats.annotation_file import AnnotationFile
from cutline.data.formats.record import Annotations, Match
from cutline.data.formats.table import read_rows
from cutline.data.formats.table_columns import create_caption_ambiguity_error
from cutline.data.tables import Table

_FLAT_EXPORT_COLUMNS = {"annotation_id", "annotator"}
_FORMAT_NAME = "Label Studio"


def match(file: AnnotationFile) -> Match:
    match file.json:
        case [
            {"data": dict(), "annotations": list()} | {"data": dict(), "completions": list()},
            *_,
        ]:
            return Match.SIGNATURE
    is_flat = file.is_table and set(file.table.columns) >= _FLAT_EXPORT_COLUMNS
    return Match.STRUCTURE if is_flat else Match.NONE


def read(file: AnnotationFile) -> Annotations:
    if set(file.table.columns) >= _FLAT_EXPORT_COLUMNS:
        return _read_flat_export(file)
    text_areas: dict[str, None] = {}
    table = Table.from_rows(file.path, [_flatten_task(task, text_areas) for task in file.json])
    reading = file.reading
    if text_areas and not reading.caption_column:
        names = [name for name in text_areas if "caption" in name.lower()] or list(text_areas)
        if len(names) > 1:
            raise create_caption_ambiguity_error(table, names)
        reading = replace(reading, caption_column=names[0])
    return read_rows(table, reading, _FORMAT_NAME)


def _flatten_task(task: dict[str, Any], text_areas: dict[str, None]) -> dict[str, Any]:
    """Return a task's data and submitted results, and add its text areas to `text_areas`.

    Drafts, model predictions, skipped annotations and the text of regions are not captions.
    """
    results: dict[str, list[Any]] = defaultdict(list)
    for annotation in _get_list(task, "annotations") or _get_list(task, "completions"):
        for result in _get_list(annotation, "result"):
            match result:
                case _ if annotation.get("was_cancelled"):
                    pass
                case {"value": {"x": _} | {"points": _}}:
                    pass
                case {"from_name": str(name), "value": {"text": texts}}:
                    text_areas[name] = None
                    results[name] += texts if isinstance(texts, list) else [texts]
                case {"from_name": str(name), "value": {"choices": [*choices]}}:
                    results[name] += [choice for choice in choices if choice not in results[name]]
    data = task["data"] if isinstance(task.get("data"), dict) else {}
    return {**data, **results}


def _get_list(parent: Any, key: str) -> list[Any]:
    value = parent.get(key) if isinstance(parent, dict) else None
    return value if isinstance(value, list) else []


def _read_flat_export(file: AnnotationFile) -> Annotations:
    """A text area with several lines is exported as {"text": [...]}, and one line as a string."""
    cells = {name: list(map(_unwrap_text, values)) for name, values in file.table.cells.items()}
    table = file.table.with_cells(cells)
    annotations = read_rows(table, file.reading, _FORMAT_NAME)
    if len(annotations.text_columns) == 1:
        reading = replace(file.reading, caption_column=annotations.text_columns[0])
        return read_rows(table, reading, _FORMAT_NAME)
    return annotations


def _unwrap_text(value: Any) -> Any:
    match parse_literal(value) if isinstance(value, str) and value.startswith('{"text"') else value:
        case {"text": texts}:
            return texts
    return value
