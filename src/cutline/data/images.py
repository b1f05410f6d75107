"""Image decoding to upright sRGB, as an image viewer would display the file."""

import contextlib
import hashlib
import io
import math
import os
import stat
import struct
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Protocol, TypeGuard

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from cutline.data.directories import MAX_IMAGE_BYTES
from cutline.errors import CutlineError, PictureError


class SupportsArray(Protocol):
    """A NumPy array, or a tensor that converts to one."""

    def __array__(self) -> np.ndarray: ...


type ImageSource = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | SupportsArray

MAX_IMAGE_PIXELS = 260_000_000

RESIZE_FILTERS = {f"squash, {member.name.lower()}": member for member in Image.Resampling}
"""Pillow's filter for each value of `EncoderConfig.resize`."""
DEFAULT_RESIZE = "squash, bilinear"

# Naming the formats keeps Pillow from handing a disguised PostScript file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")

# Pillow warns before `open_image` refuses. This matches no limit but the one set here.
warnings.filterwarnings(
    "ignore", f".* limit of {MAX_IMAGE_PIXELS} ", Image.DecompressionBombWarning
)

_DECODER_ERRORS = (
    TypeError,
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    RuntimeError,
    struct.error,
)
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Bicubic resizing of a float array overshoots its range by up to this fraction.
_FLOAT_OVERSHOOT = 0.2
_MAX_UNIT_RANGE_VALUE = 1 + _FLOAT_OVERSHOOT

# Images above this size are decoded one at a time, and converted in strips.
_LARGE_IMAGE_PIXELS = 50_000_000
_STRIP_PIXELS = 2_000_000
_large_image_lock = threading.Lock()


def load_picture(source: ImageSource, at_least: int | None = None) -> Image.Image:
    """Load an image as Cutline's models see it: upright, in sRGB, with transparency on white.

    Args:
        source: A path, an image file's bytes, a binary stream, a Pillow image, or an array or
            tensor. An array is gray, RGB or RGBA, with its channels last or first, and holds
            integers from 0 to 255, uint16 values, or floats from 0 to 1 or to 255.
        at_least: If set, a JPEG or a very large image may be downscaled while it is decoded,
            which is faster, but to no less than this many pixels in width and height.

    Returns:
        A new RGB image of the first frame, without metadata.

    Raises:
        PictureError: The file is missing, corrupt, too large or in an unsupported format.
    """
    name = format_image_name(source)
    try:
        if isinstance(source, Image.Image):
            return _decode_image(source, at_least)
        if hasattr(source, "__array__") and not isinstance(source, str):
            return _decode_image(_convert_array(source), at_least)
        with _open_source(source) as file, open_image(file) as image:
            if at_least and image.format != "HEIF":  # whose draft is an embedded preview
                image.draft(None, (at_least, at_least))
            return _decode_image(image, at_least)
    except Image.DecompressionBombError:
        raise PictureError(name, f"it has over {MAX_IMAGE_PIXELS:,} pixels, the limit") from None
    except UnidentifiedImageError:
        raise PictureError(name, "it is not an image in a known format") from None
    except MemoryError:
        raise PictureError(name, "there is not enough memory to decode it") from None
    except _DECODER_ERRORS as error:
        raise PictureError(name, _format_error_reason(error)) from error


def load_square_pixels(source: ImageSource, size: int, resize: str = DEFAULT_RESIZE) -> np.ndarray:
    """Return uint8 pixels [size, size, 3], resized without cropping by the filter of `resize`."""
    if resize not in RESIZE_FILTERS:
        raise CutlineError(f"The model's resize method '{resize}' is unknown. Upgrade Cutline.")
    image = load_picture(source, at_least=size)
    return np.array(image.resize((size, size), RESIZE_FILTERS[resize], reducing_gap=3))


def get_resize_method(processor: Mapping[str, Any]) -> str:
    """Return the key of `RESIZE_FILTERS` that a transformers image processor's config names."""
    if (resample := processor.get("resample")) is None:
        return DEFAULT_RESIZE
    for resize, member in RESIZE_FILTERS.items():
        if resample in (member.value, member.name.lower()):
            return resize
    raise CutlineError(f"The image processor's resample={resample!r} is not a Pillow filter.")


def is_single_image(value: object) -> TypeGuard[ImageSource]:
    """Whether `value` is one image. A 4-D array is a batch, and a 1-D array a list of names."""
    return (
        isinstance(value, str | bytes | bytearray | os.PathLike | Image.Image)
        or hasattr(value, "read")
        or (hasattr(value, "__array__") and getattr(value, "ndim", 0) in (2, 3))
    )


