"""Reading a file of predicted captions, and matching them to a dataset's samples."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote

from cutline.data.caption_source import list_source_columns
from cutline.data.columns import IMAGE_COLUMN_NAMES, find_candidate_columns
from cutline.data.dataset import Sample
from cutline.data.directories import is_image_name, list_path_suffixes
from cutline.data.formats import table_columns
from cutline.data.formats.table import parse_captions
from cutline.data.names import (
    NameMatcher,
    get_stem,
    match_column,
    normalize_name,
    normalize_path,
    parse_image_number,
)
from cutline.data.summary import format_count
from cutline.data.tables import Table, format_cells, read_table
from cutline.errors import CutlineError, format_truncated_list
from cutline.utils.input_guard import record_inputs
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger

_PREDICTION_COLUMN_NAMES = (
    r"predictions?|predicted(caption)?|generated(text|caption)|hypothesis|candidate",
    r"(pred|preds|predicted|prediction|gen|generated|generation|hyp|model|output|candidate)"
    r"(caption|text|output|response)?|(caption|text)(pred|predicted|generated)",
)
_REFERENCE_COLUMN_NAMES = [
    r"(references?|refs?|gts?|groundtruths?|gold|targets?|labels?|true|truth|human|original)"
    r"(captions?|texts?)?\d*|review_?reasons"
]
_MAX_COPIED_FRACTION = 0.9
_MIN_ID_DIGITS = 6
"""After a prefix, a shorter number in a file name may count a product's photos."""


@dataclass(frozen=True, slots=True)
class Prediction:
    names: tuple[str, ...]
    """The image's identifiers in the row: a file name, an id, or both."""
    caption: str
    source_location: str
    confidence: float = 1.0
    key_column: str | None = field(default=None, compare=False)
    """The column of the first of `names`, if it is an id and not a file name."""
    ambiguity_error: str | None = field(default=None, compare=False)
    """The error to raise if the captions turn out to be copies of the references."""
    review_reasons: str = ""
    """The cell of that name, as `format_reasons` writes it."""
    error_probability: float | None = None
    is_per_row: bool = False
    """Whether the image may have further predictions, for other rows that name it."""


def read_predictions(
    path: Path, prediction_column: str | None = None, reference_column: str | None = None
) -> list[Prediction]:
    record_inputs([path])
    if not path.is_file():
        raise CutlineError(f"{path} is not a file of predictions: there is no such file.")
    named_columns = [prediction_column] if prediction_column else []
    table = read_table(path, named_columns=named_columns)
    if reference_column and not prediction_column and _is_filled_copy(table):
        # The model filled the column that holds the references in the original.
        prediction_column = match_column(path, table.columns, reference_column)
    return parse_predictions(table, prediction_column)


def _is_filled_copy(table: Table) -> bool:
    return "review_reasons" in table.columns and bool(list_source_columns(table.columns))


def parse_predictions(table: Table, prediction_column: str | None = None) -> list[Prediction]:
    if not table.row_numbers:
        raise CutlineError(f"{table.path} holds no predictions.")
    table = table_columns.flatten_columns(table, table_columns.list_nested_columns(table))
    key_columns = _find_key_columns(table)
    column, other_columns = _find_prediction_column(table, prediction_column, key_columns)
    ambiguity_error = (
        f"{table.path}: '{column}' holds the references themselves. Choose from "
        f"{format_truncated_list([column, *other_columns])} "
        f"with {format_parameter('prediction_column')}."
    )
    confidences, reasons, error_probabilities, ranks = (
        _list_result_cells(table, name)
        for name in ("confidence", "reviewreasons", "errorprobability", "rank")
    )
    is_result = "review_reasons" in table.columns
    is_filled_copy = _is_filled_copy(table)
    is_per_row = is_filled_copy or (is_result and "source_location" in table.columns)
    is_ranked = is_result and not is_filled_copy and "1" in ranks
    keys = zip(*(format_cells(table.cells[name]) for name in key_columns), strict=True)
    predictions = []
    for index, (row_number, row_keys) in enumerate(zip(table.row_numbers, keys, strict=True)):
        if is_ranked and ranks[index] not in ("", "1"):  # a further caption of the same image
            continue
        location = table.format_location(row_number)
        names = tuple(filter(None, row_keys))
        captions = parse_captions(table.cells[column][index], location)
        is_absent = table.objects and column not in table.objects[index]
        if not names or len(captions) != 1 or is_absent:
            raise CutlineError(f"{location}: a prediction needs an image name and one caption.")
        predictions.append(
            Prediction(
                names,
                captions[0],
                location,
                1 if (confidence := _parse_number(confidences[index])) is None else confidence,
                key_columns[0] if row_keys[0] and not is_image_name(row_keys[0]) else None,
                ambiguity_error if other_columns else None,
                reasons[index],
                _parse_number(error_probabilities[index]),
                is_per_row,
            )
        )
    logger.info(
        "Read %s (image column: %s; prediction column: %s): %s.",
        table.path,
        key_columns[0],
        column,
        format_count(len(predictions), "prediction"),
    )
    return predictions


