"""The `overfit` command."""

from typing import Annotated

from typer import Option

import cutline
from cutline.cli.options import (
    AsJson,
    Data,
    Device,
    FromModel,
    Recipe,
    Settings,
    add_reading_options,
)
from cutline.cli.output import print_json, print_row
from cutline.errors import CutlineError
from cutline.utils.progress import format_duration


@add_reading_options
def overfit(
    data: Data,
    pictures: Annotated[int, Option(help="The number of images to memorize.")] = 8,
    steps: Annotated[int, Option(help="The maximum number of training steps.")] = 300,
    recipe: Recipe = None,
    settings: Settings = None,
    from_model: FromModel = None,
    device: Device = "auto",
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Check that a recipe can overfit a few images, before a long run."""
    result = cutline.overfit(
        data,
        pictures=pictures,
        steps=steps,
        recipe=recipe,
        settings=settings or (),
        from_model=from_model,
        device=device,
        reading=reading,
    )
    if as_json:
        print_json(result)
    else:
        for row in result.captions:
            print_row(row.file_name, "right" if row.right else "wrong", row.caption)
        correct_count = sum(row.right for row in result.captions)
        print(
            f"{correct_count} of {len(result.captions)} learned in {result.steps} steps, "
            f"in {format_duration(result.seconds)}."
        )
    if not result.passed:
        raise CutlineError(
            f"The recipe did not learn every caption (loss {result.loss:.3f}). Try another "
            "training.rate or more --steps, and check that the images differ."
        )
