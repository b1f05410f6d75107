"""`TabularResult`, which gives a result its DataFrame conversions and its notebook display."""

import dataclasses
import html
import importlib
import itertools
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from cutline.errors import CutlineError, format_truncated_list
from cutline.utils.serialization import list_serialized_fields, serialize

_MAX_DISPLAYED_ROWS = 10
_MAX_DISPLAYED_VALUES = 12
_MAX_CELL_LENGTH = 300


class TabularResult:
    """A mixin for a dataclass whose field `_rows_field` is a list of dataclasses or mappings.

    A row's columns are its JSON keys. Override `_iterate_rows` for any other columns.
    """

    _rows_field: ClassVar[str]

    def to_pandas(self) -> Any:
        """Convert the result's rows to a table.

        Returns:
            A pandas DataFrame.

        Raises:
            CutlineError: pandas is not installed.
        """
        return _import_library("pandas").DataFrame(self._collect_columns())

    def to_polars(self) -> Any:
        """Convert the result's rows to a table.

        Returns:
            A Polars DataFrame.

        Raises:
            CutlineError: Polars is not installed.
        """
        return _import_library("polars").DataFrame(self._collect_columns(), strict=False)

    def _iterate_rows(self) -> Iterator[dict[str, Any]]:
        return (dict(_flatten_mapping(serialize(row))) for row in getattr(self, self._rows_field))

    def _summarize_fields(self) -> dict[str, Any]:
        """Return the values to display above the rows."""
        result_type: type = type(self)
        return {
            field.key: getattr(self, field.name)
            for field in list_serialized_fields(result_type)
            if field.name != self._rows_field
        }

    def _collect_columns(self) -> dict[str, list[Any]]:
        rows = list(self._iterate_rows())
        names = _list_column_names(rows) or self._list_declared_columns()
        return {name: [row.get(name) for row in rows] for name in names}

    def _list_declared_columns(self) -> list[str]:
        """Return the keys of the row type, so that a table without rows has its columns."""
        row_type: type = typing.get_args(typing.get_type_hints(type(self))[self._rows_field])[0]
        is_dataclass = dataclasses.is_dataclass(row_type)
        return [field.key for field in list_serialized_fields(row_type)] if is_dataclass else []

    def _repr_html_(self) -> str:
        summary = [
            f"<tr><th>{html.escape(name)}</th>{_format_cells('td', [text])}</tr>"
            for name, value in self._summarize_fields().items()
            if (text := _format_value(value))
        ]
        rows = list(itertools.islice(self._iterate_rows(), _MAX_DISPLAYED_ROWS + 1))
        names = _list_column_names(rows)
        lines = [_format_cells("th", names)] + [
            _format_cells("td", (_format_value(row.get(name)) for name in names))
            for row in rows[:_MAX_DISPLAYED_ROWS]
        ]
        table = "".join(f"<tr>{line}</tr>" for line in lines)
        note = f"<p>The first {_MAX_DISPLAYED_ROWS} rows. <code>to_pandas()</code> has all.</p>"
        # The classes keep MathJax from reading the text between two dollar signs as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{type(self).__name__}</b>'
            f"<table>{''.join(summary)}</table>{f'<table>{table}</table>' if rows else ''}"
            f"{note if len(rows) > _MAX_DISPLAYED_ROWS else ''}</div>"
        )


def _import_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise CutlineError(f"to_{name}() requires {name}: pip install {name}") from None


def _flatten_mapping(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested mappings, under keys such as `validation.loss`."""
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _list_column_names(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(rows)))


def _format_value(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:,.0f}"
    if isinstance(value, Mapping):
        entries = [f"{key}: {text}" for key in value if (text := _format_value(value[key]))]
        return format_truncated_list(entries, _MAX_DISPLAYED_VALUES)
    if isinstance(value, list | tuple):
        text = "; ".join(map(_format_value, value[:_MAX_DISPLAYED_VALUES]))
        hidden_count = len(value) - _MAX_DISPLAYED_VALUES
        return f"{text} and {hidden_count:,} more" if hidden_count > 0 else text
    if dataclasses.is_dataclass(value):
        return _format_value(serialize(value))
    text = str(value)
    return text if len(text) <= _MAX_CELL_LENGTH else text[:_MAX_CELL_LENGTH] + "…"


def _format_cells(tag: str, texts: Iterable[str]) -> str:
    return "".join(f'<{tag} style="text-align:left">{html.escape(text)}</{tag}>' for text in texts)
