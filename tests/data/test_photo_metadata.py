"""Descriptions in XMP, IPTC and EXIF, and the sidecars that `caption` writes."""

import json
import shutil
import struct
import subprocess

import pytest
from PIL import ExifTags, Image, PngImagePlugin
from stub_model import StubModel
from support import read_directory_contents

import cutline
from cutline import Reading, read_dataset
from cutline.data.metadata.xmp import parse_xmp

NAMESPACES = (
    'xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:ps="http://ns.adobe.com/photoshop/1.0/" '
    'xmlns:xmp="http://ns.adobe.com/xap/1.0/"'
)


def create_packet(description, attributes=""):
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        f'<rdf:Description rdf:about="" {NAMESPACES} {attributes}><dc:description><rdf:Alt>'
        f'<rdf:li xml:lang="de"> </rdf:li><rdf:li xml:lang="x-default">{description}</rdf:li>'
        "</rdf:Alt></dc:description>"
        "<dc:subject><rdf:Bag><rdf:li>boat</rdf:li><rdf:li>sea</rdf:li></rdf:Bag></dc:subject>"
        "</rdf:Description></rdf:RDF></x:xmpmeta>"
    ).encode()


def write_photo(path, exif_description=None, iptc=(), xmp=None):
    exif, options = Image.Exif(), {"xmp": xmp} if xmp else {}
    exif[ExifTags.Base.Make], exif[ExifTags.Base.Model] = "Acme", "Z 9"
    if exif_description:
        exif[ExifTags.Base.ImageDescription] = exif_description.encode()
    if iptc:
        data = b"".join(struct.pack(">BBBH", 28, 2, key, len(text)) + text for key, text in iptc)
        block = b"Photoshop 3.0\0" + b"8BIM\4\4\0\0" + struct.pack(">I", len(data)) + data
        options["extra"] = b"\xff\xed" + struct.pack(">H", len(block) + 2) + block
    if xmp and path.suffix == ".png":
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_itxt("XML:com.adobe.xmp", xmp.decode())
    Image.new("RGB", (40, 30)).save(path, exif=exif, **options)
    return path


def read_captions(directory, **options):
    dataset = read_dataset(directory, Reading(**options))
    return {sample.name: "".join(sample.captions) for sample in dataset.items}


def test_sidecar_precedes_xmp_iptc_and_exif(tmp_path):
    iptc = [(120, "Café".encode("cp1252")), (25, b"a"), (25, b"b"), (90, "Łódź".encode())]
    write_photo(tmp_path / "exif.jpg", "Caffè")
    write_photo(tmp_path / "iptc.jpg", "Caffè", iptc)
    for name in ("xmp.jpg", "xmp.png", "xmp.webp", "short.jpg", "long.jpg"):
        write_photo(tmp_path / name, "Caffè", xmp=create_packet("R&amp;D", 'ps:City="Oslo"'))
    (tmp_path / "SHORT.XMP").write_bytes(b"\xef\xbb\xbf" + create_packet("Short") + b"\0")
    (tmp_path / "long.jpg.xmp").write_bytes(create_packet("Long").decode().encode("utf-16"))
    assert read_captions(tmp_path) == {
        "exif.jpg": "Caffè",
        "iptc.jpg": "Café",
        "short.jpg": "Short",
        "long.jpg": "Long",
        **dict.fromkeys(["xmp.jpg", "xmp.png", "xmp.webp"], "R&D"),
    }
    dataset = read_dataset(tmp_path)
    assert dataset.get_column("keywords")[:3] == ["", "a; b", "boat; sea"]
    assert read_captions(tmp_path, caption_column="City")["iptc.jpg"] == "Łódź"


def test_default_text_is_no_caption(tmp_path):
    defaults = ["OLYMPUS DIGITAL CAMERA   ", "SONY DSC", "DCIM\\100GOPRO", "ACME Z 9", "IMG_0042"]
    captions = ["A digital camera", "DSC logo on a van", "Default swap chart"]
    for index, text in enumerate([*defaults, *captions]):
        write_photo(tmp_path / f"{index}.jpg", text)
    assert list(read_captions(tmp_path).values()) == [""] * len(defaults) + captions


def test_metadata_never_hides_a_table(tmp_path):
    for name in "abc":
        write_photo(tmp_path / f"{name}.jpg", "A stock photo" if name == "a" else None)
    (table := tmp_path / "labels.csv").write_text("file,label\nb.jpg,cat\n")
    assert list(read_captions(tmp_path)) == ["b.jpg"]
    write_photo(tmp_path / "b.jpg", "A cat")
    assert read_dataset(tmp_path).get_column("label") == ["", "cat", ""]
    table.write_text("file,caption\na.jpg,Mine\n")
    assert read_captions(tmp_path) == {"a.jpg": "Mine"}


@pytest.mark.parametrize(
    "packet",
    [
        b'<!DOCTYPE x [<!ENTITY a "text">]>' + create_packet("&a;"),
        create_packet("A boat")[:-20],
        b'<?xml version="1.0" encoding="none"?>' + create_packet("A boat"),
        b"<a>" * 100_000 + b"</a>" * 100_000,
        b"",
    ],
    ids=["entity", "cut-off", "encoding", "nested", "empty"],
)
def test_invalid_sidecar_is_reported(tmp_path, caplog, packet):
    write_photo(tmp_path / "a.jpg", "From EXIF")
    (tmp_path / "a.xmp").write_bytes(packet)
    assert read_captions(tmp_path) == {"a.jpg": "From EXIF"}
    assert "its XMP is invalid" in caplog.text


@pytest.fixture
def library(tmp_path):
    write_photo(tmp_path / "described.jpg", iptc=[(120, b"By a person")])
    write_photo(tmp_path / "rated.jpg", xmp=create_packet("SONY DSC", 'xmp:Rating="4"'))
    for name in ("edited.jpg", "twin.jpg", "twin.png"):
        write_photo(tmp_path / name)
    (tmp_path / "edited.XMP").write_bytes(create_packet(""))
    before = read_directory_contents(tmp_path)
    cutline.caption(tmp_path, StubModel(()), xmp=True, prefix="<é> &")
    assert before.items() <= read_directory_contents(tmp_path).items()
    return tmp_path


def test_sidecars_are_written_only_where_nothing_exists(library):
    names = sorted(path.name for path in library.glob("*.xmp", case_sensitive=True))
    assert names == ["rated.xmp", "twin.jpg.xmp", "twin.png.xmp"]
    fields = parse_xmp((library / "rated.xmp").read_bytes())
    assert (fields["description"], fields["keywords"]) == ("<é> & shoe 40", "boat; sea")
    assert cutline.caption(library, StubModel(()), xmp=True).count == 0


def test_written_description_is_a_reference_only_once_edited(library):
    assert set(read_captions(library).values()) == {"By a person", ""}
    sidecar = library / "rated.xmp"
    sidecar.write_bytes(sidecar.read_bytes().replace(b"shoe", b"boat"))
    assert read_captions(library)["rated.jpg"] == "<é> & boat 40"


@pytest.mark.skipif(not shutil.which("exiftool"), reason="needs ExifTool")
def test_exiftool_reads_the_sidecars(library):
    command = ["exiftool", "-json", "-validate", "-XMP:all", library / "rated.xmp"]
    [tags] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    expected = {"Description": "<é> & shoe 40", "Subject": ["boat", "sea"], "Rating": 4}
    assert (expected | {"Validate": "OK"}).items() <= tags.items()
