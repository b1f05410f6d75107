"""The `complexity measure`, `complexity learn` and `complexity predict` commands."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import cutline
from cutline.cli.options import (
    AsJson,
    Data,
    Device,
    Inputs,
    OutputDirectory,
    OutputTable,
    Overwrite,
    Report,
    ResumeBatchJob,
    Split,
    UseRay,
    add_reading_options,
)
from cutline.cli.output import (
    format_estimate,
    print_job_result,
    print_json,
    print_model_paths,
    print_row,
    print_table,
)
from cutline.utils.progress import logger


@add_reading_options
def measure(
    inputs: Inputs,
    output: OutputTable = None,
    report: Report = None,
    split: Split = None,
    native: Annotated[
        bool, Option("--native", help="Measure each image at its original size, ignoring --size.")
    ] = False,
    size: Annotated[
        int, Option(help="Resize to the area of a square with this side, in pixels.")
    ] = 560,
    spatial_radius: Annotated[
        int, Option(help="The mean shift's spatial bandwidth, in pixels.")
    ] = 3,
    range_radius: Annotated[
        float, Option(help="The mean shift's colour bandwidth, in L*u*v* units.")
    ] = 10.0,
    min_region: Annotated[int, Option(help="Merge regions of fewer pixels than this.")] = 300,
    area_gap: Annotated[
        float,
        Option(help="Areas are distinct if they differ by more than this fraction of the image."),
    ] = 0.05,
    colour_gap: Annotated[
        float, Option(help="Colours are distinct if their CIEDE2000 difference exceeds this.")
    ] = 4.0,
    ray: UseRay = False,
    resume: ResumeBatchJob = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Segment each image, and count its distinct regions."""

    def print_count(row: dict[str, Any]) -> None:
        if not (output or as_json):
            print_row(row["file_name"], str(row["distinct_regions"]), *["grey"] * row["grey"])

    result = cutline.complexity.measure(
        inputs,
        output=output,
        report=report,
        split=split,
        native=native,
        size=size,
        spatial_radius=spatial_radius,
        range_radius=range_radius,
        min_region=min_region,
        area_gap=area_gap,
        colour_gap=colour_gap,
        ray=ray,
        resume=resume,
        overwrite=overwrite,
        reading=reading,
        keep=as_json,
        on_row=print_count,
    )
    if result.grey:
        logger.warning(
            "Greyscale images get low counts, and there are %d. Compare them by grey_safe_regions.",
            result.grey,
        )
    print_job_result(result, output, as_json)


@add_reading_options
def learn(
    data: Data,
    output: OutputDirectory,
    ratings: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Learn this column of ratings from images, not captions."),
    ] = None,
    column: Annotated[
        str | None,
        Option(help="The column of counts. By default distinct_regions, or else measured counts."),
    ] = None,
    regress: Annotated[
        bool, Option("--regress", help="Predict the count, not one of two classes.")
    ] = False,
    low: Annotated[
        float | None,
        Option(help="The highest count of the simple class. By default, the 10th percentile."),
    ] = None,
    high: Annotated[
        float | None,
        Option(help="The lowest count of the complex class. By default, the 90th percentile."),
    ] = None,
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of subjects, such as categories.")
    ] = None,
    only: Annotated[str | None, Option(help="Train and test only on this subject.")] = None,
    without_grey: Annotated[
        bool, Option("--without-grey", help="Exclude greyscale images.")
    ] = False,
    mask_content: Annotated[
        bool, Option("--mask-content", help="Mask the captions' content words.")
    ] = False,
    encoder: Annotated[
        str, Option(help="The text encoder to fine-tune, or a SigLIP checkpoint to probe.")
    ] = "google-bert/bert-base-uncased",
    layers: Annotated[int, Option(help="The number of top encoder layers to fine-tune.")] = 4,
    epochs: Annotated[
        int | None,
        Option(help="The number of epochs. By default, enough for about 16,000 captions."),
    ] = None,
    seed: Annotated[int, Option(help="The random seed for the split and the training.")] = 0,
    overwrite: Overwrite = False,
    device: Device = "auto",
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Train a model that predicts complexity from captions, or human ratings from images."""
    result = cutline.complexity.learn(
        data,
        output,
        ratings=ratings,
        column=column,
        regress=regress,
        low=low,
        high=high,
        by=by,
        only=only,
        without_grey=without_grey,
        mask_content=mask_content,
        encoder=encoder,
        layers=layers,
        epochs=epochs,
        seed=seed,
        overwrite=overwrite,
        device=device,
        reading=reading,
    )
    if as_json:
        return print_json(result)
    from cutline.complexity.results import RatingModelResult

    if isinstance(result, RatingModelResult):
        print(
            "Pearson, cross-validated: {:.3f} ({:.3f} to {:.3f}).".format(
                result.pearson, *result.interval
            )
        )
    else:
        rows = [
            [check.name, format_estimate(check.model, ".3f"), format_estimate(check.words, ".3f")]
            for check in result.checks
        ]
        print_table([[f"Test {result.measure}", "Model", "Bag of words"], *rows])
    print_model_paths(output)


@add_reading_options
def predict(
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT...", help="Sentences or files of them. For a rating model, images."
        ),
    ],
    model: Annotated[
        Path, Option("--model", "-m", help="A model from 'cutline complexity learn'.")
    ],
    output: OutputTable = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Predict complexity from sentences, or ratings from images."""
    result = cutline.complexity.predict(
        inputs, model, output=output, overwrite=overwrite, device=device, reading=reading
    )
    for row in () if output or as_json else result.predictions:
        print_row(row.get("caption") or row["file_name"], f"{row[result.answer]:.3f}")
    print_job_result(result, output, as_json)
