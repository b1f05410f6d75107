"""The `evaluate` command."""

from typing import Annotated

from typer import Argument, Option

import cutline
from cutline.cli.options import (
    AsJson,
    Beams,
    BootstrapSamples,
    BootstrapSeed,
    Data,
    Device,
    Facts,
    Frequencies,
    Overwrite,
    Pairs,
    Precision,
    Report,
    ScoreTable,
    Similarity,
    SliceBy,
    add_reading_options,
)
from cutline.cli.output import print_json
from cutline.cli.score import print_scores


@add_reading_options
def evaluate(
    model: Annotated[str, Argument(metavar="MODEL", help="A model directory or hub ID.")],
    data: Data,
    split: Annotated[str | None, Option(help="The split to evaluate. By default, test.")] = None,
    beams: Beams = None,
    facts: Facts = None,
    by: SliceBy = None,
    pairs: Pairs = False,
    frequencies: Frequencies = None,
    similarity: Similarity = False,
    samples: BootstrapSamples = 1000,
    seed: BootstrapSeed = 0,
    output: ScoreTable = None,
    report: Report = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Caption a model's test split, and score the captions."""
    result = cutline.evaluate(
        model,
        data,
        split=split,
        beams=beams,
        facts=facts or (),
        by=by or (),
        pairs=pairs,
        frequencies=frequencies,
        similarity=similarity,
        samples=samples,
        seed=seed,
        output=output,
        report=report,
        overwrite=overwrite,
        device=device,
        precision=precision,
        reading=reading,
    )
    print_json(result) if as_json else print_scores(result)
