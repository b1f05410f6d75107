"""Resolution of a model argument to a Cutline model directory or a transformers checkpoint."""

import glob
from collections.abc import Callable
from pathlib import Path

from cutline.data.dataset import StrPath
from cutline.errors import CutlineError
from cutline.models import model_directory as files
from cutline.models.model_directory import CONFIG_FILE, FORMAT_VERSION, ModelDirectory
from cutline.utils.cached_artifacts import get_or_build_directory, hash_checkpoint
from cutline.utils.hashing import hash_value
from cutline.utils.hub import (
    ENCODER_FILES,
    TOKENIZER_FILES,
    download_snapshot,
    find_cached_checkpoint,
    is_hub_model_id,
    list_weight_files,
    parse_model_id,
    resolve_checkpoint_directory,
)
from cutline.utils.input_guard import MANIFEST_FILE, record_model_input

_CHECKPOINT_CONFIG_FILE = "config.json"
_CHECKPOINT_FILES = (*ENCODER_FILES, *TOKENIZER_FILES)
_GRAPHS_BY_WEIGHTS = {
    files.ENCODER_WEIGHTS: files.ENCODER_GRAPH,
    files.CAPTIONER_WEIGHTS: files.STEP_GRAPH,
}
"""The torch weights that int8 inference on a CPU does not read if the model has the graph."""

type _FileSelector = Callable[[list[str]], list[str]]


def open_model_directory(
    model: StrPath, allow_export: bool = False, onnx_only: bool = False
) -> ModelDirectory:
    """Open `model`. A transformers checkpoint is converted once, into the cache.

    With `onnx_only`, a hub model is downloaded without the weights that its graphs replace.
    """
    model = pin_model_revision(model)
    if (checkpoint := find_checkpoint(model)) is None:
        directory = _open_cutline_model(model, _exclude_torch_weights if onnx_only else list)
        if directory.config.export_precision and not allow_export:
            raise CutlineError(
                f"{model} is an export, which can only generate captions. "
                "Pass the model that it was exported from."
            )
        return directory
    source, name = checkpoint
    config_files = sorted([*source.glob("*.json"), *source.glob("merges.txt")])
    revision = hash_checkpoint([*list_weight_files(source), *config_files])

    def build_directory(output_directory: Path) -> None:
        from cutline.models.convert_hf.gpt2 import convert_checkpoint

        convert_checkpoint(source, name, revision, output_directory)

    cache_key = hash_value([FORMAT_VERSION, name, revision])
    return ModelDirectory.open(get_or_build_directory("models", cache_key, name, build_directory))


def open_model_metadata(model: StrPath) -> ModelDirectory:
    """Open a Cutline model for its config and split record. No weights are downloaded."""
    return _open_cutline_model(model, lambda _: [files.SPLIT_FILE])


def pin_model_revision(model: StrPath) -> StrPath:
    """Resolve a Cutline model's hub ID to a commit, so that later lookups need no request."""
    path = Path(model).expanduser()
    if not is_hub_model_id(path) or find_cached_checkpoint(path.as_posix(), _CHECKPOINT_FILES):
        return model
    if not ((snapshot := _download_configs(path.as_posix())) / CONFIG_FILE).is_file():
        return model
    return f"hf://{parse_model_id(path.as_posix())[0]}@{snapshot.name}"


def find_checkpoint(model: StrPath) -> tuple[Path, str] | None:
    """Return the directory and name of `model` if it is a transformers checkpoint."""
    path = Path(model).expanduser()
    if not is_hub_model_id(path):
        if not _is_checkpoint(path):
            return None
        record_model_input(path)
        return path, path.resolve().name
    name = path.as_posix()
    if directory := find_cached_checkpoint(name, _CHECKPOINT_FILES):
        return directory, name
    if _is_checkpoint(_download_configs(name)):
        return resolve_checkpoint_directory(name, _CHECKPOINT_FILES), name
    return None


def _is_checkpoint(directory: Path) -> bool:
    return (directory / _CHECKPOINT_CONFIG_FILE).is_file() and not (
        directory / CONFIG_FILE
    ).exists()


def _open_cutline_model(model: StrPath, select_files: _FileSelector) -> ModelDirectory:
    """Open a directory, or download the files that `select_files` picks from a hub model's."""
    if not is_hub_model_id(path := Path(model).expanduser()):
        return ModelDirectory.open(path)
    name = path.as_posix()
    if not ((snapshot := _download_configs(name)) / CONFIG_FILE).is_file():
        raise CutlineError(f"'{name}' is not a Cutline model: it has no {CONFIG_FILE}.")
    directory = ModelDirectory.open(snapshot)  # rejects a newer format before the download
    patterns, is_incomplete = None, True  # a model from another uploader may have no manifest
    if (manifest := snapshot / MANIFEST_FILE).is_file():
        names = select_files(manifest.read_text("utf-8", "replace").splitlines())
        patterns = list(map(glob.escape, [CONFIG_FILE, *names]))
        is_incomplete = not all((snapshot / file_name).is_file() for file_name in names)
    if is_incomplete:
        download_snapshot(parse_model_id(name)[0], "model", patterns, revision=snapshot.name)
    return directory


def _download_configs(name: str) -> Path:
    """Resolve the revision of `name`, and download the files that show its kind of model."""
    repository, revision = parse_model_id(name)
    patterns = [CONFIG_FILE, MANIFEST_FILE, _CHECKPOINT_CONFIG_FILE]
    return download_snapshot(repository, "model", patterns, revision, show_progress=False)


def _exclude_torch_weights(names: list[str]) -> list[str]:
    return [name for name in names if _GRAPHS_BY_WEIGHTS.get(name) not in names]
