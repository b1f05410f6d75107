"""The `embed` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import cutline
from cutline.cli.options import (
    AsJson,
    Device,
    Embedding,
    EmbeddingModel,
    Inputs,
    Overwrite,
    Split,
    UseRay,
    add_reading_options,
)
from cutline.cli.output import print_json


@add_reading_options
def embed(
    inputs: Inputs,
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="FILE", help="The .npy, .npz or .parquet file to write."),
    ],
    model: EmbeddingModel = None,
    embedding: Embedding = None,
    split: Split = None,
    ray: UseRay = False,
    overwrite: Overwrite = False,
    device: Device = "auto",
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Write an embedding for each image."""
    result = cutline.embed(
        inputs,
        model,
        output=output,
        embedding=embedding,
        split=split,
        ray=ray,
        overwrite=overwrite,
        device=device,
        reading=reading,
    )
    if as_json:
        return print_json(result)
    count = len(result.file_names)
    print(f"Wrote {count:,} {result.embedding} embeddings of size {result.width:,} to {output}.")
