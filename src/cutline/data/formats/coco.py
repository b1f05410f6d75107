"""Reader for COCO caption, instance and panoptic files, and Karpathy split files."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from cutline.data.columns import CAPTION_COLUMN_NAMES, IMAGE_COLUMN_NAMES, find_candidate_columns
from cutline.data.formats.annotation_file import AnnotationFile
from cutline.data.formats.record import Annotations, Match, Record
from cutline.data.formats.table import (
    format_rejection_note,
    is_rejection,
    list_rejection_flags,
    parse_captions,
)
from cutline.data.tables import format_cell
from cutline.errors import CutlineError

_RESERVED_FIELDS = {"file_name", "filename", "filepath", "sentences", "sentids", "split", "id"}


@dataclass
class _Index:
    """The content of `annotations`, by image id."""

    captions: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    objects: dict[str, list[tuple[str, str]]] = field(default_factory=lambda: defaultdict(list))
    rejected_count: int = 0


@dataclass
class _Position:
    """The entry being read, which an error names."""

    entry_type: str = ""
    number: int = 0

    def iterate_entries(self, entry_type: str, entries: list[Any] | None) -> Iterator[Any]:
        self.entry_type = entry_type
        for self.number, entry in enumerate(entries or [], 1):
            yield entry


def match(file: AnnotationFile) -> Match:
    """A list of self-contained rows is a table, even under the key `images` or `annotations`."""
    match file.json:
        case {"images": [dict(), *_] | [], "annotations": list()}:
            return Match.SIGNATURE
        case {"annotations": [dict(annotation), *_]}:
            names_image = find_candidate_columns(list(annotation), IMAGE_COLUMN_NAMES[:3])
            return Match.NONE if names_image else Match.SIGNATURE
        case {"images": [dict(image), *_]}:
            has_caption = find_candidate_columns(list(image), CAPTION_COLUMN_NAMES)
            is_karpathy = isinstance(image.get("sentences"), list)
            return Match.NONE if has_caption and not is_karpathy else Match.SIGNATURE
    return Match.NONE


def read(file: AnnotationFile) -> Annotations:
    path, content = file.path, file.json
    for section in ("categories", "annotations", "images"):
        if not isinstance(content.get(section) or [], list):
            raise CutlineError(f"{path}: '{section}' must be a list.")
    with _locate_errors(file) as position:
        index = _index_annotations(file, position)
        records = [
            _read_image(
                image, index, bool(content.get("categories")), f"{path}, image {position.number}"
            )
            for image in position.iterate_entries("image", content.get("images"))
        ]
    listed_ids = {record.id or "" for record in records}
    records += [
        Record(image_id, tuple(captions), f"{path}, image_id {image_id}", id=image_id)
        for image_id, captions in index.captions.items()
        if image_id not in listed_ids
    ]
    notes = [format_rejection_note(index.rejected_count)] if index.rejected_count else []
    return Annotations(
        path, records, "COCO" if "annotations" in content else "Karpathy", notes=notes
    )


@contextmanager
def _locate_errors(file: AnnotationFile) -> Iterator[_Position]:
    position = _Position()
    try:
        yield position
    except (KeyError, TypeError, AttributeError) as error:
        cause = (
            f"{error} is missing" if isinstance(error, KeyError) else "it has the wrong structure"
        )
        raise CutlineError(
            f"{file.path}, {position.entry_type} {position.number}: {cause}."
        ) from None


def _index_annotations(file: AnnotationFile, position: _Position) -> _Index:
    categories = {
        category["id"]: (category["name"], category.get("supercategory", ""))
        for category in position.iterate_entries("category", file.json.get("categories"))
    }
    annotations = file.json.get("annotations") or []
    fields = list(
        {name: None for entry in annotations if isinstance(entry, dict) for name in entry}
    )
    flags = list_rejection_flags(fields)
    caption_field = "caption"
    if file.reading.caption_column in fields:
        caption_field = file.reading.caption_column or caption_field
    elif caption_field not in fields and not categories:
        caption_field = next(
            iter(find_candidate_columns(fields, CAPTION_COLUMN_NAMES)), caption_field
        )
    index = _Index()
    for annotation in position.iterate_entries("annotation", annotations):
        image_id = format_cell(annotation["image_id"])
        if flags and any(is_rejection(flag, annotation.get(flag)) for flag in flags):
            index.rejected_count += 1
        elif caption_field in annotation or not categories:
            if isinstance(caption := annotation[caption_field], list):
                location = f"{file.path}, annotation {position.number}"
                index.captions[image_id] += parse_captions(caption, location)
            else:
                index.captions[image_id].append(format_cell(caption))
        else:
            segments = annotation.get("segments_info", [annotation])
            index.objects[image_id] += [categories[entry["category_id"]] for entry in segments]
    return index


def _read_image(image: Any, index: _Index, has_categories: bool, location: str) -> Record:
    image_id = format_cell(image.get("cocoid", image.get("imgid", image.get("id"))))
    name = format_cell(image.get("file_name") or image.get("filename")) or image_id
    columns = {key: format_cell(image[key]) for key in image if key not in _RESERVED_FIELDS}
    for level, column in enumerate(("categories", "supercategories") if has_categories else ()):
        columns[column] = format_cell(sorted({names[level] for names in index.objects[image_id]}))
    sentences = [
        sentence
        if isinstance(sentence, str)
        else (sentence["raw"] if "raw" in sentence else " ".join(sentence["tokens"]))
        for sentence in image.get("sentences", [])
    ]
    directory = format_cell(image.get("filepath"))
    return Record(
        f"{directory}/{name}" if directory else name,
        (*map(format_cell, sentences), *index.captions.get(image_id, ())),
        location,
        columns,
        format_cell(image.get("split")),
        image_id or None,
    )
