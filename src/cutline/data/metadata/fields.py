"""Reading an image's descriptive fields from its XMP sidecar, and its XMP, IPTC and EXIF."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image, IptcImagePlugin
from PIL.ExifTags import Base as ExifTag

from cutline.data.images import open_image_header
from cutline.data.metadata.xmp import GENERATED_HASH, MAX_PACKET_BYTES, parse_xmp
from cutline.data.names import hash_caption, normalize_name
from cutline.data.tables import format_cell
from cutline.errors import PictureError

DESCRIPTION = "description"
FIELD_NAMES = (
    *(DESCRIPTION, "title", "headline", "keywords", "creator", "people"),
    *("location", "city", "state", "country"),
)

_IPTC_DATASETS = {
    120: DESCRIPTION,
    5: "title",
    105: "headline",
    25: "keywords",
    80: "creator",
    92: "location",
    90: "city",
    95: "state",
    101: "country",
}
_EXIF_TAGS = {ExifTag.ImageDescription: DESCRIPTION, ExifTag.Artist: "creator"}
_WINDOWS_EXIF_TAGS = {ExifTag.XPTitle: "title", ExifTag.XPKeywords: "keywords"}
# What cameras, phones and editors write where a person wrote nothing.
_DEFAULT_TEXT = re.compile(
    r"([A-Z-]{2,} ){0,2}(DIGITAL (STILL )?CAMERA|DSC|CAMERA PICTURES)|[A-Z]{2,} Digital \w* ?Camera"
    r"|<[^<>]*>|[\W_]*|(?i:"
    r"default|untitled|screenshot|image|picture|description|my beautiful picture|exif_jpeg_\w+"
    r"|dcim[\\/].*|\S+\.(jpe?g|png|heic|tiff?|dng)|(img|dsc[fn]?|dji|pxl|gopr|sam)[_-]?\d[\d_-]*"
    r"|(processed|created|edited|made) with (vsco|gimp|moldiv|snapseed|rookie).*|maker:.*,date:.*"
    r"|lead technologies inc.*|imagej=.*|\{\".*\}"
    r")|cof|dav|sdr|hdr(pl)?|mde|btr|ptr|rbt|bty|rpt|edf|nor|fbt|oznor|smart",
    re.DOTALL,
)


@dataclass
class ImageMetadata:
    fields: dict[str, str] = field(default_factory=dict)
    """The members of `FIELD_NAMES` that have a value."""
    is_generated: bool = False
    """Whether Cutline wrote the description, and nobody has edited it."""
    embedded_xmp: bytes | None = None
    errors: list[str] = field(default_factory=list)
    """A message for each XMP packet that could not be parsed."""


def read_metadata(image: Path, sidecar: Path | None = None) -> ImageMetadata:
    """Take each field from the first that has it: the sidecar, embedded XMP, IPTC and EXIF."""
    metadata, sources = ImageMetadata(), []
    # A name such as P1010042 is a camera's. A file may also be named for its description.
    default_names = {image.stem} if re.fullmatch(r"\S*\d{3}\S*", image.stem) else set()
    try:
        with open_image_header(image) as header:
            packet = header.info.get("xmp")
            metadata.embedded_xmp = packet.encode() if isinstance(packet, str) else packet
            exif = Image.Image.getexif(header)  # PNG's own method decodes all the pixels
            make, model = (str(exif.get(tag, "")) for tag in (ExifTag.Make, ExifTag.Model))
            default_names |= {make, model, make + model}
            sources += [_read_exif(exif)]
            sources += [_read_iptc(IptcImagePlugin.getiptcinfo(header) or {})]
    except PictureError:  # the command reports the image when it loads it
        pass
    try:
        sources += [parse_xmp(metadata.embedded_xmp)] if metadata.embedded_xmp else []
    except ValueError as error:
        metadata.errors.append(f"{image} ({error})")
    try:
        sources += [parse_xmp(_read_packet(sidecar))] if sidecar else []
    except (ValueError, OSError) as error:
        metadata.errors.append(f"{sidecar} ({error})")
    default_keys = set(map(normalize_name, default_names))
    for name, text in (item for source in sources for item in source.items()):
        value = format_cell(text)
        is_text = name in (DESCRIPTION, "title", "headline")
        if value and not (is_text and _is_default_text(value, default_keys)):
            metadata.fields[name] = value
    description = metadata.fields.get(DESCRIPTION, "")
    metadata.is_generated = metadata.fields.pop(GENERATED_HASH, None) == hash_caption(description)
    return metadata


def list_sidecar_names(image_name: str) -> tuple[str, str]:
    """Return digiKam's and darktable's name for the sidecar, and Lightroom's."""
    return f"{image_name}.xmp", f"{image_name.rpartition('.')[0] or image_name}.xmp"


def _read_packet(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_PACKET_BYTES + 1)


def _is_default_text(text: str, default_keys: Iterable[str]) -> bool:
    return bool(_DEFAULT_TEXT.fullmatch(text)) or normalize_name(text) in default_keys


def _read_exif(exif: Mapping[int, Any]) -> dict[str, str]:
    fields = {
        # Pillow decodes the bytes as Latin-1, and most programs write UTF-8.
        name: _decode_text(value.encode("latin-1", "replace") if isinstance(value, str) else value)
        for tag, name in _EXIF_TAGS.items()
        if isinstance(value := exif.get(tag), str | bytes)
    }
    for tag, name in _WINDOWS_EXIF_TAGS.items():
        if isinstance(value := exif.get(tag), bytes):
            fields[name] = value.decode("utf-16-le", "replace").partition("\0")[0].strip()
    return fields


def _read_iptc(datasets: Mapping[tuple[int, int], Any]) -> dict[str, str]:
    return {
        name: "; ".join(
            map(_decode_text, filter(None, value if isinstance(value, list) else [value]))
        )
        for number, name in _IPTC_DATASETS.items()
        if (value := datasets.get((2, number)))
    }


def _decode_text(data: bytes) -> str:
    """Use UTF-8 if it is valid, as the Metadata Working Group advises, and else Windows-1252."""
    data = data.partition(b"\0")[0]
    try:
        return data.decode().strip()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace").strip()
