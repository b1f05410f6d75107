"""The directory format of classifiers and complexity models: a JSON config and safetensors."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from cutline.errors import CutlineError, check_format_version, create_corrupt_file_error
from cutline.utils.input_guard import record_model_input
from cutline.utils.parameter_names import format_command
from cutline.utils.parsing import parse_json

ARRAYS_VERSION = 2
CLASSIFIER, COMPLEXITY = "classifier", "complexity"

_WEIGHTS_FILE = "weights.safetensors"
_TRAINING_COMMANDS = {CLASSIFIER: "classify train", COMPLEXITY: "complexity learn"}


@dataclass(frozen=True)
class ArrayModel:
    """A model that NumPy can run. Its `model_type` is `CLASSIFIER` or `COMPLEXITY`."""

    path: Path
    config: dict[str, Any]
    arrays: Mapping[str, NDArray[Any]]

    @classmethod
    def open(cls, path: Path, model_type: str) -> Self:
        file = (path := path.expanduser()) / f"{model_type}.json"
        if not file.is_file():
            cause = f"it has no {file.name}" if path.is_dir() else "there is no such directory"
            command = format_command(_TRAINING_COMMANDS[model_type])
            raise CutlineError(f"{path} is not a model from {command}: {cause}.")
        record_model_input(path)
        try:
            config = parse_json(file.read_bytes())
            check_format_version(path, config.pop("format_version"), ARRAYS_VERSION)
            return cls(path, config, load_file(file := path / _WEIGHTS_FILE))
        except (ValueError, KeyError, TypeError, AttributeError, SafetensorError, OSError) as error:
            raise create_corrupt_file_error(file, error) from None

    @contextmanager
    def report_corruption(self) -> Iterator[None]:
        """Turn errors from missing keys or mismatched shapes into a corrupt-file error."""
        try:
            yield
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise create_corrupt_file_error(self.path, error) from None

    def write(self, model_type: str) -> None:
        stored = {"format_version": ARRAYS_VERSION} | self.config
        (self.path / f"{model_type}.json").write_text(json.dumps(stored, indent=2) + "\n")
        contiguous = {name: np.asarray(array, order="C") for name, array in self.arrays.items()}
        (self.path / _WEIGHTS_FILE).write_bytes(save(contiguous))
