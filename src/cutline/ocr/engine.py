"""Text detection (DBNet) and line recognition (CTC) with PP-OCR's two ONNX graphs."""

import itertools
import math
import unicodedata
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from cutline.errors import CutlineError
from cutline.ocr.result import Boxes, Pixels, RecognizedLine
from cutline.onnx_graphs.sessions import SessionPool

MAX_LINES = 200
ALPHABET_KEY = "character"
"""The metadata entry of a recognizer that lists its characters, one on each line."""

_DETECTOR_STRIDE = 32
_MIN_PIXEL_PROBABILITY, _MIN_BOX_PROBABILITY, _MIN_BOX_SIZE = 0.3, 0.5, 3
_UNCLIP_RATIO = 1.6  # the detector marks only the core of a line
_END_PADDING = 0.5  # in line heights: half of a symbol at the end of a line is read as a digit
_MIN_VERTICAL_ASPECT_RATIO = 2.5
_LINE_HEIGHT = 48
_MAX_LINE_WIDTH = 64 * _LINE_HEIGHT
_MIN_SPACE_PROBABILITY = 0.2


class OcrEngine:
    """Thread-safe."""

    def __init__(self, detector: Path, recognizer: Path, device: str = "cpu") -> None:
        self._detector = SessionPool(detector, device)
        self._recognizer = SessionPool(recognizer, device)
        self._recognizer_path = recognizer

    @cached_property
    def characters(self) -> list[str]:
        """The text of each class of the recognizer. Class 0 is the blank and the last a space."""
        path, session = self._recognizer_path, self._recognizer.get_session(1)
        (image, *other_inputs), output = session.get_inputs(), session.get_outputs()[0]
        # A dynamic dimension is a name or None.
        heights = [size for size in image.shape[2:3] if isinstance(size, int)]
        if (
            other_inputs
            or (len(image.shape), len(output.shape)) != (4, 3)
            or heights not in ([], [_LINE_HEIGHT])
        ):
            raise CutlineError(
                f"{path} is not a PP-OCR recognizer, which maps [1, 3, {_LINE_HEIGHT}, width] to "
                f"[1, frames, classes]. It maps {image.shape} to {output.shape}."
            )
        if not (alphabet := session.get_modelmeta().custom_metadata_map.get(ALPHABET_KEY)):
            raise CutlineError(
                f"{path} does not list its characters. Save its dictionary, with one character on "
                f"each line, as {path.with_suffix('.txt')}."
            )
        characters = ["", *alphabet.removesuffix("\n").split("\n"), " "]
        blank_line = np.zeros((_LINE_HEIGHT, _LINE_HEIGHT, 3), np.uint8)
        if (class_count := _run_session(session, blank_line).shape[1]) != len(characters):
            raise CutlineError(
                f"The recognizer has {class_count:,} classes, so its dictionary must have "
                f"{class_count - 2:,} characters, not {len(characters) - 2:,}."
            )
        return characters

    def detect_lines(self, pixels: Pixels, max_size: int, thread_count: int) -> Boxes:
        """Return line boxes, tallest first. The image's longer side is resized to `max_size`."""
        size = np.array(pixels.shape[1::-1])
        cell_counts = np.maximum(1, np.rint(size * max_size / size.max() / _DETECTOR_STRIDE))
        input_size = cell_counts.astype(int) * _DETECTOR_STRIDE
        probabilities = _run_session(
            self._detector.get_session(thread_count), _resize_pixels(pixels, *input_size)
        )[0]
        mask = cv2.dilate(
            (probabilities > _MIN_PIXEL_PROBABILITY).astype(np.uint8), np.ones((2, 2), np.uint8)
        )
        boxes = [
            _unclip_contour((contour[:, 0] * size / input_size).astype(np.float32))
            for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
            if _is_text_line(probabilities, contour)
        ]
        boxes.sort(key=lambda box: -box[3])
        return np.array(boxes[:MAX_LINES], np.float32).reshape(-1, 5)

    def recognize_line(self, pixels: Pixels, box: Boxes, thread_count: int) -> RecognizedLine:
        """Decode the line in `box` by greedy CTC."""
        session, characters = self._recognizer.get_session(thread_count), self.characters
        width = int(np.clip(_LINE_HEIGHT * box[2] / box[3], _LINE_HEIGHT / 2, _MAX_LINE_WIDTH))
        # [frames, classes]
        probabilities = _run_session(session, crop_line(pixels, box, width, _LINE_HEIGHT))
        labels = probabilities.argmax(1)
        # In tight print the blank outranks a space, which is then the second choice.
        is_space = (labels == 0) & (probabilities[:, -1] > _MIN_SPACE_PROBABILITY)
        labels[is_space] = len(characters) - 1
        frames = np.flatnonzero((labels != 0) & (np.diff(labels, prepend=0) != 0))
        return RecognizedLine(
            _reverse_right_to_left_words("".join(characters[label] for label in labels[frames])),
            ((frames + 0.5) / len(probabilities)).astype(np.float32),
            probabilities[frames, labels[frames]],
        )


