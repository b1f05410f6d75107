"""The `export` command."""

from typing import Annotated

from typer import Argument, Option

import cutline
from cutline.cli.options import AsJson, OutputDirectory, Overwrite, add_reading_options
from cutline.cli.output import print_json


@add_reading_options
def export(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A model directory, or a ViT + GPT-2 checkpoint.")
    ],
    output: OutputDirectory,
    format: Annotated[
        str, Option(help="The format: onnx, which runs without torch, or transformers.")
    ] = "onnx",
    precision: Annotated[
        str | None, Option(help="The precision: int8 or float. By default, int8 for onnx.")
    ] = None,
    data: Annotated[
        str | None,
        Option(help="Measure the CIDEr loss from int8 on this dataset's validation split."),
    ] = None,
    most_cost: Annotated[
        float | None, Option(help="The maximum CIDEr loss from int8. By default 0.01.")
    ] = None,
    pictures: Annotated[int, Option(help="The number of images to measure that loss on.")] = 500,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Export a model as quantized ONNX, or in transformers' format."""
    result = cutline.export(
        model,
        output,
        format=format,
        precision=precision,
        data=data,
        most_cost=most_cost,
        pictures=pictures,
        overwrite=overwrite,
        reading=reading,
    )
    if as_json:
        return print_json(result)
    print(f"Wrote {result.bytes / 1e6:,.0f} MB to {output}.")
    if (cost := result.cost) and cost.pictures:
        print(
            f"CIDEr on {cost.pictures:,} validation images: {cost.cider:.3f}, and "
            f"{cost.float_cider:.3f} in float. {cost.same_captions:.0%} of captions are the same."
        )
