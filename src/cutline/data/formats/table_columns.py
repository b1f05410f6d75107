"""Detection of the columns that hold a table's images, captions, splits and keys."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from cutline.data.cells import (
    is_image_reference,
    is_text_column,
    parse_literal,
    split_image_references,
)
from cutline.data.columns import (
    CAPTION_COLUMN_NAMES,
    IMAGE_COLUMN_NAMES,
    KEY_COLUMN_NAMES,
    KNOWN_COLUMN_NAME,
    SPLIT_COLUMN_NAMES,
    find_candidate_columns,
)
from cutline.data.dataset import SPLITS, TRAIN, normalize_split_name
from cutline.data.directories import is_image_name
from cutline.data.downloads import is_url
from cutline.data.formats.record import EmbeddedImage
from cutline.data.names import match_column, normalize_name
from cutline.data.tables import Table, format_cell
from cutline.data.tables.table import check_cell_count
from cutline.errors import CutlineError, format_truncated_list
from cutline.utils.parameter_names import format_parameter

_CAPTION_NAMES, _TEXT_NAMES, _WEAK_NAMES = CAPTION_COLUMN_NAMES
_IMAGE_TEXT_NAMES = (
    r"(image|img|picture|photo)(alt(text|tag)?|captions?|descriptions?)"
    r"|caption(str|text)|alttag|alternativetext"
)
# A column with one of these names is the caption column only if it holds phrases.
_PHRASE_NAMES = (
    r".*(caption|alttext).*|raw|sentencesraw|paragraph|references|refs|referencestrs",
    r"response|reply|answer|output|completion|result|assistant|target",
)
_IMAGE_LIST_NAMES = r"(product)?(image|img|picture|photo)(s|urls|links|paths|files)"
_SPLIT_LIKE_NAMES = r".*split.*|(sub|image|data)?set|partition|fold|stage|phase"
_REQUEST = re.compile(r"<image>|^(describe|write|generate|provide|give)\b|[?？]$", re.IGNORECASE)
_RESULT_TEXT_NAMES = re.compile(
    r"(new)*(reviewreasons|captionsource|sourcelocation|alternative\d+)"
)
_MAX_FLATTENING_DEPTH = 3


class MissingImageColumnError(CutlineError):
    """No column holds or identifies images."""


def find_image_columns(table: Table, name: str | None) -> list[str]:
    """Return one column, or several numbered ones such as photo_1 to photo_4."""
    if name:
        return [find_named_column(table, name)]
    first_images = {
        column: [image for value in values for image in _list_images(value)[:1]]
        for column, values in table.sampled_cells.items()
    }
    embedded = [
        column
        for column, images in first_images.items()
        if any(isinstance(image, EmbeddedImage) for image in images)
    ]
    valued = embedded or [
        column
        for column, images in first_images.items()
        if any(
            is_image_name(re.split("[?#]", image)[0] if is_url(image) else image)
            for image in map(str, images)
        )
    ]
    urls = [
        column
        for column, images in first_images.items()
        if any(is_url(str(image)) for image in images)
    ]
    candidates = _find_columns(embedded or table.columns, IMAGE_COLUMN_NAMES[:2])
    if len(candidates) > 1:
        candidates = [column for column in candidates if column in (*valued, *urls)] or candidates
    if not candidates and len(valued) > 1:
        if len({re.sub(r"\d+", "", normalize_name(column)) for column in valued}) == 1:
            return valued
        candidates = _find_columns(valued, [_IMAGE_LIST_NAMES])
    candidates = (
        candidates
        or (valued if len(valued) == 1 or embedded else [])
        or _find_columns(urls, [_IMAGE_LIST_NAMES])
        or _find_columns(table.columns, IMAGE_COLUMN_NAMES[2:])
        or valued
        or urls
    )
    if len(candidates) > 1 and len(url_candidates := set(candidates) & set(urls)) == 1:
        return list(url_candidates)  # the others name local copies, which are preferred
    if len(candidates) > 1 and (column := _find_fullest_paths(table, candidates)):
        return [column]
    if len(candidates) != 1:
        raise (CutlineError if candidates else MissingImageColumnError)(
            f"{table.path}: cannot detect the image column. Choose from "
            f"{format_truncated_list(candidates or table.columns, 20)} with "
            f"{format_parameter('picture_column')}."
        )
    return candidates


def find_caption_columns(table: Table, name: str | None, image_columns: Sequence[str]) -> list[str]:
    """Return no column, one, or several numbered ones such as caption_1 to caption_5."""
    if name:
        return [find_named_column(table, name)]
    columns = [column for column in table.columns if column not in image_columns]
    if candidates := _find_columns(columns, [_CAPTION_NAMES]):
        # Numbered columns belong together, unless they are nested in different fields.
        if len({re.sub(r"[\W\d_]", "", column.lower()).rstrip("s") for column in candidates}) == 1:
            return candidates
        raise create_caption_ambiguity_error(table, candidates)
    text_columns = list_text_columns(table, image_columns)
    candidates = (
        _find_columns(columns, [f"{_TEXT_NAMES}|{_IMAGE_TEXT_NAMES}"])
        or _find_columns(text_columns, _PHRASE_NAMES)
        or [column for column in text_columns if _is_caption_name(column.partition(".")[0])]
    )
    if not candidates and table.grid and not table.header_row:
        candidates = text_columns
    is_weak = not candidates
    candidates = candidates or _find_columns(columns, [_WEAK_NAMES])
    if len(candidates) == 1:
        candidates += _find_response_columns(table, candidates[0], text_columns, is_weak)
    if len(candidates) > 1:
        raise create_caption_ambiguity_error(table, candidates)
    return candidates


def is_weak_caption_name(column: str) -> bool:
    """Whether the name, such as `comment`, only sometimes means a caption."""
    return bool(_find_columns([column], [_WEAK_NAMES]))


def create_caption_ambiguity_error(table: Table, columns: Sequence[str]) -> CutlineError:
    return CutlineError(
        f"{table.path}: cannot detect the caption column. Choose from "
        f"{format_truncated_list(columns, 20)} with {format_parameter('caption_column')}."
    )


def list_text_columns(table: Table, excluded: Sequence[str] = ()) -> list[str]:
    return [
        column
        for column, values in table.sampled_cells.items()
        if column not in excluded
        and not _RESULT_TEXT_NAMES.fullmatch(normalize_name(column))
        and is_text_column(values)
    ]


def list_file_name_columns(table: Table) -> list[str]:
    return [
        column
        for column, values in table.sampled_cells.items()
        if any(
            isinstance(value, str) and is_image_name(value) and not is_url(value)
            for value in values
        )
    ]


def find_named_column(table: Table, name: str) -> str:
    if (column := match_column(table.path, table.columns, name)) is None:
        raise CutlineError(
            f"{table.path} has no column '{name}'. "
            f"It has: {format_truncated_list(table.columns, 20)}."
        )
    return column


def find_split_column(table: Table, excluded: Sequence[str]) -> str | None:
    """Return the column called `split`, or else one that holds nothing but split names."""
    if named := _find_columns(table.columns, SPLIT_COLUMN_NAMES):
        return named[0]
    for column, values in table.sampled_cells.items():
        if column in excluded or not values or _get_split(values[0]) not in SPLITS:
            continue
        splits = set(map(_get_split, set(map(format_cell, table.cells[column])) - {""}))
        is_named = re.fullmatch(_SPLIT_LIKE_NAMES, normalize_name(column))
        if splits <= set(SPLITS) and (is_named or (TRAIN in splits and len(splits) > 1)):
            return column
    return None


def find_key_column(table: Table) -> str | None:
    """Return the column that predictions may use in place of the file name."""
    patterns = ["imageid", "cocoid", "imgid", "|".join(KEY_COLUMN_NAMES)]
    return next(iter(find_candidate_columns(table.columns, patterns)), None)


def list_nested_columns(table: Table) -> list[str]:
    return [
        column
        for column, values in table.sampled_cells.items()
        if values and _holds_objects(values[0])
    ]


def decode_nested_cells(table: Table) -> Table:
    """Parse the JSON objects that a delimited file stores as text, in columns of known names."""
    decoded = {
        column: [
            parse_literal(cell) if isinstance(cell, str) and cell else cell
            for cell in table.cells[column]
        ]
        for column, values in table.sampled_cells.items()
        if values
        and isinstance(values[0], str)
        and values[0].startswith(("[{", '{"', "{'"))
        and KNOWN_COLUMN_NAME.fullmatch(normalize_name(column))
        and _holds_objects(parse_literal(values[0]))
    }
    return table.with_cells(decoded) if decoded else table


def flatten_columns(table: Table, columns: Sequence[str]) -> Table:
    """Replace each of `columns` with one for each nested field, named as in `meta.caption`."""
    if not columns:
        return table
    cells: dict[str, Sequence[Any]] = {}
    for column, values in table.cells.items():
        for name, child_values in (
            _flatten_values(column, values, 1) if column in columns else [(column, values)]
        ):
            cells[name] = child_values
            check_cell_count(table.path, len(values), len(cells))
    return replace(table, cells=cells, objects=())


def _flatten_values(
    name: str, values: Sequence[Any], depth: int
) -> Iterator[tuple[str, Sequence[Any]]]:
    filled = list(filter(None, values))
    if depth > _MAX_FLATTENING_DEPTH or not filled or not all(map(_holds_objects, filled)):
        yield name, values
        return
    objects = (
        entry for value in filled for entry in (value if isinstance(value, list) else [value])
    )
    for key in {key: None for entry in objects if isinstance(entry, dict) for key in entry}:
        children = [_get_field(value, key) for value in values]
        yield from _flatten_values(f"{name}.{key}", children, depth + 1)


def _get_field(value: Any, key: str) -> Any:
    if isinstance(value, list):
        fields = [_get_field(entry, key) for entry in value]
        return [
            entry for field in fields for entry in (field if isinstance(field, list) else [field])
        ]
    return value.get(key) if isinstance(value, dict) else None


def _holds_objects(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) and value else value, dict)


def _find_columns(columns: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Like `find_candidate_columns`, but a nested column also matches by its last field."""
    for pattern in patterns:
        matches = find_candidate_columns(columns, [pattern]) or [
            column
            for column in columns
            if "." in column and re.fullmatch(pattern, normalize_name(column.rpartition(".")[2]))
        ]
        if matches:
            return matches
    return []


