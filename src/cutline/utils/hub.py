"""Locates checkpoints and datasets on the Hugging Face hub or in a local directory."""

import functools
import logging
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cutline.errors import CutlineError, create_corrupt_file_error
from cutline.utils.input_guard import record_model_input
from cutline.utils.parsing import parse_json
from cutline.utils.progress import logger

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
LOGIN_HINT = "log in with 'hf auth login' or set HF_TOKEN"

WEIGHT_FILES = ("config.json", "model.safetensors")
PROCESSOR_FILE, NESTED_PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"
ENCODER_FILES = (*WEIGHT_FILES, PROCESSOR_FILE)
TOKENIZER_FILES = ("tokenizer.json",)

# Separators are matched loosely, because Path() collapses "://" to ":/".
_MODEL_ID = re.compile(
    rf"(?P<scheme>hf:/+(?:models/)?|https:/+(?:huggingface|hf)\.co/)?(?P<name>{HUB_NAME.pattern})"
    r"(?:(?(scheme)(?:@|/tree/)|@)(?P<revision>\w[^\s@]*?))?/?"
)
_MAX_TIMEOUT_SECONDS = 2_000_000  # the HTTP client overflows at 2**31 milliseconds
_SHARD_INDEX = "model.safetensors.index.json"
_COMPANION_FILES = {
    "model.safetensors": ("model*-of-*.safetensors", _SHARD_INDEX, "generation_config.json"),
    PROCESSOR_FILE: (NESTED_PROCESSOR_FILE,),
    "tokenizer.json": ("vocab.json", "merges.txt"),
}
"""Optional files that are downloaded along with a required one."""

_timeout_lock = threading.RLock()


def is_hub_model_id(path: Path) -> bool:
    """A mistyped "models/cards" is not a hub ID if there is a directory "models"."""
    return bool(_MODEL_ID.fullmatch(path.as_posix())) and not os.path.exists(path.parts[0])


def parse_model_id(text: str) -> tuple[str, str | None]:
    """Split `OWNER/NAME[@REVISION]`, or its `hf://` or web URL, into the name and the revision."""
    if not (match := _MODEL_ID.fullmatch(text)):
        raise CutlineError(f"'{text}' is neither a directory nor a hub ID such as owner/model.")
    return match["name"], match["revision"]


def resolve_checkpoint_directory(name: str, required_files: Sequence[str] = ENCODER_FILES) -> Path:
    """Return a checkpoint's directory. One that is already downloaded needs no request."""
    if (directory := Path(name).expanduser()).is_dir():
        record_model_input(directory)
        return directory
    if cached_directory := find_cached_checkpoint(name, required_files):
        return cached_directory
    repository, revision = parse_model_id(name)
    companions = [pattern for file in required_files for pattern in _COMPANION_FILES.get(file, ())]
    return download_snapshot(repository, "model", [*required_files, *companions], revision)


def find_cached_checkpoint(name: str, required_files: Sequence[str]) -> Path | None:
    """Return the cached snapshot of the hub ID `name`, if it has all of `required_files`."""
    from huggingface_hub import try_to_load_from_cache

    repository, revision = parse_model_id(name)
    first_path = try_to_load_from_cache(repository, required_files[0], revision=revision)
    if not isinstance(first_path, str):
        return None
    directory = Path(first_path).parent
    paths = (
        find_processor_file(directory) if file == PROCESSOR_FILE else directory / file
        for file in required_files
    )
    return directory if all(path.is_file() for path in paths) else None


def find_processor_file(directory: Path) -> Path:
    """Return the file that configures the image processor, with transformers' priority."""
    nested_file = directory / NESTED_PROCESSOR_FILE
    is_nested = "image_processor" in read_checkpoint_json(nested_file)
    return nested_file if is_nested else directory / PROCESSOR_FILE


def read_processor_config(directory: Path) -> dict[str, Any]:
    """Read the config of a checkpoint's image processor."""
    if not (file := find_processor_file(directory)).is_file():
        raise CutlineError(
            f"{directory} has no {PROCESSOR_FILE}, and no {NESTED_PROCESSOR_FILE} with an "
            "'image_processor'. Save the image processor there with save_pretrained."
        )
    config = read_checkpoint_json(file)
    if not isinstance(config := config.get("image_processor", config), dict):
        raise CutlineError(f"'image_processor' in {file} must be a JSON object.")
    return config


