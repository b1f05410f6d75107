"""The `inspect` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import cutline
from cutline.cli.options import (
    AsJson,
    Data,
    Device,
    Embedding,
    EmbeddingModel,
    OutputDirectory,
    Overwrite,
    add_reading_options,
)
from cutline.cli.output import print_json, print_row


@add_reading_options
def inspect(
    data: Data,
    output: OutputDirectory,
    model: EmbeddingModel = None,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="A second model or encoder to compare with.")
    ] = None,
    embedding: Embedding = None,
    split: Annotated[
        str | None, Option(help="A split name, or all. By default, validation.")
    ] = None,
    by: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Score how well the embeddings separate this column."),
    ] = None,
    clusters: Annotated[
        int | None, Option(help="The number of clusters. By default, the silhouette curve's elbow.")
    ] = None,
    like: Annotated[
        list[Path] | None, Option(metavar="IMAGE", help="List this image's nearest neighbours.")
    ] = None,
    umap: Annotated[bool, Option("--umap", help="Project with UMAP instead of PCA.")] = False,
    overwrite: Overwrite = False,
    device: Device = "auto",
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Cluster a model's or an encoder's image embeddings, and show its attention maps."""
    result = cutline.inspect(
        data,
        output,
        model=model,
        against=against,
        embedding=embedding,
        split=split,
        by=by or (),
        clusters=clusters,
        like=like or (),
        umap=umap,
        overwrite=overwrite,
        device=device,
        reading=reading,
    )
    if as_json:
        return print_json(result)
    for sentence in result.summary:
        print_row(sentence)
    for name, neighbors in result.models[0].neighbours.items():
        nearest_names = ", ".join(neighbor.file_name for neighbor in neighbors[:5])
        print_row(f"Nearest to {name}: {nearest_names}.")
    print(f"Report: {output / 'report.html'}")