def _list_result_cells(table: Table, name: str) -> list[str]:
    """A filled copy prefixes `name` if the user's table has such a column."""
    columns = find_candidate_columns(table.columns, [f"(new)+{name}", name])
    return format_cells(table.cells[columns[-1]]) if columns else [""] * len(table.row_numbers)


def _find_key_columns(table: Table) -> list[str]:
    # COCO's results may number their rows with 'id', so that column is used only as a last resort.
    columns = [
        name
        for pattern in IMAGE_COLUMN_NAMES[:-1]
        for name in find_candidate_columns(table.columns, [pattern])
    ]
    columns = (
        columns
        or table_columns.list_file_name_columns(table)[:1]
        or find_candidate_columns(table.columns, IMAGE_COLUMN_NAMES)
    )
    if not columns:
        raise _create_missing_column_error(table)
    return columns


def _find_prediction_column(
    table: Table, name: str | None, key_columns: Sequence[str]
) -> tuple[str, list[str]]:
    """Return the column, and the others that hold the predictions if it holds the references."""
    if name:
        return table_columns.find_named_column(table, name), []
    text_columns = table_columns.list_text_columns(table, key_columns)
    named = find_candidate_columns(table.columns, _PREDICTION_COLUMN_NAMES[:1])
    # `model` and `output` may hold names, and `pred` may hold one-word labels.
    named = named or find_candidate_columns(
        [
            column
            for column in table.columns
            if column in text_columns or normalize_name(column).startswith("pred")
        ],
        _PREDICTION_COLUMN_NAMES[1:],
    )
    references = find_candidate_columns(table.columns, _REFERENCE_COLUMN_NAMES)
    other_cells = {
        column: cells for column, cells in table.cells.items() if column not in references
    }
    try:
        candidates = named or table_columns.find_caption_columns(
            replace(table, cells=other_cells), None, key_columns
        )
    except CutlineError:
        candidates = text_columns
    if not candidates:
        raise _create_missing_column_error(table)
    if len(candidates) > 1:
        raise CutlineError(
            f"{table.path}: cannot detect the column of predictions. Choose from "
            f"{format_truncated_list(candidates, 20)} with {format_parameter('prediction_column')}."
        )
    others = [column for column in text_columns if column not in (*candidates, *references)]
    return candidates[0], [] if named else others


def _create_missing_column_error(table: Table) -> CutlineError:
    return CutlineError(
        f"{table.path} needs a 'file_name' or 'image_id' column, and one 'caption' column or one "
        f"named by {format_parameter('prediction_column')}. "
        f"It has: {format_truncated_list(table.columns, 20)}."
    )


def match_predictions(
    predictions: Sequence[Prediction], samples: Sequence[Sample]
) -> tuple[dict[int, str], list[Prediction]]:
    """Return the captions by sample index, and the predictions that match no sample."""
    matched, unmatched = index_predictions(predictions, samples)
    return {index: prediction.caption for index, prediction in matched.items()}, unmatched


def index_predictions(
    predictions: Sequence[Prediction], samples: Sequence[Sample]
) -> tuple[dict[int, Prediction], list[Prediction]]:
    """Return the predictions by sample index, and those that match no sample."""
    unmatched = []
    matched: dict[int, list[Prediction]] = defaultdict(list)
    for prediction, indices in zip(predictions, _match_samples(predictions, samples), strict=True):
        if len({samples[index].path for index in indices}) > 1:
            candidates = format_truncated_list([samples[index].name for index in indices])
            raise CutlineError(
                f"{prediction.source_location}: '{prediction.names[0]}' could be {candidates}."
            )
        for index in indices:
            matched[index].append(prediction)
        if not indices:
            unmatched.append(prediction)
    if repeated := [
        group for group in matched.values() if len(group) > 1 and not group[0].is_per_row
    ]:
        raise CutlineError(
            f"{repeated[0][1].source_location} repeats an image. "
            "Give each image one prediction. "
            f"Repeated: {format_truncated_list([group[0].names[0] for group in repeated])}."
        )
    _check_for_copied_references({index: group[0] for index, group in matched.items()}, samples)
    return {index: group[0] for index, group in matched.items()}, unmatched


def _check_for_copied_references(
    matched: Mapping[int, Prediction], samples: Sequence[Sample]
) -> None:
    """A table of results often has the reference in `caption`, beside the model's output."""
    if not (error := next((prediction.ambiguity_error for prediction in matched.values()), None)):
        return
    copied_count = sum(
        normalize_name(prediction.caption) in map(normalize_name, samples[index].captions)
        for index, prediction in matched.items()
    )
    if copied_count >= _MAX_COPIED_FRACTION * len(matched):
        raise CutlineError(error)


