"""Reader for WebDataset shards: tar files in which a sample's members share a name prefix."""

import posixpath
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from cutline.data.directories import MAX_IMAGE_BYTES, is_image_name, is_system_file
from cutline.data.formats.annotation_file import AnnotationFile
from cutline.data.formats.record import (
    Annotations,
    EmbeddedImage,
    Match,
    Record,
    cache_embedded_image,
)
from cutline.data.formats.table import parse_captions
from cutline.data.formats.table_columns import create_caption_ambiguity_error, find_caption_columns
from cutline.data.tables import Table, format_cell
from cutline.data.tables.text import decode_text
from cutline.errors import CutlineError, format_truncated_list
from cutline.utils.parsing import parse_json

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")

_TEXT_SUFFIXES = (".txt", ".text", ".caption")
_INPUT_FIELD = re.compile(r"input|image|img|source|rgb|original", re.IGNORECASE)
_DERIVED_FIELD = re.compile(r"target|output|label|mask\w*|seg\w*|depth|thumb\w*", re.IGNORECASE)
_TEXT_FIELD = re.compile(r"caption|prompt|response", re.IGNORECASE)


def is_shard_name(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES)


def match(file: AnnotationFile) -> Match:
    return Match.SIGNATURE if is_shard_name(file.path.name) else Match.NONE


def read(file: AnnotationFile) -> Annotations:
    images, members = _read_members(file)
    rows, images_by_key = _group_members(images, members)
    table = Table.from_rows(file.path, list(rows.values()))
    caption_columns = _find_caption_columns(file, table, members)
    records, omitted_fields = [], set[str]()
    for key, fields in images_by_key.items():
        row, location = rows.get(key, {}), f"{file.path}, sample {key}"
        captions = tuple(
            text for name in caption_columns for text in parse_captions(row.get(name), location)
        )
        columns = {name: format_cell(row[name]) for name in row if name not in caption_columns}
        split = columns.pop("split", None)
        selected = _select_images(file, fields)
        omitted_fields.update(field for field, image in fields if image not in selected)
        records += [Record(image, captions, location, columns, split, key) for image in selected]
    notes = [f"without the images {format_truncated_list(sorted(omitted_fields))}"]
    return Annotations(
        file.path, records, "WebDataset", (), caption_columns, notes=notes if omitted_fields else []
    )


def _read_members(file: AnnotationFile) -> tuple[dict[str, EmbeddedImage], dict[str, Any]]:
    """Return the images, and the content of the text and JSON members, by member name."""
    images: dict[str, EmbeddedImage] = {}
    members: dict[str, Any] = {}
    try:
        with tarfile.open(file.path, "r|*") as shard:
            for member in shard:
                name = member.name.removeprefix("./")
                if not member.isfile() or is_system_file(posixpath.basename(name)):
                    continue
                location = f"{file.path}, {member.name}"
                if member.size > MAX_IMAGE_BYTES:
                    raise CutlineError(
                        f"{location}: it has over {MAX_IMAGE_BYTES:,} bytes, the limit."
                    )
                stream = shard.extractfile(member)
                assert stream is not None
                if is_image_name(name):
                    images[name] = cache_embedded_image(stream.read(), name)
                elif name.lower().endswith((*_TEXT_SUFFIXES, ".cls")):
                    members[name] = decode_text(stream.read(), location, file.reading.encoding)
                elif name.lower().endswith(".json"):
                    members[name] = parse_json(stream.read())
    except (tarfile.TarError, EOFError, ValueError, zlib.error) as error:
        raise CutlineError(f"{file.path} is not a readable WebDataset shard ({error}).") from None
    return images, members


def _iterate_keys(name: str, drops_numbers: bool) -> Iterator[tuple[str, str]]:
    """Yield each (key, field) that `name` may be, longest key first: a.mask.png is (a, mask).

    A name may hold dots, so the other members decide which of them ends the key.
    """
    key, field = posixpath.splitext(name)[0], ""
    while True:
        shorter_key, last_part = posixpath.splitext(key)
        is_role = any(
            pattern.fullmatch(last_part[1:])
            for pattern in (_INPUT_FIELD, _DERIVED_FIELD, _TEXT_FIELD)
        )
        if not is_role and not is_image_name(key):
            yield key, field
            if not last_part or not (drops_numbers or last_part[1:2].isalpha()):
                return
        if not last_part:
            return
        key, field = (
            shorter_key,
            field if is_image_name(key) else f"{last_part[1:]}.{field}".rstrip("."),
        )


def _group_members(
    images: dict[str, EmbeddedImage], members: dict[str, Any]
) -> tuple[dict[str, dict[str, Any]], dict[str, list[tuple[str, EmbeddedImage]]]]:
    """Return each sample's row, and its images with their field names, by key."""
    image_keys = {key for name in images for key, _ in _iterate_keys(name, drops_numbers=True)}
    rows: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, content in members.items():
        pairs = _iterate_keys(name, drops_numbers=False)
        if not (pair := next((pair for pair in pairs if pair[0] in image_keys), None)):
            continue
        key, field = pair
        if name.lower().endswith(".json"):
            rows[key] = (
                content if isinstance(content, dict) else {field or "json": content}
            ) | rows[key]
        else:
            rows[key][field or ("label" if name.lower().endswith(".cls") else "caption")] = content
    images_by_key = defaultdict(list)
    for name, image in images.items():
        candidates = list(_iterate_keys(name, drops_numbers=True)) or [(name, "")]
        key, field = next((pair for pair in candidates if pair[0] in rows), candidates[0])
        images_by_key[key].append((field, image))
    return rows, images_by_key


def _find_caption_columns(file: AnnotationFile, table: Table, members: dict[str, Any]) -> list[str]:
    """If no column has a known name, the only text member of each sample is the caption."""
    if columns := find_caption_columns(table, file.reading.caption_column, ()):
        return columns
    text_stems = [
        posixpath.splitext(name)[0] for name in members if name.lower().endswith(_TEXT_SUFFIXES)
    ]
    fields = [
        name for name in table.columns if any(stem.endswith(f".{name}") for stem in text_stems)
    ]
    if len(fields) > 1:
        raise create_caption_ambiguity_error(table, fields)
    return fields


def _select_images(
    file: AnnotationFile, fields: list[tuple[str, EmbeddedImage]]
) -> list[EmbeddedImage]:
    """Choose among a sample's images. A mask is not described by the caption."""
    name = (file.reading.picture_column or "").lower()
    if named := [
        image
        for field, image in fields
        if name and field.lower() in (name, name.rpartition(".")[0] or name)
    ]:
        return named
    inputs = [image for field, image in fields if not field or _INPUT_FIELD.fullmatch(field)]
    others = [image for field, image in fields if not _DERIVED_FIELD.fullmatch(field)]
    return inputs or others or [image for _, image in fields]
