"""The predictions and references of `score`, from files, tables, or pycocoevalcap's objects."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cutline.data.dataset import Dataset, Reading, Sample, StrPath
from cutline.data.directories import is_image_name
from cutline.data.downloads import is_url
from cutline.data.in_memory import (
    DataSource,
    InMemoryData,
    build_table,
    format_source_name,
    is_dataframe,
    is_image_object,
    iterate_entries,
)
from cutline.data.loading import read_model_dataset
from cutline.data.predictions import Prediction, parse_predictions, read_predictions
from cutline.errors import CutlineError, format_truncated_list

type Captions = str | Iterable[str] | Iterable[Mapping[str, Any]]
"""One image's captions. pycocoevalcap's tokenizer takes each as `{"caption": ...}`."""

type Predictions = StrPath | Mapping[Any, Captions] | Iterable[Captions] | InMemoryData
type ReferenceSource = DataSource | Mapping[Any, Captions] | Iterable[Captions]

_REFERENCES_NAME = Path("the references")


def load_references(
    data: ReferenceSource, reading: Reading, needs_images: bool, caption_column: str | None = None
) -> Dataset:
    source: Any = _unwrap_coco_object(data)
    if not isinstance(source, str | os.PathLike | Dataset | Mapping) and not is_dataframe(source):
        source = list(iterate_entries(source))
    if isinstance(source, str | os.PathLike | Dataset) or _is_table(source):
        return read_model_dataset(source, reading, caption_column, needs_images)
    samples = (
        Sample(name, Path(name), captions)
        for name, captions in _index_captions(source, "reference").items()
    )
    return Dataset(_REFERENCES_NAME, tuple(samples))


def load_predictions(
    predictions: Predictions, column: str | None = None, reference_column: str | None = None
) -> list[Prediction]:
    if isinstance(predictions, str | os.PathLike):
        return read_predictions(Path(predictions), column, reference_column)
    source: Any = _unwrap_coco_object(predictions)
    if not isinstance(source, Mapping) and not is_dataframe(source):
        source = list(iterate_entries(source))
    if not isinstance(source, Mapping) and _is_table(source):
        return parse_predictions(build_table(source, format_source_name(source)), column)
    captions = _index_captions(source, "prediction")
    if invalid := [name for name, texts in captions.items() if len(texts) != 1]:
        raise CutlineError(
            f"Each prediction must be one string. These are not: {format_truncated_list(invalid)}."
        )
    return [Prediction((name,), text, f"prediction {name}") for name, [text] in captions.items()]


def _unwrap_coco_object(source: Any) -> Any:
    """Return the annotations by image id, if `source` is a pycocotools `COCO` or its JSON."""
    if hasattr(source, "imgToAnns"):
        return source.imgToAnns
    if not isinstance(source, Mapping) or not isinstance(source.get("annotations"), list):
        return source
    annotations: dict[Any, list[Any]] = {}
    for number, annotation in enumerate(source["annotations"], 1):
        if not isinstance(annotation, Mapping) or "image_id" not in annotation:
            raise CutlineError(f"Entry {number} of 'annotations' has no 'image_id'.")
        annotations.setdefault(annotation["image_id"], []).append(annotation)
    return annotations


def _is_table(source: Any) -> bool:
    """Whether `source` names its images in rows or pairs, and not by key or position."""
    if isinstance(source, Mapping):
        return any(map(is_dataframe, source.values()))
    return is_dataframe(source) or (bool(source) and _is_row(source[0]))


def _is_row(entry: Any) -> bool:
    """Two strings are a pair only if the first names an image. Otherwise they are captions."""
    if not isinstance(entry, tuple | list) or len(entry) != 2:
        return isinstance(entry, Mapping)
    image, captions = entry
    if isinstance(image, str):
        is_name = is_image_name(image) or is_url(image)
        return (is_name and not is_image_name(str(captions))) or isinstance(captions, list | tuple)
    return isinstance(image, int | os.PathLike) or is_image_object(image)


def _index_captions(source: Any, description: str) -> dict[str, tuple[str, ...]]:
    """Key the captions by the text of each image's key or position."""
    entries = source.items() if isinstance(source, Mapping) else enumerate(source)
    captions: dict[str, tuple[str, ...]] = {}
    for key, value in entries:
        is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
        texts = [
            element.get("caption") if isinstance(element, Mapping) else element
            for element in (value if is_list else [value])
        ]
        if not all(isinstance(text, str) for text in texts):
            raise CutlineError(
                f"The {description} for {key!r} must be a string, a list of strings or a list of "
                f"dicts with a 'caption', not {value!r:.80}."
            )
        if str(key) in captions:
            raise CutlineError(f"Two {description}s have the key {key}, in different types.")
        captions[str(key)] = tuple(map(str, texts))
    return captions
