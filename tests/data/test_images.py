"""Image decoding: orientation, color, formats and limits."""

import csv
import io
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps
from support import write_random_image

from cutline import PictureError, load_picture
from cutline.data import images
from cutline.data.images import get_resize_method, list_images, load_square_pixels


def compute_mean_error(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean()


def test_real_images_match_their_references(real_data_directory):
    directory = real_data_directory / "ordinary-pictures"
    rows = list(csv.DictReader((directory / "expected.csv").read_text("utf-8").splitlines()))
    assert len(rows) > 40
    for row in rows:
        reference = Image.open(directory / row["reference"]).convert("RGB")
        assert compute_mean_error(load_picture(directory / row["file"]), reference) <= 8, row
        resized = reference.resize((48, 48), Image.Resampling.BILINEAR)
        assert compute_mean_error(load_square_pixels(directory / row["file"], 48), resized) <= 8, (
            row
        )
    for path in (directory / "broken").iterdir():
        with pytest.raises(PictureError, match=path.name):
            load_picture(path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "gif", "bmp", "tif", "avif", "jp2"])
def test_loaded_image_is_independent_of_its_file(tmp_path, suffix):
    path = write_random_image(tmp_path / f"a.{suffix}")
    loaded = load_picture(path)
    path.unlink()
    expected = Image.open(write_random_image(tmp_path / "reference.png"))
    assert compute_mean_error(loaded.resize((40, 32)), expected.resize((40, 32))) < 6


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_to_paths_bytes_and_images(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / "photo.jpg"
    Image.open(write_random_image(tmp_path / "a.png")).save(path, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(path))
    for source in (path, path.read_bytes(), Image.open(path), load_picture(path)):
        assert compute_mean_error(load_picture(source), upright) == 0


def test_16_bit_grayscale_is_rescaled_and_transparency_is_white(tmp_path):
    Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save(tmp_path / "scan.png")
    Image.new("RGBA", (4, 4), (255, 0, 0, 0)).save(tmp_path / "logo.png")
    assert load_picture(tmp_path / "scan.png").getpixel((0, 0)) == (128, 128, 128)
    assert load_picture(tmp_path / "logo.png").getpixel((0, 0)) == (255, 255, 255)


def test_error_names_the_invalid_file_and_the_cause(tmp_path):
    valid_content = write_random_image(tmp_path / "valid.jpg", size=(400, 400)).read_bytes()
    for content, cause in (
        (b"", "empty"),
        (b"<html>", "not an image"),
        (valid_content[:2000], "corrupt"),
    ):
        (tmp_path / "bad.jpg").write_bytes(content)
        with pytest.raises(PictureError, match=rf"bad\.jpg: .*{cause}"):
            load_picture(tmp_path / "bad.jpg")
    with pytest.raises(PictureError, match="missing"):
        load_picture(tmp_path / "none.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [17_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(size):
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    content = bytearray(file.getvalue())
    content[16:24] = struct.pack(">II", size, size)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(PictureError, match="260,000,000 pixels"):
        load_picture(bytes(content))


def create_exif(*entries):
    """Each entry is a tag, its TIFF type, its count and its four value bytes."""
    directory = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + directory + bytes(4)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "entries",
    [
        [(0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")],  # XResolution as text
        [(0x010F, 11, 1, struct.pack("<f", 1.5)), (0x0112, 3, 1, b"\6")],  # Make as a float
        [(0x0112, 2, 2, b"6")],
        [(0x0112, 1, 1, b"\6")],
    ],
)
def test_orientation_is_applied_despite_a_mistyped_exif_tag(tmp_path, image_format, entries):
    image = Image.open(write_random_image(tmp_path / "a.png"))
    image.save(file := io.BytesIO(), image_format, exif=create_exif(*entries))
    expected = image.transpose(Image.Transpose.ROTATE_270)
    for source in (file.getvalue(), Image.open(file)):
        assert compute_mean_error(load_picture(source), expected) < 6


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "CMYK", "I;16", "F"])
def test_strip_conversion_matches_whole_image_conversion(tmp_path, monkeypatch, mode):
    values = np.random.default_rng(0).integers(256, size=(61, 50, 4), dtype=np.uint8)
    values[:20] //= 200  # these strips alone would have another white level
    image = Image.fromarray(values)
    image = (image.getchannel("R") if mode in ("P", "I;16", "F") else image).convert(mode)
    image.save(path := tmp_path / "a.tif")
    expected = load_picture(path)
    monkeypatch.setattr(images, "_LARGE_IMAGE_PIXELS", 100)
    monkeypatch.setattr(images, "_STRIP_PIXELS", 400)
    assert compute_mean_error(load_picture(path), expected) == 0
    assert compute_mean_error(load_picture(path, at_least=8), expected.reduce(3)) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_large_png_needs_one_copy_and_is_skipped_without_memory(tmp_path):
    Image.new("RGB", (8000, 7000), "red").save(path := tmp_path / "a.png", compress_level=1)
    code = """
import resource, sys
from cutline import PictureError
from cutline.data.images import load_square_pixels
used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
for extra_bytes in (300_000_000, 100_000_000):  # the decoded image takes 224 MB
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + extra_bytes,) * 2)
    try:
        print(load_square_pixels(sys.argv[1], 8)[0, 0].tolist())
    except PictureError as error:
        print(error.reason)
"""
    output = subprocess.check_output([sys.executable, "-c", code, path], text=True)
    assert output.splitlines() == ["[255, 0, 0]", "there is not enough memory to decode it"]


def test_heif_loads_without_changing_pillow_globals(tmp_path, monkeypatch):
    image = Image.open(write_random_image(tmp_path / "a.png"))
    pillow_heif.from_pillow(image).save(path := tmp_path / "a.heic")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    loaded = [load_picture(path), load_picture(tmp_path / "a.png")]
    assert (Image.MAX_IMAGE_PIXELS, "HEIF" in Image.OPEN) == (100, False)
    assert all(compute_mean_error(result, image) < 6 for result in loaded)
    with pytest.raises(PictureError):
        load_picture(path.read_bytes()[:40])


PIXELS = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    "array",
    [
        PIXELS,
        PIXELS.transpose(2, 0, 1),
        PIXELS.astype(np.int64),
        PIXELS.astype(np.float32),
        PIXELS / 255,
        PIXELS.astype(np.uint16) * 257,
        np.dstack([PIXELS, np.full((6, 9), 255, np.uint8)]),
    ],
)
def test_array_layouts_give_the_same_pixels(array):
    assert np.array_equal(load_picture(array), PIXELS)
    assert len(list_images(array)) == 1
    assert len(list_images(np.stack([array] * 5))) == 5


