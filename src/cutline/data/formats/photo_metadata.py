"""Reader for a photo library, whose descriptions are in XMP, IPTC or EXIF."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cutline.data.caption_source import CAPTION_SOURCE_COLUMN, HUMAN, MACHINE
from cutline.data.dataset import Reading
from cutline.data.directories import FileTree
from cutline.data.formats.record import Annotations, Record
from cutline.data.metadata.fields import (
    DESCRIPTION,
    FIELD_NAMES,
    ImageMetadata,
    list_sidecar_names,
    read_metadata,
)
from cutline.data.names import casefold_path, get_basename, get_directory, match_column

_PROBED_IMAGE_COUNT = 200


@dataclass(frozen=True)
class PhotoLibrary:
    annotations: Annotations
    sidecars: list[str]
    errors: list[str]


def read_photo_library(
    tree: FileTree, directory: Annotations, names: Sequence[str], reading: Reading, has_table: bool
) -> PhotoLibrary | None:
    """Add each image's metadata to `directory`. Return None if a sample of the images has none.

    Beside a table without captions, half of the sample must have a description.
    """
    requested = reading.caption_column
    is_default = not requested or requested.casefold() == "caption"
    column = DESCRIPTION if is_default else match_column(tree.root, FIELD_NAMES, requested or "")
    if column is None:
        return None
    sidecar_names = {casefold_path(name): name for name in names if name.lower().endswith(".xmp")}
    sidecars = {
        image: sidecar
        for image in (str(record.image) for record in directory.records if sidecar_names)
        if (sidecar := _find_sidecar(image, sidecar_names))
    }

    def read_record(record: Record) -> ImageMetadata:
        sidecar = sidecars.get(name := str(record.image))
        metadata = read_metadata(tree.get_path(name), tree.get_path(sidecar) if sidecar else None)
        return replace(metadata, embedded_xmp=None)

    records = directory.records
    probed = list(map(read_record, records[:: max(1, len(records) // _PROBED_IMAGE_COUNT)]))
    if has_table and 2 * sum(column in entry.fields for entry in probed) < max(1, len(probed)):
        return None
    if is_default and not sidecars and not any(entry.fields for entry in probed):
        return None
    entries = probed if len(probed) == len(records) else list(map(read_record, records))
    has_captions = any(column in entry.fields for entry in entries)
    is_marked = column == DESCRIPTION and any(entry.is_generated for entry in entries)

    def annotate_record(record: Record, entry: ImageMetadata) -> Record:
        columns = {name: entry.fields.get(name, "") for name in FIELD_NAMES}
        caption = columns.pop(column)
        if is_marked:
            columns[CAPTION_SOURCE_COLUMN] = MACHINE if entry.is_generated else caption and HUMAN
        captions = (caption,) * has_captions
        return replace(record, captions=captions, columns={**record.columns, **columns})

    annotations = replace(
        directory,
        records=list(map(annotate_record, records, entries)),
        format_name="images with XMP, IPTC or EXIF metadata",
        caption_columns=[column],
    )
    errors = [error for entry in entries for error in entry.errors]
    return PhotoLibrary(annotations, sorted(set(sidecars.values())), errors)


def _find_sidecar(image: str, sidecar_names: dict[str, str]) -> str | None:
    prefix = f"{get_directory(image)}/".lstrip("/")
    keys = (casefold_path(prefix + name) for name in list_sidecar_names(get_basename(image)))
    return next(filter(None, map(sidecar_names.get, keys)), None)
