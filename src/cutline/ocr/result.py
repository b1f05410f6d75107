"""The OCR result of one image, and its cache format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

type Pixels = NDArray[np.uint8]
type Boxes = NDArray[np.float32]
"""[lines, 5]: center x, center y, length and height in pixels, and the angle in radians."""

STRIP_HEIGHT = 6
STRIP_MARGIN = 1.5
"""How far a strip extends past each end of its line, in line heights."""


@dataclass(frozen=True)
class RecognizedLine:
    text: str
    character_centers: NDArray[np.float32]
    """As fractions of the line's length."""
    confidences: NDArray[np.float32]


@dataclass(frozen=True)
class OcrResult:
    size: tuple[int, int]
    """The image's width and height, in the coordinates of `boxes`."""
    thumbnail: Pixels
    boxes: Boxes
    """Every detected line, tallest first."""
    lines: Mapping[int, RecognizedLine] = field(default_factory=dict)
    """The recognized lines, by index in `boxes`."""
    strips: Mapping[int, Pixels] = field(default_factory=dict)
    """A low-resolution crop of each of `lines` with its margins, for color features."""

    def to_bytes(self) -> NDArray[np.uint8]:
        texts = {index: line.text for index, line in self.lines.items()}
        tensors: dict[str, NDArray[Any]] = {
            "about": np.frombuffer(json.dumps([self.size, texts]).encode(), np.uint8),
            "sketch": self.thumbnail,
            "boxes": self.boxes,
        }
        for index, line in self.lines.items():
            tensors[f"marks{index}"] = np.stack([line.character_centers, line.confidences])
            tensors[f"strip{index}"] = self.strips[index]
        return np.frombuffer(save(tensors), np.uint8)

    @classmethod
    def from_bytes(cls, row: NDArray[np.uint8]) -> Self:
        tensors = load(row.tobytes())
        (width, height), texts = json.loads(tensors["about"].tobytes())
        lines = {
            int(index): RecognizedLine(text, *tensors[f"marks{index}"])
            for index, text in texts.items()
        }
        strips = {index: tensors[f"strip{index}"] for index in lines}
        return cls((width, height), tensors["sketch"], tensors["boxes"], lines, strips)