def crop_line(pixels: Pixels, box: Boxes, width: int, height: int) -> Pixels:
    """Return the contents of `box`, rotated to horizontal, as [height, width, 3]."""
    x, y, box_length, box_height, angle = box.tolist()
    crop_size = max(1, round(box_length)), max(1, round(box_height))
    cos, sin = math.cos(angle), math.sin(angle)
    rotation = np.array([[cos, -sin], [sin, cos]])
    crop = cv2.warpAffine(
        pixels,
        np.column_stack([rotation, (x, y) - rotation @ (np.array(crop_size) - 1) / 2]),
        crop_size,
        flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return _resize_pixels(crop, width, height)


def _reverse_right_to_left_words(text: str) -> str:
    """CTC reads from the left, which spells an Arabic word backwards. Each word keeps its box."""
    runs = itertools.groupby(
        text, lambda character: unicodedata.bidirectional(character) in ("R", "AL", "NSM")
    )
    texts = ("".join(run) for _, run in runs)
    return "".join(
        run[::-1] if {"R", "AL"} & set(map(unicodedata.bidirectional, run)) else run
        for run in texts
    )


def _is_text_line(probabilities: NDArray[np.float32], contour: NDArray[Any]) -> bool:
    rectangle = cv2.minAreaRect(contour)
    x, y, width, height = cv2.boundingRect(contour)
    mask = np.zeros((height, width), np.uint8)
    cv2.fillPoly(mask, [np.rint(cv2.boxPoints(rectangle) - (x, y)).astype(np.int32)], 1)
    mean_probability = cv2.mean(probabilities[y : y + height, x : x + width], mask)[0]
    return min(rectangle[1]) >= _MIN_BOX_SIZE and mean_probability >= _MIN_BOX_PROBABILITY


def _unclip_contour(contour: NDArray[np.float32]) -> list[float]:
    """Expand the contour's minimum-area rectangle to the whole line, as a row of `Boxes`."""
    (x, y), (length, height), degrees = cv2.minAreaRect(contour)
    quarter_turns = round(degrees / 90)
    degrees -= 90 * quarter_turns
    if quarter_turns % 2:
        length, height = height, length
    margin = _UNCLIP_RATIO * length * height / (length + height)
    length, height = length + margin, height + margin
    if height > _MIN_VERTICAL_ASPECT_RATIO * length:  # a book spine, or a column of Chinese
        length, height, degrees = height, length, degrees + 90
    return [x, y, length + _END_PADDING * height, height, math.radians(degrees)]


def _resize_pixels(pixels: NDArray[Any], width: int, height: int) -> Pixels:
    interpolation = cv2.INTER_AREA if height < pixels.shape[0] else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(pixels, (int(width), int(height)), interpolation=interpolation))


def _run_session(session: Any, pixels: Pixels) -> NDArray[np.float32]:
    """Both graphs take [1, 3, height, width] in BGR order, scaled to -1 to 1."""
    planes = pixels.transpose(2, 0, 1)[None, ::-1] / np.float32(127.5) - 1
    return np.asarray(
        session.run(None, {session.get_inputs()[0].name: np.ascontiguousarray(planes)})[0][0]
    )