def _is_caption_name(name: str) -> bool:
    return bool(find_candidate_columns([name], [_CAPTION_NAMES, _TEXT_NAMES]))


def _list_images(value: Any) -> list[str | EmbeddedImage]:
    values = value if isinstance(value, list) else [value]
    if values and isinstance(values[0], str):
        values = split_image_references(values[0].strip())
    return [
        value
        for value in values
        if isinstance(value, EmbeddedImage)
        or (isinstance(value, str) and is_image_reference(value))
    ]


def _find_fullest_paths(table: Table, columns: Sequence[str]) -> str | None:
    """Of columns that name the same files, such as `a.jpg` and `images/a.jpg`, pick the fullest."""
    paths = {
        column: ["/" + format_cell(value).replace("\\", "/") for value in table.cells[column][:50]]
        for column in columns
    }
    fullest = max(columns, key=lambda column: sum(map(len, paths[column])))
    are_same_files = all(
        is_image_name(path) and path.endswith(suffix)
        for column in columns
        for path, suffix in zip(paths[fullest], paths[column], strict=True)
    )
    return fullest if are_same_files else None


def _find_response_columns(
    table: Table, column: str, text_columns: Sequence[str], is_weak: bool
) -> list[str]:
    """If `column` reads like a prompt, or repeats like one, return the likelier text columns."""

    def count_distinct(name: str) -> int:
        return len(set(map(str, filter(None, table.cells[name]))))

    others = [name for name in text_columns if name != column]
    sample = set(map(str, table.sampled_cells[column]))
    if sample and all(map(_REQUEST.search, sample)):
        return others
    if not others or not sample or (len(sample) > 1 and not is_weak):
        return []
    distinct_count = count_distinct(column)
    is_repeated = len(table.sampled_cells[column]) > 1 and (distinct_count == 1 or is_weak)
    return [name for name in others if is_repeated and count_distinct(name) >= 2 * distinct_count]


def _get_split(value: Any) -> str | None:
    return normalize_split_name(value) if isinstance(value, str) else None