def list_images(images: ImageSource | Iterable[ImageSource]) -> list[ImageSource]:
    """List one image or several. Streams are read here, so each entry can be loaded repeatedly."""
    entries: Any = (
        images if isinstance(images, Iterable) and not is_single_image(images) else [images]
    )
    return [read_stream(entry) if hasattr(entry, "read") else entry for entry in entries]


def read_stream(stream: IO[bytes]) -> bytes:
    """Read a whole image file, from its start if `stream` is seekable. `stream` stays open."""
    name = format_image_name(stream)
    if isinstance(stream, io.TextIOBase):
        raise PictureError(name, "the stream is in text mode; open it with 'rb'")
    content = bytearray()
    try:
        with contextlib.suppress(AttributeError, OSError):  # a pipe or a socket
            stream.seek(0)
        while chunk := stream.read(1 << 20):
            content += chunk
            if len(content) > MAX_IMAGE_BYTES:
                raise PictureError(name, f"it has over {MAX_IMAGE_BYTES:,} bytes, the limit")
    except (OSError, ValueError) as error:
        raise PictureError(name, f"the stream cannot be read ({error})") from error
    return bytes(content)


def encode_jpeg_thumbnail(source: ImageSource, max_size: int, quality: int) -> bytes:
    """Encode a JPEG whose width and height are at most `max_size` pixels."""
    image = load_picture(source, at_least=max_size)
    image.thumbnail((max_size, max_size))
    image.save(content := io.BytesIO(), "JPEG", quality=quality)
    return content.getvalue()


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the stored width and height, before any EXIF rotation. The file must be valid."""
    with path.open("rb") as file, open_image(file) as image:
        return image.size


def read_pixel_count(file: io.BytesIO) -> float:
    """Return the pixel count in the header, infinity above the limit, or 0 if it is invalid."""
    try:
        with open_image(io.BytesIO(file.getvalue())) as image:
            return math.prod(image.size)
    except Image.DecompressionBombError:
        return math.inf
    except _DECODER_ERRORS:
        return 0


def hash_image_file(path: Path) -> str:
    """Return the content hash: the first 32 hex digits of the file's SHA-256."""
    try:
        with _check_image_file(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except (OSError, ValueError) as error:
        raise PictureError(str(path), _format_error_reason(error)) from error


def format_image_name(source: ImageSource) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    name = getattr(source, "filename", None) or getattr(source, "name", None)
    return name if name and isinstance(name, str) else "image"


class _PixelLimitOverride:
    """Overrides Pillow's global pixel limit, whose default rejects a 200-megapixel photo.

    The first thread to enter replaces the host process's limit, and the last to exit restores it.
    """

    _lock = threading.Lock()
    _active_count = 0
    _host_limit: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._active_count:
                self._host_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_IMAGE_PIXELS
            self._active_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._active_count -= 1
            if not self._active_count:
                Image.MAX_IMAGE_PIXELS = self._host_limit


_pixel_limit_override = _PixelLimitOverride()


@contextlib.contextmanager
def open_image(file: IO[bytes]) -> Iterator[Image.Image]:
    """Read only the header. On exit, `file` is closed and any decoded pixels are freed."""
    with _pixel_limit_override, contextlib.closing(_identify_image(file)) as image:
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        yield image


@contextlib.contextmanager
def open_image_header(path: Path) -> Iterator[Any]:
    """Open a file for its metadata. Pillow's errors in the block, too, become `PictureError`."""
    try:
        with _open_source(path) as file, open_image(file) as image:
            yield image
    except (*_DECODER_ERRORS, IndexError, Image.DecompressionBombError) as error:
        raise PictureError(str(path), str(error)) from error


def _identify_image(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        file.seek(0)
        if file.read(8)[4:] != b"ftyp":
            raise
    from pillow_heif import HeifImageFile

    file.seek(0)
    try:
        return HeifImageFile(file)  # type: ignore[no-untyped-call]
    except SyntaxError:
        raise UnidentifiedImageError from None


def _open_source(source: Any) -> IO[bytes]:
    if isinstance(source, str | os.PathLike):
        return _check_image_file(Path(source)).open("rb")
    if isinstance(source, bytes | bytearray):
        return io.BytesIO(source)
    if hasattr(source, "read"):
        return io.BytesIO(read_stream(source))
    raise PictureError(
        "image",
        "expected a path, bytes, a binary stream, a Pillow image or an array, "
        f"not {type(source).__name__}",
    )


def _convert_array(source: Any) -> Image.Image:
    try:
        array = np.asarray(source)
    except _DECODER_ERRORS as error:  # a tensor on a GPU, or one that requires gradients
        raise PictureError("image", f"it does not convert to a NumPy array ({error})") from error
    shape = array.shape
    if array.ndim == 3 and shape[2] > 4:
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise PictureError(
            "image", f"an array must be 2-D, or 3-D with 1 to 4 channels, not of shape {shape}"
        )
    if math.prod(array.shape[:2]) > MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError
    return Image.fromarray(_convert_array_to_8_bit(array))


def _convert_array_to_8_bit(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "biuf":
        raise PictureError("image", f"an array must hold numbers, not {array.dtype}")
    if array.dtype.name == "uint16":
        return np.asarray(array >> 8, np.uint8)
    minimum, maximum = float(array.min()), float(array.max())
    white_level = 1 if array.dtype.kind in "bf" and maximum <= _MAX_UNIT_RANGE_VALUE else 255
    tolerance = _FLOAT_OVERSHOOT * min(maximum, white_level) if array.dtype.kind == "f" else 0
    if not -tolerance <= minimum <= maximum <= white_level + tolerance:
        raise PictureError(
            "image",
            f"an array must hold values from 0 to 1 or from 0 to 255, not from {minimum:g} to "
            f"{maximum:g}; pass the pixels before normalization",
        )
    return np.asarray(np.rint(array * (255 / white_level)).clip(0, 255), np.uint8)


def _check_image_file(path: Path) -> Path:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise PictureError(str(path), "it is not a file")
    if not status.st_size:
        raise PictureError(str(path), "the file is empty")
    if status.st_size > MAX_IMAGE_BYTES:
        raise PictureError(str(path), f"it has over {MAX_IMAGE_BYTES:,} bytes, the limit")
    return path


def _format_error_reason(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "the file is missing"
    return getattr(error, "strerror", None) or f"the file is corrupt ({error})"


def _decode_image(image: Image.Image, min_size: int | None) -> Image.Image:
    is_large = image.width * image.height > _LARGE_IMAGE_PIXELS
    with _large_image_lock if is_large else contextlib.nullcontext():
        image.load()
        white_level = _find_white_level(image)
        if is_large:
            factor = max(1, min(image.size) // (2 * min_size)) if min_size else 1
            result = _convert_in_strips(image, white_level, factor)
        else:
            result = _convert_to_rgb(image, white_level)
        if (transpose := _read_orientation(image)) is not None:
            result = result.transpose(transpose)
    if result is image:
        result = image.copy()  # `image` is tied to its file, and its `info` must not change
    result.info = {}
    return result


def _read_orientation(image: Image.Image) -> Image.Transpose | None:
    """Read the EXIF orientation. `ImageOps.exif_transpose` fails on any mistyped tag."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
        return _ORIENTATION_TRANSPOSES.get(value[0] if isinstance(value, bytes) else int(value))
    except (*_DECODER_ERRORS, ArithmeticError, IndexError):
        return None  # Viewers also ignore unreadable EXIF data.


def _iterate_strips(image: Image.Image, row_multiple: int = 1) -> Iterator[tuple[int, Image.Image]]:
    height = max(1, _STRIP_PIXELS // (image.width * row_multiple)) * row_multiple
    for top in range(0, image.height, height):
        yield top, image.crop((0, top, image.width, min(top + height, image.height)))


def _convert_in_strips(image: Image.Image, white_level: float, factor: int) -> Image.Image:
    """Apply `_convert_to_rgb` and reduce by `factor`, with no full-size intermediate copy."""
    result = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    for top, strip in _iterate_strips(image, factor):
        result.paste(_convert_to_rgb(strip, white_level).reduce(factor), (0, top // factor))
    return result


def _convert_to_rgb(image: Image.Image, white_level: float) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        image = _convert_to_8_bit(image, white_level)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        alpha = image.getchannel("A")
    image = _apply_color_profile(image, profile)
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image


def _find_white_level(image: Image.Image) -> float:
    """Infer the value of white, which float and 32-bit files do not store."""
    if image.mode not in ("F", "I"):
        return 255
    peak = max(float(_convert_to_finite_array(strip).max()) for _, strip in _iterate_strips(image))
    return next((level for level in (1, 255, 65535) if peak <= level), peak)


def _convert_to_finite_array(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, np.float32), posinf=0).clip(0)


def _convert_to_8_bit(image: Image.Image, white_level: float) -> Image.Image:
    """Rescale to 8 bits. Pillow's conversion clips instead, which turns a 16-bit scan white."""
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    values = _convert_to_finite_array(image) * (255 / white_level)
    return Image.fromarray(np.rint(values).astype(np.uint8))


def _apply_color_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    if profile:
        # Viewers also ignore a profile that is corrupt or meant for other channels.
        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            image = converted or image
    return image if image.mode == "RGB" else image.convert("RGB")
