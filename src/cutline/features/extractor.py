"""The frozen vision encoder: its default settings, one-time conversion and backends."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from cutline.data.images import get_resize_method
from cutline.features.encoder_checkpoint import EncoderCheckpoint
from cutline.models.array_model import ArrayModel
from cutline.models.config import EncoderConfig
from cutline.models.model_directory import ENCODER_GRAPH, ENCODER_WEIGHTS, ModelDirectory
from cutline.utils.cached_artifacts import get_or_build_directory
from cutline.utils.devices import DeviceConfig, Precision
from cutline.utils.hashing import hash_files, hash_value
from cutline.utils.hub import (
    read_checkpoint_json,
    read_processor_config,
)
from cutline.utils.serialization import deserialize, serialize

if TYPE_CHECKING:
    from cutline.models.vision_encoder import VisionEncoder

FEATURES_VERSION = 1
"""Increment when a change to the image loader, the encoder or its quantization changes features."""

DEFAULT_ENCODER_SETTINGS: dict[str, Any] = {
    "name": "google/siglip2-base-patch16-224",
    "size": 0,
    "grid": 4,
    "merges": (0, 0, 0, 48, 0, 40, 0, 32, 0, 24),
}
"""Keys of a recipe's [encoder] table. Every command uses them, so all share cached features."""

_CONFIG_FILE = "encoder.json"


class EncoderBackend(Protocol):
    def encode(self, pixels: NDArray[np.uint8], thread_count: int, /) -> NDArray[np.float16]:
        """Map [batch, size, size, 3] to [batch, tokens, channels]. Thread-safe."""


@dataclass(frozen=True)
class FeatureExtractor:
    """A converted encoder's files, in the cache or in a model directory."""

    directory: Path
    config: EncoderConfig
    source: str = ""
    """The checkpoint that it was converted from. Empty for an encoder in a model directory."""
    is_exported: bool = False
    """An exported encoder has only an ONNX graph, in int8 or float."""

    @classmethod
    def from_model(cls, model: ModelDirectory) -> Self:
        return cls(model.path, model.config.encoder, "", bool(model.config.export_precision))

    @classmethod
    def from_array_model(cls, model: ArrayModel) -> Self:
        """Open the int8 graph that `copy_graph_to` wrote to the directory of `model`."""
        with model.report_corruption():
            return cls(model.path, deserialize(EncoderConfig, model.config["encoder"]))

    def ensure_onnx_graph(self) -> Self:
        """Export the int8 graph on first use: an imported transformers checkpoint has none."""
        if (self.directory / ENCODER_GRAPH).exists():
            return self
        directory = get_or_build_directory(
            "encoders",
            self.get_cache_key("int8"),
            "the encoder",
            lambda directory: _write_encoder(self._load_module(), directory),
        )
        return replace(self, directory=directory)

    def get_cache_key(self, precision: Precision) -> str:
        """Hash everything that affects the features."""
        return hash_value([FEATURES_VERSION, serialize(self.config) | {"name": None}, precision])

    def load_backend(self, device_config: DeviceConfig) -> EncoderBackend:
        if device_config.precision == "int8" or self.is_exported:
            from cutline.onnx_graphs.sessions import OnnxEncoder, SessionPool

            return OnnxEncoder(SessionPool(self.directory / ENCODER_GRAPH))
        from cutline.features.torch_encoder import create_torch_encoder

        return create_torch_encoder(self._load_module(), device_config.device)

    def copy_to(self, directory: Path) -> None:
        self.copy_graph_to(directory)
        shutil.copyfile(self.directory / ENCODER_WEIGHTS, directory / ENCODER_WEIGHTS)

    def copy_graph_to(self, directory: Path) -> None:
        shutil.copyfile(self.directory / ENCODER_GRAPH, directory / ENCODER_GRAPH)

    def _load_module(self) -> "VisionEncoder":
        from cutline.models.weights import load_encoder

        return load_encoder(self.config, self.directory / ENCODER_WEIGHTS)


def load_default_extractor(name: str | None = None) -> FeatureExtractor:
    """Load the default encoder, or the checkpoint `name` with the default settings."""
    settings: dict[str, Any] = DEFAULT_ENCODER_SETTINGS | {
        "name": name or DEFAULT_ENCODER_SETTINGS["name"]
    }
    return load_feature_extractor(**settings)


def load_feature_extractor(
    name: str, size: int, grid: int, merges: tuple[int, ...]
) -> FeatureExtractor:
    """Fetch the checkpoint `name` and convert it, once. The parameters are recipe keys."""

    def load_encoder(checkpoint: Path) -> tuple["VisionEncoder", dict[str, Any]]:
        from cutline.models.convert_hf.vision import load_pretrained_encoder

        encoder = load_pretrained_encoder(checkpoint, grid, size or None, merges)
        return encoder, {"grid": encoder.grid_size, "merges": merges}

    return _convert_encoder(name, [size, grid, merges], "the encoder", load_encoder)


def load_tower_extractor(name: str) -> FeatureExtractor:
    """Fetch the SmolVLM checkpoint `name` and convert its vision tower, once."""

    def load_encoder(checkpoint: Path) -> tuple["VisionEncoder", dict[str, Any]]:
        from cutline.models.convert_hf.smolvlm import load_tower

        tower = load_tower(checkpoint, read_checkpoint_json(checkpoint / "config.json"))
        connector_size = tower.projection.out_features
        return tower, {"grid": tower.tokens_per_side, "merges": (), "connector": connector_size}

    return _convert_encoder(name, ["tower"], "the vision tower", load_encoder)


def _convert_encoder(
    name: str,
    settings: list[Any],
    description: str,
    load_encoder: Callable[[Path], tuple["VisionEncoder", dict[str, Any]]],
) -> FeatureExtractor:
    """`load_encoder` returns the module, and the stored `EncoderConfig` fields of its outputs."""
    checkpoint = EncoderCheckpoint.resolve(name)
    revision = checkpoint.compute_revision()

    def convert_checkpoint(directory: Path) -> None:
        with checkpoint.open_vision_tower(directory) as source:
            encoder, fields = load_encoder(source)
            _write_encoder(encoder, directory, float16=True)
        stored = {"shape": serialize(encoder.config)} | fields
        (directory / _CONFIG_FILE).write_text(json.dumps(stored))

    cache_key = hash_value([FEATURES_VERSION, revision, *settings])
    directory = get_or_build_directory("encoders", cache_key, description, convert_checkpoint)
    stored = json.loads((directory / _CONFIG_FILE).read_bytes()) | {
        "name": get_public_name(name),
        "revision": revision,
        "resize": get_resize_method(read_processor_config(checkpoint.directory)),
    }
    return FeatureExtractor(directory, deserialize(EncoderConfig, stored), name)


def save_encoder(encoder: "VisionEncoder", config: EncoderConfig, directory: Path) -> EncoderConfig:
    """Write a fine-tuned encoder. Return `config` with a new revision, hence a new cache key."""
    _write_encoder(encoder, directory)
    return replace(config, revision=hash_files([directory / ENCODER_WEIGHTS]))


def get_public_name(name: str) -> str:
    """Reduce a local checkpoint's path to its last component, since models get shared."""
    path = Path(name).expanduser()
    return path.resolve().name if path.is_dir() else name


def _write_encoder(encoder: "VisionEncoder", directory: Path, float16: bool = False) -> None:
    from cutline.models.weights import save_weights
    from cutline.onnx_graphs.conversion import export_encoder

    export_encoder(encoder, directory / ENCODER_GRAPH)
    save_weights((encoder.half() if float16 else encoder).state_dict(), directory / ENCODER_WEIGHTS)
