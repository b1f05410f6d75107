"""`complexity.learn`: train a model that predicts complexity from captions or from images."""

from dataclasses import fields
from pathlib import Path

from cutline.complexity.config import CaptionModelConfig
from cutline.complexity.results import CaptionModelResult, RatingModelResult
from cutline.complexity.text_dataset import read_text_dataset
from cutline.complexity.training_data import find_count_column, load_count_dataset
from cutline.data.dataset import Dataset, Reading, StrPath
from cutline.data.loading import read_dataset
from cutline.errors import CutlineError
from cutline.reporting.html import render_template
from cutline.utils.atomic_io import (
    atomic_write_directory,
    atomic_write_text,
    check_output_directory,
    check_report,
)
from cutline.utils.cache_directory import trim_cache_on_exit
from cutline.utils.input_guard import guard_inputs
from cutline.utils.parameter_names import format_parameter


@guard_inputs()
def learn(
    data: StrPath | Dataset,
    output: StrPath,
    *,
    ratings: str | None = None,
    column: str | None = None,
    regress: bool = False,
    low: float | None = None,
    high: float | None = None,
    by: str | None = None,
    only: str | None = None,
    without_grey: bool = False,
    mask_content: bool = False,
    encoder: str = CaptionModelConfig.encoder,
    layers: int = CaptionModelConfig.layers,
    epochs: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    device: str = "auto",
    reading: Reading | None = None,
) -> CaptionModelResult | RatingModelResult:
    """Train a model that predicts region counts from captions, or ratings from images.

    Args:
        data: A dataset or its path. It needs no images if a column holds the counts.
        output: The model directory to write. The report is written beside it.
        ratings: A column of ratings to learn from the images. The parameters from `column` to
            `epochs` then do not apply.
        column: The column of counts. The default is `distinct_regions`, or else measured counts.
        regress: Predict the count, and not one of two classes.
        low: The highest count of the simple class. The default is the 10th percentile.
        high: The lowest count of the complex class. The default is the 90th percentile.
        by: The column of subjects. The default is a column such as `category`, if there is one.
        only: Train and test only on images with this subject.
        without_grey: Exclude greyscale images.
        mask_content: Mask the content words of every caption.
        encoder: A transformers text encoder: a Hub name or a directory. With the Hub name of a
            SigLIP checkpoint, a linear probe is fitted on its frozen text tower.
        layers: The number of top encoder layers to fine-tune.
        epochs: The number of epochs. The default, from 1 to 8, covers about 16,000 captions.
        seed: The seed of the splits, the folds and the training.
        overwrite: Replace `output` if it exists.
        device: The device that trains a caption model, such as `cpu` or `cuda`.
        reading: How to read the dataset.

    Returns:
        The held-out metrics: a `RatingModelResult` with `ratings`, else a `CaptionModelResult`.

    Raises:
        CutlineError: A parameter is invalid, the dataset is too small or `output` exists.
    """
    output, reading = Path(output), reading or Reading()
    config = CaptionModelConfig(
        column, regress, low, high, by, only, without_grey, mask_content, encoder, layers, epochs,
        seed,
    )  # fmt: skip
    for field in fields(config):
        if ratings and field.name != "seed" and getattr(config, field.name) != field.default:
            raise CutlineError(
                f"{format_parameter(field.name)} applies only to a caption model, so it cannot be "
                f"used with {format_parameter('ratings', ratings)}."
            )
    check_output_directory(output, overwrite)
    report_path = check_report(output)
    dataset = read_text_dataset(data, reading)
    if ratings or not find_count_column(dataset, config):
        dataset = read_dataset(data, reading)

    result: CaptionModelResult | RatingModelResult
    with trim_cache_on_exit(), atomic_write_directory(output, overwrite) as directory:
        if ratings:
            from cutline.complexity.rating_model import train_rating_model

            result = train_rating_model(dataset, ratings, reading, seed, output, directory)
        else:
            count_dataset = load_count_dataset(dataset, config, reading)
            # Imported after the dataset is validated, because torch takes seconds to load.
            from cutline.complexity.caption_training import train_caption_model

            result = train_caption_model(count_dataset, config, device, output, directory)
    template = "complexity_ratings.html" if ratings else "complexity_captions.html"
    atomic_write_text(report_path, render_template(template, result=result))
    return result