def test_tensor_and_gray_array_are_images():
    import torch

    assert np.array_equal(load_picture(torch.from_numpy(PIXELS).permute(2, 0, 1) / 255), PIXELS)
    assert np.array_equal(load_picture(PIXELS[..., 0]), PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (PIXELS / 127.5 - 1, "before normalization"),
        ((PIXELS / 255 - 0.45) / 0.22, "before normalization"),
        (PIXELS.astype(np.int32) * 4, "from 0 to 255"),
        (np.full((6, 9), np.nan), "not from nan"),
        (np.zeros((0, 9, 3)), r"shape \(0, 9, 3\)"),
        (np.full((6, 9), "a"), "must hold numbers"),
        (io.StringIO("text"), "text mode"),
        (None, "not NoneType"),
    ],
)
def test_invalid_image_object_is_rejected(source, message):
    with pytest.raises(PictureError, match=message):
        load_picture(source)


def test_stream_is_read_from_its_start_and_stays_open():
    Image.fromarray(PIXELS).save(stream := io.BytesIO(), "PNG")
    assert np.array_equal(load_picture(stream), PIXELS)
    read_descriptor, write_descriptor = os.pipe()
    with open(write_descriptor, "wb") as writer:
        writer.write(stream.getvalue())
    with open(read_descriptor, "rb") as pipe:
        assert list_images(pipe) == [stream.getvalue()]


@pytest.mark.parametrize("resample", Image.Resampling)
def test_resize_uses_the_filter_that_the_processor_names(resample):
    resize = get_resize_method({"resample": resample.value})
    expected = Image.fromarray(PIXELS).resize((16, 16), resample)
    assert np.array_equal(load_square_pixels(PIXELS, 16, resize), expected)
