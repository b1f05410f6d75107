"""The files of a model directory that `push` uploads, and their contents."""

import json
import re
from pathlib import Path, PurePath

from cutline.errors import CutlineError, format_truncated_list
from cutline.models import model_directory as files
from cutline.models.model_directory import ModelDirectory
from cutline.utils.hub import read_checkpoint_json
from cutline.utils.input_guard import MANIFEST_FILE
from cutline.utils.serialization import serialize

_OPTIONAL_FILES = (files.MODEL_CARD_FILE, files.HISTORY_FILE, files.REPORT_FILE)
_MODEL_PLACEHOLDER = re.compile(rb"THIS_(DIRECTORY|FOLDER)")


def collect_model_files(model: ModelDirectory, model_id: str) -> dict[str, Path | bytes]:
    """Return the files of the model's manifest by name. A file that the user added is not one."""
    if not (manifest := model.path / MANIFEST_FILE).is_file():
        raise CutlineError(
            f"{model.path} has no {MANIFEST_FILE}, the list of the model's files. "
            "If the directory is a copy, copy that hidden file too."
        )
    names = list(filter(None, manifest.read_text("utf-8", "replace").splitlines()))
    if outside := [name for name in names if PurePath(name).anchor or ".." in PurePath(name).parts]:
        raise CutlineError(
            f"{manifest} lists files outside the model: {format_truncated_list(outside)}."
        )
    contents: dict[str, Path | bytes] = {
        name: model.get_file(name)
        for name in names
        if name not in _OPTIONAL_FILES or (model.path / name).is_file()
    }
    if read_checkpoint_json(model.path / files.CONFIG_FILE)["format_version"] == 1:
        _remove_training_data(model, contents)
    if files.MODEL_CARD_FILE in contents:
        card = model.get_file(files.MODEL_CARD_FILE).read_bytes()
        contents[files.MODEL_CARD_FILE] = _MODEL_PLACEHOLDER.sub(lambda _: model_id.encode(), card)
    return contents | {MANIFEST_FILE: "\n".join(contents).encode()}


def _remove_training_data(model: ModelDirectory, contents: dict[str, Path | bytes]) -> None:
    """Format 1 has images and captions in its report, and file names in its other records."""
    for name in (files.REPORT_FILE, files.HISTORY_FILE):
        contents.pop(name, None)
    rows = (json.dumps(serialize(record)) + "\n" for record in model.split_records)
    contents[files.SPLIT_FILE] = "".join(rows).encode()
