"""OCR of whole images, with a cache in which each line is recognized at most once."""

import shutil
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cutline.data.images import ImageSource, load_picture
from cutline.errors import PictureError, format_truncated_list
from cutline.features.cache import EstimateCallback, get_or_compute_image_rows
from cutline.features.store import BytesStore, FeatureStore
from cutline.models.config import THUMBNAIL_SIZE
from cutline.models.model_directory import (
    OCR_DETECTOR_GRAPH,
    OCR_LINE_FILTER,
    OCR_RECOGNIZER_GRAPH,
    ModelDirectory,
)
from cutline.ocr.engine import OcrEngine, crop_line
from cutline.ocr.line_filter import OcrLineFilter
from cutline.ocr.recognizers import resolve_detector, resolve_recognizer
from cutline.ocr.result import STRIP_HEIGHT, STRIP_MARGIN, Boxes, OcrResult, Pixels
from cutline.utils.hashing import hash_files, hash_value
from cutline.utils.progress import logger

OCR_CACHE_VERSION = 1
"""Increment when a change to the image loader or to the engine changes an `OcrResult`."""

_MODEL_GRAPHS = (OCR_DETECTOR_GRAPH, OCR_RECOGNIZER_GRAPH)
_MAX_CROP_SCALE = 2  # lines are cropped at up to this multiple of the detector's resolution
_MIN_UNSUPPORTED_FRACTION = 0.005


@dataclass(frozen=True)
class OcrReader:
    graphs: tuple[Path, ...]
    """The detector and the recognizer."""
    image_size: int
    """The longer side, in pixels, at which lines are detected."""
    line_filter: OcrLineFilter = field(default_factory=OcrLineFilter.create_unfiltered)
    device: str = "cpu"

    @classmethod
    def from_package(cls, image_size: int, recognizer: str = "", device: str = "cpu") -> Self:
        """Use RapidOCR's detector. `recognizer` is the recipe's `text.recognizer`."""
        return cls((resolve_detector(), resolve_recognizer(recognizer)), image_size, device=device)

    @classmethod
    def from_model(cls, model: ModelDirectory, device: str = "cpu") -> Self | None:
        """Return None if `model` does not use OCR."""
        if not (image_size := model.config.ocr_image_size):
            return None
        line_filter = OcrLineFilter.load(model.get_file(OCR_LINE_FILTER))
        return cls(tuple(map(model.get_file, _MODEL_GRAPHS)), image_size, line_filter, device)

    def copy_to(self, directory: Path) -> None:
        for graph, name in zip(self.graphs, _MODEL_GRAPHS, strict=True):
            shutil.copyfile(graph, directory / name)
        self.line_filter.save(directory / OCR_LINE_FILTER)

    @cached_property
    def cache_key(self) -> str:
        """A hash of everything that affects a recognized line."""
        return "pages" + hash_value([OCR_CACHE_VERSION, hash_files(self.graphs), self.image_size])

    @cached_property
    def _engine(self) -> OcrEngine:
        return OcrEngine(self.graphs[0], self.graphs[1], self.device)

    def warn_about_alphabet(self, captions: Iterable[str]) -> None:
        """Log the letters of `captions` that the recognizer lacks, unless they are very rare."""
        text = unicodedata.normalize("NFC", "".join(captions))
        letter_counts = Counter(filter(str.isalpha, text))
        alphabet = set("".join(self._engine.characters).casefold())
        unsupported = [
            letter
            for letter, _ in letter_counts.most_common()
            if not alphabet.issuperset(letter.casefold())
        ]
        fraction = sum(letter_counts[letter] for letter in unsupported) / (
            letter_counts.total() or 1
        )
        if fraction >= _MIN_UNSUPPORTED_FRACTION:
            logger.warning(
                "The OCR model cannot recognize %.1f%% of the captions' letters: %s. If the images "
                "have text in this language, set text.recognizer to a model for it.",
                100 * fraction,
                format_truncated_list(unsupported, 10),
            )

    def read_image(
        self, source: ImageSource, thread_count: int = 1, partial_result: OcrResult | None = None
    ) -> OcrResult:
        """Recognize the lines that `line_filter` selects, adding to those of `partial_result`."""
        image = self._load_image(source)
        pixels = np.asarray(image)
        result = partial_result or OcrResult(
            image.size,
            _create_thumbnail(image),
            self._engine.detect_lines(pixels, self.image_size, thread_count),
        )
        lines, strips = dict(result.lines), dict(result.strips)
        for index in self._find_missing_lines(result):
            lines[index] = self._engine.recognize_line(pixels, result.boxes[index], thread_count)
            strips[index] = _crop_strip(pixels, result.boxes[index])
        return replace(result, lines=lines, strips=strips)

    def read_cached(
        self, paths: Mapping[str, Path], on_estimate: EstimateCallback = lambda seconds: None
    ) -> Callable[[str], OcrResult | PictureError]:
        """Fill the cache for `paths`, and return a function from content hash to result."""
        store, complete_rows, partial_rows = BytesStore(self.cache_key), {}, {}
        for content_hash, row in store.find_rows(paths).items():
            if self._find_missing_lines(OcrResult.from_bytes(row)):
                partial_rows[paths[content_hash]] = row
            else:
                complete_rows[content_hash] = row

        def compute_row(path: Path) -> NDArray[np.uint8]:
            result = OcrResult.from_bytes(partial_rows[path]) if path in partial_rows else None
            return self.read_image(path, partial_result=result).to_bytes()

        rows = get_or_compute_image_rows(
            store, paths, compute_row, "OCR", on_estimate, complete_rows
        )

        def get_result(content_hash: str) -> OcrResult | PictureError:
            if isinstance(row := rows[content_hash], PictureError):
                return row
            result = OcrResult.from_bytes(row)
            indices = self.line_filter.select_lines(result)
            if not result.lines.keys() >= set(indices):
                # Another process has since stored a longer row, with different lines.
                result = self.read_image(paths[content_hash], partial_result=result)
            return replace(result, lines={index: result.lines[index] for index in indices})

        return get_result

    def get_cached_thumbnails(self, paths: Mapping[str, Path]) -> dict[str, Pixels | PictureError]:
        """Return each image's `OcrResult.thumbnail` by content hash, without running OCR."""
        store = FeatureStore(
            f"sketches{OCR_CACHE_VERSION}x{self.image_size}",
            (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3),
            "u1",
        )
        return get_or_compute_image_rows(store, paths, self.load_thumbnail, "Resizing")

    def load_thumbnail(self, source: ImageSource) -> Pixels:
        return _create_thumbnail(self._load_image(source))

    def _find_missing_lines(self, result: OcrResult) -> set[int]:
        return set(self.line_filter.select_lines(result)) - set(result.lines)

    def _load_image(self, source: ImageSource) -> Image.Image:
        max_size = _MAX_CROP_SCALE * self.image_size
        image = load_picture(source, at_least=max_size)
        if (scale := max_size / max(image.size)) >= 1:
            return image
        width, height = (max(1, round(size * scale)) for size in image.size)
        return image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3)


def _create_thumbnail(image: Image.Image) -> Pixels:
    return np.asarray(image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX))


def _crop_strip(pixels: Pixels, box: Boxes) -> Pixels:
    padded = box + np.array([0, 0, 2 * STRIP_MARGIN * box[3], 0, 0], np.float32)
    return crop_line(pixels, padded, round(STRIP_HEIGHT * padded[2] / padded[3]), STRIP_HEIGHT)