def list_weight_files(directory: Path) -> list[Path]:
    """As in transformers: model.safetensors, or else the shards that the index file lists."""
    if (single_file := directory / "model.safetensors").is_file():
        return [single_file]
    if (index := directory / _SHARD_INDEX).is_file():
        return _list_shards(index)
    # A download may lack the index. Standard shard names show whether the set is complete.
    shards = sorted(directory.glob("model-?????-of-?????.safetensors"))
    if not shards or any(
        shard.name != f"model-{number:05}-of-{len(shards):05}.safetensors"
        for number, shard in enumerate(shards, 1)
    ):
        raise CutlineError(
            f"{directory} has no model.safetensors, and no complete set of shards. "
            "Pickled weights (pytorch_model.bin) can run code, "
            "so Cutline never loads them. If you trust the model, load it with transformers and "
            "call save_pretrained, which writes safetensors."
        )
    return shards


def _list_shards(index: Path) -> list[Path]:
    weight_map = read_checkpoint_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CutlineError(f"{index} has no 'weight_map' that lists the checkpoint's shards.")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if Path(name).name != name or not (index.parent / name).is_file():
            raise CutlineError(f"{index} lists the shard '{name}', which is not in its directory.")
    return [index.parent / name for name in names]


def read_checkpoint_json(path: Path) -> dict[str, Any]:
    """Read one of a checkpoint's JSON files. A missing file reads as empty."""
    try:
        return dict(parse_json(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise create_corrupt_file_error(path, error) from None


def download_snapshot(
    name: str,
    repo_type: str,
    patterns: Sequence[str] | None,
    revision: str | None = None,
    show_progress: bool = True,
) -> Path:
    """Download the files that match `patterns`, or all. The directory's name is the commit hash."""
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    is_silent = not show_progress or logger.level > logging.INFO
    tqdm_class: Any = functools.partial(tqdm, disable=True) if is_silent else None
    allow_patterns = None if patterns is None else list(patterns)
    with translate_download_errors(name, repo_type, revision):
        return Path(
            snapshot_download(
                name,
                repo_type=repo_type,
                revision=revision,
                allow_patterns=allow_patterns,
                tqdm_class=tqdm_class,
            )
        )


@contextmanager
def translate_download_errors(
    name: str, repo_type: str, revision: str | None = None
) -> Iterator[None]:
    """Raise CutlineError if a request in the block for the repository `name` fails."""
    from huggingface_hub import constants, errors

    try:
        with _limit_metadata_timeout():
            yield
    except CutlineError:
        raise
    except errors.GatedRepoError:
        prefix = constants.REPO_TYPES_URL_PREFIXES.get(repo_type, "")
        raise CutlineError(
            f"The {repo_type} '{name}' is gated. Request access at "
            f"{constants.ENDPOINT}/{prefix}{name}, then {LOGIN_HINT}."
        ) from None
    except errors.RepositoryNotFoundError:
        raise CutlineError(
            f"'{name}' is not a local directory, and the Hugging Face hub has no public "
            f"{repo_type} of that name. If it is private, {LOGIN_HINT}."
        ) from None
    except errors.RevisionNotFoundError:
        raise CutlineError(
            f"The {repo_type} '{name}' has no branch, tag or commit '{revision or 'main'}'."
        ) from None
    except Exception as error:  # The hub's client raises its HTTP library's errors as they are.
        cause = str(error).strip().partition("\n")[0]
        raise CutlineError(
            f"'{name}' is not a local directory, and downloading it from the Hugging Face hub "
            "failed. Check the name and the network, or name a directory that holds the "
            f"{repo_type}. ({cause})"
        ) from error


@contextmanager
def _limit_metadata_timeout() -> Iterator[None]:
    """Lower an HF_HUB_ETAG_TIMEOUT that would overflow, and restore it after the block.

    The `etag_timeout` argument cannot do this, because the hub's client lets the variable win.
    """
    from huggingface_hub import constants

    with _timeout_lock:
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        constants.HF_HUB_ETAG_TIMEOUT = min(timeout, _MAX_TIMEOUT_SECONDS)
        try:
            yield
        finally:
            constants.HF_HUB_ETAG_TIMEOUT = timeout
