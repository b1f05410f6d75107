"""An encoder's checkpoint. Each tower of a SigLIP model is downloaded when it is first needed."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cutline.utils.cached_artifacts import get_or_build_directory, hash_checkpoint
from cutline.utils.hashing import hash_files
from cutline.utils.hub import (
    ENCODER_FILES,
    PROCESSOR_FILE,
    find_cached_checkpoint,
    find_processor_file,
    list_weight_files,
    parse_model_id,
    read_checkpoint_json,
    resolve_checkpoint_directory,
)
from cutline.utils.remote_weights import RemoteWeights

_CONFIG_FILE = "config.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


@dataclass(frozen=True)
class EncoderCheckpoint:
    name: str
    directory: Path
    """Has the configs, and the weights unless they are `remote_weights`."""
    remote_weights: RemoteWeights | None = None

    @classmethod
    def resolve(cls, name: str) -> Self:
        """`name` is a directory or a hub ID. One that was used before needs no request."""
        if not (Path(name).expanduser().is_dir() or find_cached_checkpoint(name, ENCODER_FILES)):
            directory = resolve_checkpoint_directory(name, (_CONFIG_FILE, PROCESSOR_FILE))
            if is_siglip(directory) and (
                remote_weights := RemoteWeights.open(parse_model_id(name)[0], directory.name)
            ):
                return cls(name, directory, remote_weights)
        return cls(name, resolve_checkpoint_directory(name))

    def compute_revision(self) -> str:
        """Hash the configs and the weights. The result does not depend on what is downloaded."""
        if self.remote_weights:
            return hash_files(self._list_config_files(), self.remote_weights.sha256)
        return hash_checkpoint([*self._list_config_files(), *list_weight_files(self.directory)])

    @contextlib.contextmanager
    def open_vision_tower(self, parent: Path) -> Iterator[Path]:
        """Yield a checkpoint with the vision tower. A download goes in `parent`, and is removed."""
        if not self.remote_weights:
            yield self.directory
            return
        with tempfile.TemporaryDirectory(dir=parent) as directory:
            for path in self._list_config_files():
                shutil.copyfile(path, Path(directory, path.name))
            self.remote_weights.download_tensors("vision_model.", Path(directory))
            yield Path(directory)

    @property
    def has_text_tower(self) -> bool:
        """Whether the checkpoint is a SigLIP model with a tokenizer."""
        return is_siglip(self.directory) and all(map(Path.exists, self._fetch_tokenizer_files()))

    def fetch_text_tower(self) -> Path:
        """Return a checkpoint with the text tower and its tokenizer."""
        if not (remote_weights := self.remote_weights):
            return resolve_checkpoint_directory(self.name, (*ENCODER_FILES, *_TOKENIZER_FILES))

        def download_tower(directory: Path) -> None:
            for path in (self.directory / _CONFIG_FILE, *self._fetch_tokenizer_files()):
                shutil.copyfile(path, directory / path.name)
            remote_weights.download_tensors("text_model.", directory)

        key = f"text-{self.compute_revision()}"
        return get_or_build_directory("encoders", key, "the text encoder", download_tower)

    def _list_config_files(self) -> list[Path]:
        paths = self.directory / _CONFIG_FILE, find_processor_file(self.directory)
        return list(filter(Path.exists, paths))

    def _fetch_tokenizer_files(self) -> list[Path]:
        directory = resolve_checkpoint_directory(self.name, _TOKENIZER_FILES)
        return [directory / name for name in _TOKENIZER_FILES]


def is_siglip(directory: Path) -> bool:
    return read_checkpoint_json(directory / _CONFIG_FILE).get("model_type") == "siglip"
