"""The `audit` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import cutline
from cutline.cli.options import (
    AsJson,
    Data,
    Device,
    OutputDirectory,
    Overwrite,
    add_reading_options,
)
from cutline.cli.output import print_json, print_table


@add_reading_options
def audit(
    data: Data,
    output: OutputDirectory,
    blank: Annotated[
        list[Path] | None,
        Option(metavar="IMAGE", help="An example of a blank or placeholder image."),
    ] = None,
    blank_encoder: Annotated[
        str | None, Option(help="The encoder that compares images with the --blank examples.")
    ] = None,
    blank_cosine: Annotated[
        float | None, Option(help="A fixed minimum cosine similarity to a --blank example.")
    ] = None,
    fit: Annotated[
        bool,
        Option(
            "--fit/--no-fit",
            help="Check that captions match their images. On by default.",
            show_default=False,
        ),
    ] = True,
    drop: Annotated[
        list[str] | None,
        Option(metavar="KIND", help="Also remove images with this kind of finding."),
    ] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="KIND", help="Keep images with this kind of finding.")
    ] = None,
    link: Annotated[
        bool, Option("--link", help="Link to the images instead of copying them.")
    ] = False,
    ratios: Annotated[
        str | None, Option(help="The train, validation and test ratios. By default 80/10/10.")
    ] = None,
    stratify: Annotated[
        str | None, Option(metavar="COLUMN", help="Stratify the split by this column.")
    ] = None,
    hold_out: Annotated[
        str | None, Option(metavar="COLUMN", help="Keep each value of this column in one split.")
    ] = None,
    resplit: Annotated[
        bool, Option("--resplit", help="Replace the dataset's existing splits.")
    ] = False,
    keep_splits: Annotated[
        Path | None,
        Option(metavar="DIR", help="Keep the splits of the images in this earlier audit."),
    ] = None,
    seed: Annotated[int, Option(help="The random seed for the split.")] = 0,
    overwrite: Overwrite = False,
    device: Device = "auto",
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Find blanks, duplicates, leaks and bad captions, and write a cleaned copy."""
    result = cutline.audit(
        data,
        output,
        blank=blank or (),
        blank_encoder=blank_encoder,
        blank_cosine=blank_cosine,
        fit=fit,
        drop=drop or (),
        keep=keep or (),
        link=link,
        ratios=ratios,
        stratify=stratify,
        hold_out=hold_out,
        resplit=resplit,
        keep_splits=keep_splits,
        seed=seed,
        overwrite=overwrite,
        device=device,
        reading=reading,
    )
    if as_json:
        return print_json(result)
    print_table(
        [[kind, f"{count:>7,}"] for kind, count in result.counts.items()] or [["No findings."]]
    )
    splits = ", ".join(f"{size:,} {name}" for name, size in sorted(result.splits.items()))
    print(f"\nKept {result.kept:,} of {result.pictures:,} images: {splits}.")
    print(f"Cleaned dataset: {output}\nReport: {output / 'report.html'}")
