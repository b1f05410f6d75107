"""The `classify train`, `classify predict` and `classify stress` commands."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import cutline
from cutline.cli.options import (
    AsJson,
    Data,
    Inputs,
    OutputDirectory,
    OutputTable,
    Overwrite,
    Resume,
    ResumeBatchJob,
    Split,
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

Agreement = Annotated[
    float | None,
    Option(
        help="Predict 'unsure' only below this fraction of the votes. By default, the model's rule."
    ),
]


@add_reading_options
def train(
    data: Data,
    output: OutputDirectory,
    label: Annotated[
        str,
        Option(
            metavar="COLUMN",
            help="The label column. Without one, each image's directory is its class.",
        ),
    ] = "label",
    kind: Annotated[
        str, Option(help="head, on a pretrained encoder, or pixels, which needs no download.")
    ] = "head",
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a hyperparameter.")
    ] = None,
    trials: Annotated[
        int, Option(help="The number of trials that search the other hyperparameters.")
    ] = 0,
    voters: Annotated[int, Option(help="The number of best trials in the ensemble.")] = 15,
    agreement: Annotated[
        float | None,
        Option(
            help="Predict 'unsure' only below this fraction of the votes. "
            "By default, a confidence threshold is calibrated too."
        ),
    ] = None,
    augment: Annotated[
        bool,
        Option(
            "--augment/--no-augment",
            help="Train on augmented views. On by default.",
            show_default=False,
        ),
    ] = True,
    rectify: Annotated[
        bool,
        Option(
            "--rectify/--no-rectify",
            help="If the images are scans, crop photos to the item. On by default.",
            show_default=False,
        ),
    ] = True,
    encoder: Annotated[
        str | None, Option(help="The ViT, SigLIP or DINOv2 checkpoint under a head.")
    ] = None,
    seed: Annotated[int, Option(help="The random seed for the split and the training.")] = 0,
    resume: Resume = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Train a classifier on a label column, or on a directory for each class."""
    result = cutline.classify.train(
        data,
        output,
        label=label,
        kind=kind,
        settings=settings or (),
        trials=trials,
        voters=voters,
        agreement=agreement,
        augment=augment,
        rectify=rectify,
        encoder=encoder,
        seed=seed,
        resume=resume,
        overwrite=overwrite,
        reading=reading,
    )
    if as_json:
        return print_json(result)
    if metrics := result.test or result.validation:
        header = ["Class", "Images", "Test" if result.test else "Cross-validated"]
        rows = [
            [name, f"{count:,}", format_estimate(metrics.recall.get(name))]
            for name, count in result.classes.items()
        ]
        print_table([header, *rows, ["All", "", format_estimate(metrics.accuracy)]])
    else:
        print_row("Accuracy is not measured: the dataset has no test split.")
    print_model_paths(output)


@add_reading_options
def predict(
    inputs: Inputs,
    model: Annotated[Path, Option("--model", "-m", help="A model from 'cutline classify train'.")],
    output: OutputTable = None,
    split: Split = None,
    agreement: Agreement = None,
    resume: ResumeBatchJob = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Predict a class and a confidence for each image."""

    def print_prediction(row: dict[str, Any]) -> None:
        if not (output or as_json):
            print_row(row["file_name"], row["label"], f"{row['confidence']:.3f}")

    result = cutline.classify.predict(
        inputs,
        model,
        output=output,
        split=split,
        agreement=agreement,
        resume=resume,
        overwrite=overwrite,
        reading=reading,
        keep=as_json,
        on_row=print_prediction,
    )
    print_job_result(result, output, as_json)


@add_reading_options
def stress(
    data: Data,
    model: Annotated[Path, Option("--model", "-m", help="A classifier or a captioner.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="Write a report and the corrupted images."),
    ] = None,
    label: Annotated[
        str | None, Option(metavar="COLUMN", help="The label column. By default, the model's.")
    ] = None,
    split: Annotated[str | None, Option(help="The split to evaluate. By default, test.")] = None,
    damage: Annotated[
        list[str] | None,
        Option(
            metavar="KIND",
            help="A corruption to apply: scribbled, painted, halved, blurred, poor_camera "
            "or rotated. By default, all.",
        ),
    ] = None,
    limit: Annotated[int, Option(help="The maximum number of images to corrupt.")] = 500,
    seed: Annotated[int, Option(help="The random seed for the corruptions.")] = 0,
    agreement: Agreement = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Measure a model's robustness to image corruptions."""
    result = cutline.classify.stress(
        data,
        model,
        output=output,
        label=label,
        split=split,
        damage=damage or (),
        limit=limit,
        seed=seed,
        agreement=agreement,
        overwrite=overwrite,
        reading=reading,
    )
    if as_json:
        return print_json(result)
    cells = {name: [format_estimate(metrics.accuracy)] for name, metrics in result.grades.items()}
    cells |= {
        name: [f"{score:.3f}" for score in scores.values()]
        for name, scores in result.scores.items()
    }
    rows = [[name + " *" * (name in result.unseen_damage), *cells[name]] for name in cells]
    print_table([[f"{result.pictures:,} images", *result.scores.get("clean", ["Accuracy"])], *rows])
    if result.unseen_damage:
        print("* Never used in training.")