def _parse_number(cell: str) -> float | None:
    """The scores only order a review, so a cell that is not a number is no error."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def _match_ids(
    predictions: Sequence[Prediction], samples: Sequence[Sample]
) -> list[list[int]] | None:
    """Match predictions that give only an id, if it is not the samples' own `id`.

    A reference column of the same name wins. A column called `id` may only number the rows, so it
    competes with the numbers in the file names.
    """
    column = predictions[0].key_column if predictions else None
    if (
        not column
        or any(prediction.key_column != column for prediction in predictions)
        or not samples
    ):
        return None

    def match_keys(keys: Iterable[str | None]) -> list[list[int]]:
        indices = defaultdict(list)
        for index, key in enumerate(keys):
            indices[_strip_leading_zeros(key or "")].append(index)
        return [indices.get(_strip_leading_zeros(entry.names[0]), []) for entry in predictions]

    columns = {normalize_name(name): name for name in samples[0].columns}
    if same_column := columns.get(normalize_name(column)):
        matches = match_keys(sample.columns.get(same_column) for sample in samples)
        return matches if any(matches) else None
    row_id_column = columns.get("id")
    if not row_id_column or samples[0].id != samples[0].columns[row_id_column]:
        return None
    by_id = match_keys(sample.id for sample in samples)
    by_number = match_keys(parse_image_number(sample.name, _MIN_ID_DIGITS) for sample in samples)
    id_count, number_count = (sum(map(bool, matches)) for matches in (by_id, by_number))
    if id_count and id_count == number_count and by_id != by_number:
        raise CutlineError(
            f"{predictions[0].source_location}: '{column}' could be the references' "
            f"'{row_id_column}' column, or the number in their file names. Give the predictions a "
            f"'file_name' column, or the references a column called '{column}'."
        )
    return by_number if number_count > id_count else None


def _match_samples(
    predictions: Sequence[Prediction], samples: Sequence[Sample]
) -> Iterator[list[int]]:
    """Yield the indices of the samples that each prediction names.

    An exact name or id wins. Otherwise, directories, extension and letter case are ignored.
    """
    if (matches := _match_ids(predictions, samples)) is not None:
        yield from matches
        return
    indices_by_name = defaultdict(list)
    for index, sample in enumerate(samples):
        for name in {sample.name, sample.id or sample.name, sample.url or sample.name}:
            indices_by_name[name].append(index)
    aliases = (
        (alias, index) for index, sample in enumerate(samples) for alias in _list_aliases(sample)
    )
    matcher = None  # built on first use, as exact names are the common case
    for prediction in predictions:
        if not (indices := indices_by_name.get(prediction.names[0])):
            matcher = matcher or NameMatcher(aliases, map(_build_query, predictions))
            indices = matcher.find_targets(_build_query(prediction), prediction.source_location)
            exact = {index for name in prediction.names for index in indices_by_name.get(name, ())}
            indices = [index for index in indices if index in exact] or indices
        yield indices


def _list_aliases(sample: Sample) -> list[str]:
    """A prefix limits an alias to the query that has it: '#' to an id, '=' to a file name."""
    name, key = normalize_path(sample.name), normalize_path(sample.id or sample.name)
    stem = get_stem(name) if is_image_name(name) else name
    number = parse_image_number(f"{stem}.jpg", _MIN_ID_DIGITS)
    return [
        *list_path_suffixes(name),
        f"/{name}",
        stem,
        _strip_leading_zeros(stem),
        key,
        _strip_leading_zeros(key),
        *([] if is_image_name(name) else [f"={_strip_leading_zeros(name)}", f"={name}"]),
        *([f"#{number}"] if number else []),
        *(f"={stem}" for stem in _list_download_stems(sample)),
    ]


def _list_download_stems(sample: Sample) -> list[str]:
    """Return the stems that the file of a URL may have had when the predictions were made."""
    if not sample.url:
        return []
    keys = find_candidate_columns(list(sample.columns), ["|".join(IMAGE_COLUMN_NAMES[3:])])
    names = [unquote(sample.url.partition("?")[0]), *sample.columns.values()]
    return [*map(get_stem, filter(is_image_name, names)), *(sample.columns[key] for key in keys)]


def _build_query(prediction: Prediction) -> list[str]:
    """'val/1.jpg' is not 'train/1.jpg', so a suffix with a leading '/' matches only a full name."""
    return [
        alias
        for name in map(normalize_path, prediction.names)
        for alias in (
            name,
            *(f"/{suffix}" for suffix in list_path_suffixes(name)[1:]),
            _strip_leading_zeros(name),
            *_list_fallback_names(name),
        )
    ]


def _list_fallback_names(name: str) -> list[str]:
    """The id 42 is also COCO_val2014_000000000042.jpg, on either side, and a.jpg is the id `a`."""
    if name.isdigit():
        return [f"#{_strip_leading_zeros(name)}"]
    if not is_image_name(name):
        return []
    number = parse_image_number(name, _MIN_ID_DIGITS)
    return [f"={get_stem(name)}", *([f"={number}"] if number else [])]


def _strip_leading_zeros(name: str) -> str:
    """COCO's file 000000000042.jpg has the image id 42."""
    return (name.lstrip("0") or "0") if name.isdigit() else name
