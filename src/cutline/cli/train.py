"""The `train` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import cutline
from cutline.cli.options import (
    AsJson,
    Data,
    Device,
    FromModel,
    Limit,
    Overwrite,
    Recipe,
    Resume,
    Settings,
    add_reading_options,
)
from cutline.cli.output import print_json, print_model_paths, print_row, print_table
from cutline.utils.progress import format_duration

if TYPE_CHECKING:
    from cutline.training.results import Verdict

InputColumns = Annotated[
    list[str] | None,
    Option(
        "--input-column",
        metavar="COLUMN",
        help="A column that the model takes as input. By default, those that the captions quote "
        "and that the rows without a caption also fill.",
    ),
]
ImageOnly = Annotated[bool, Option("--image-only", help="Use no column as input.")]


@add_reading_options
def train(
    data: Data,
    output: Annotated[
        Path, Option("--output", "-o", metavar="MODEL", help="The model directory to create.")
    ],
    input_columns: InputColumns = None,
    image_only: ImageOnly = False,
    recipe: Recipe = None,
    settings: Settings = None,
    from_model: FromModel = None,
    teacher: Annotated[
        str | None,
        Option(metavar="MODEL", help="Also train on this model's captions of uncaptioned images."),
    ] = None,
    teacher_images: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="More images for the teacher to caption: a file or directory."),
    ] = None,
    limit: Limit = None,
    log_to: Annotated[
        list[str] | None,
        Option("--log", metavar="TRACKER", help="Log metrics to tensorboard or wandb."),
    ] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    device: Device = "auto",
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Train a captioner on captioned images."""
    result = cutline.train(
        data,
        output,
        input_columns=input_columns or (),
        image_only=image_only,
        recipe=recipe,
        settings=settings or (),
        from_model=from_model,
        teacher=teacher,
        teacher_images=teacher_images or (),
        limit=limit,
        log_to=log_to or (),
        resume=resume,
        overwrite=overwrite,
        device=device,
        reading=reading,
    )
    if as_json:
        return print_json(result)
    skipped = f" Skipped: {len(result.skipped):,}." if result.skipped else ""
    duration = format_duration(result.seconds)
    image_count = result.fitted_image_count
    print(f"Trained the {result.kind} model on {image_count:,} images in {duration}.{skipped}")
    if leak_count := sum(sample.kind == "leak" for sample in result.skipped):
        print(f"Excluded {leak_count:,} copies of held-out images.")
    if result.input_columns:
        print(f"Input columns, which the scores below use: {', '.join(result.input_columns)}.")
    if result.reads_text:
        print("The model uses OCR to read the text in its images.")
    if result.validation_loss is not None:
        shuffled_loss = result.shuffled_loss
        shuffled = "" if shuffled_loss is None else f" ({shuffled_loss:.3f} with images shuffled)"
        epoch = "" if result.self_critical else f", at epoch {result.best_epoch}"
        print(f"Validation loss {result.validation_loss:.3f}{shuffled}{epoch}.")
    print(f"{result.sampled} validation images got {result.distinct_captions} distinct captions.")
    if scst := result.self_critical:
        checkpoint = f"epoch {scst.best_epoch}" if scst.best_epoch else "the starting model"
        print(f"Self-critical training kept {checkpoint}. On validation images:")
        rows = [
            [f"{decoding}, {stage}", *(f"{value:.3f}" for value in metrics[decoding].values())]
            for decoding in scst.before
            for stage, metrics in (("before", scst.before), ("after", scst.after))
        ]
        print_table([["", *scst.before["beam"]], *rows])
    print_model_paths(output)
    _print_verdict(result.verdict)


def _print_verdict(verdict: "Verdict") -> None:
    print("\nCaptions of held-out images:")
    for sample in verdict.samples:
        print_row(f"  {sample.file_name}: {sample.caption}")
    print(
        f"{verdict.metric_label} on {verdict.pictures} held-out images: {verdict.score:.2f}. "
        f"Nearest training image's caption: {verdict.nearest_score:.2f}. "
        f"Untrained model: {verdict.untrained_score:.2f}."
    )
    print(f"Verdict: {'usable' if verdict.usable else 'NOT USABLE'}.", *verdict.reasons)
