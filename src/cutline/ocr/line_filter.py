"""A nearest-neighbor filter that selects the lines worth recognizing, by position and size.

Recognition dominates the cost of OCR, and small print dominates recognition. A line is skipped
only if it resembles many lines that no caption quoted, so every line of a new layout is read.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from cutline.errors import create_corrupt_file_error
from cutline.ocr.result import OcrResult

_NEIGHBOR_COUNT = 20
_MAX_NEIGHBOR_DISTANCE = 0.25
_MIN_SKIPPED_ASPECT_RATIO = 5.0  # a shorter line costs almost nothing to recognize
_MAX_TRAINING_LINES = 12_000


@dataclass(frozen=True)
class OcrLineFilter:
    geometries: NDArray[np.float32]
    """[lines, 4]: the left, right, y and half the log height of each training line, normalized."""
    is_quoted: NDArray[np.bool_]

    @classmethod
    def create_unfiltered(cls) -> Self:
        return cls.fit([], [])

    @classmethod
    def fit(cls, results: Sequence[OcrResult], quoted_lines: Sequence[Collection[int]]) -> Self:
        """`quoted_lines` has, for each image, the indices of the lines that its captions quote."""
        geometries = np.concatenate(
            [np.zeros((0, 4), np.float32), *map(_compute_geometries, results)]
        )
        is_quoted = [
            index in indices
            for result, indices in zip(results, quoted_lines, strict=True)
            for index in range(len(result.boxes))
        ]
        return cls(
            geometries[:_MAX_TRAINING_LINES], np.array(is_quoted[:_MAX_TRAINING_LINES], bool)
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            tensors = load(path.read_bytes())
            return cls(tensors["places"], tensors["used"])
        except (SafetensorError, KeyError) as error:
            raise create_corrupt_file_error(path, error) from None

    def save(self, path: Path) -> None:
        path.write_bytes(save({"places": self.geometries, "used": self.is_quoted}))

    def select_lines(self, result: OcrResult) -> list[int]:
        """Return the indices of the boxes to recognize."""
        is_selected = np.ones(len(result.boxes), bool)
        if len(self.is_quoted) > _NEIGHBOR_COUNT:
            is_long = result.boxes[:, 2] > _MIN_SKIPPED_ASPECT_RATIO * result.boxes[:, 3]
            queries = _compute_geometries(result)[is_long]
            # [queries, training lines], squared
            distances = sum(
                (queries[:, None, axis] - self.geometries[:, axis]) ** 2 for axis in range(4)
            )
            radii = np.partition(distances, _NEIGHBOR_COUNT - 1)[:, _NEIGHBOR_COUNT - 1]
            has_quoted_neighbor = ((distances <= radii[:, None]) & self.is_quoted).any(1)
            is_selected[is_long] = has_quoted_neighbor | (radii > _MAX_NEIGHBOR_DISTANCE**2)
        return np.flatnonzero(is_selected).tolist()


def _compute_geometries(result: OcrResult) -> NDArray[np.float32]:
    # x and length become fractions of the image's width, and y and height of its height.
    x, y, length, height = np.asarray(result.boxes[:, :4] / (result.size * 2), np.float32).T
    return np.stack([x - length / 2, x + length / 2, y, np.log(height) / 2], axis=1)
