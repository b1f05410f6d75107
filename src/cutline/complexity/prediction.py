"""`complexity.predict`: run a caption model on sentences, or a rating model on images."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from cutline.complexity.embedding_probe import TOWER_KEY, EmbeddingProbe
from cutline.complexity.results import PredictionResult
from cutline.complexity.text_dataset import read_text_dataset
from cutline.complexity.training_data import TargetScale
from cutline.data.dataset import Reading, SkippedSample, StrPath
from cutline.data.directories import is_image_name
from cutline.data.discovery import is_dataset_file
from cutline.data.formats.caption_lines import is_token_file
from cutline.data.in_memory import DataSource
from cutline.data.tables import TABLE_SUFFIXES, read_text
from cutline.data.writers import write_rows
from cutline.errors import CutlineError
from cutline.inference.jobs.batch_job import Row, check_batch_output
from cutline.inference.jobs.inputs import Inputs, list_inputs
from cutline.models.array_model import COMPLEXITY, ArrayModel
from cutline.utils.input_guard import guard_inputs
from cutline.utils.parameter_names import format_command, format_parameter

if TYPE_CHECKING:
    from cutline.complexity.text_regressor import TextRegressor

_RESULT_COLUMNS = frozenset({"probability", "distinct_regions", "rating"})


@guard_inputs()
def predict(
    inputs: Inputs,
    model: StrPath,
    *,
    output: StrPath | None = None,
    overwrite: bool = False,
    device: str = "auto",
    reading: Reading | None = None,
) -> PredictionResult:
    """Predict complexity from sentences, or ratings from images.

    Args:
        inputs: For a caption model: sentences, text files with one sentence on each line, tables
            or datasets. For a rating model: image files, directories or datasets.
        model: A model directory that `learn` wrote.
        output: A table file to write, with a row for each prediction.
        overwrite: Replace `output` if it exists.
        device: The device that runs a caption model, such as `cpu` or `cuda`.
        reading: How to read a dataset.

    Returns:
        The predictions, and the skipped images.

    Raises:
        CutlineError: The model or an input is unreadable, or `output` exists.
    """
    sources, reading = list_inputs(inputs), reading or Reading()
    paths = [
        source
        for source in sources
        if not isinstance(source, str | os.PathLike) or os.path.exists(source)
    ]
    output_path = check_batch_output(output, overwrite, paths, result_columns=_RESULT_COLUMNS)
    stored, skipped = ArrayModel.open(Path(model), COMPLEXITY), list[SkippedSample]()
    if stored.config.get("reads") == "pictures":
        from cutline.complexity.rating_model import rate_images

        key, (rows, skipped) = "rating", rate_images(stored, sources, reading)
    else:
        rows = [row for source in sources for row in _read_sentences(source, reading)]
        if not rows:
            raise CutlineError("The inputs contain no sentence.")
        regressor, scale = _load_caption_model(stored, device)
        key = scale.output_column
        values = scale.decode_logits(regressor.predict_logits([row["caption"] for row in rows]))
        rows = [
            row | {key: round(float(value), 4)} for row, value in zip(rows, values, strict=True)
        ]
    if output_path:
        write_rows(output_path, list(dict.fromkeys(name for row in rows for name in row)), rows)
    return PredictionResult(key, rows, skipped, len(rows))


def _load_caption_model(
    stored: ArrayModel, device: str
) -> "tuple[EmbeddingProbe | TextRegressor, TargetScale]":
    if TOWER_KEY in stored.config:
        return EmbeddingProbe.load(stored, device)
    from cutline.complexity.text_regressor import load_caption_model

    return load_caption_model(stored, device)


def _read_sentences(source: DataSource, reading: Reading) -> list[Row]:
    if isinstance(source, str | os.PathLike):
        path, text = Path(source), os.fspath(source)
        if is_image_name(text) and (os.path.exists(text) or " " not in text):
            raise CutlineError(
                f"This model reads captions, but {text} is an image. "
                f"Use {format_command('complexity measure')}."
            )
        if not (text and os.path.exists(text)):
            is_path = text.lower().endswith(TABLE_SUFFIXES) or re.fullmatch(r"\S*[/\\]\S*", text)
            if is_path or not isinstance(source, str):
                raise CutlineError(f"{text} does not exist.")
            return [{"caption": text.encode(errors="replace").decode()}] if text.strip() else []
        is_plain_text = path.suffix.lower() == ".txt" and not is_token_file(path)
        if path.is_file() and (is_plain_text or not is_dataset_file(path)):
            lines = map(str.strip, read_text(path).splitlines())
            return [{"caption": line} for line in lines if line]
    dataset = read_text_dataset(source, reading)
    if not any(sample.captions for sample in dataset.items):
        raise CutlineError(
            f"{dataset.source} has no captions. "
            f"Name their column with {format_parameter('caption_column')}."
        )
    return [
        {"file_name": sample.name, "caption": caption}
        for sample in dataset.items
        for caption in sample.captions
    ]
