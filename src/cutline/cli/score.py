"""The `score` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import cutline
from cutline.cli.options import (
    AsJson,
    BootstrapSamples,
    BootstrapSeed,
    Data,
    Device,
    Facts,
    Frequencies,
    Overwrite,
    Pairs,
    Report,
    ScoreTable,
    Similarity,
    SliceBy,
    Split,
    add_reading_options,
)
from cutline.cli.output import print_json, print_row, print_table


@add_reading_options
def score(
    predictions: Annotated[
        Path, Argument(metavar="PREDICTIONS", help="A COCO results JSON, JSON Lines or CSV file.")
    ],
    data: Data,
    split: Split = None,
    against: Annotated[
        Path | None, Option(metavar="FILE", help="Other predictions, for a paired test.")
    ] = None,
    prediction_column: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of predicted captions.")
    ] = None,
    partial: Annotated[
        bool, Option("--partial", help="Continue if some images or predictions are unmatched.")
    ] = False,
    model: Annotated[
        str | None,
        Option("--model", "-m", help="The model that wrote the predictions, for its splits."),
    ] = None,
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
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Score captions as the COCO toolkit does, without Java."""
    result = cutline.score(
        predictions,
        data,
        split=split,
        against=against,
        prediction_column=prediction_column,
        partial=partial,
        model=model,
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
        reading=reading,
    )
    print_json(result) if as_json else print_scores(result)


def print_scores(result: "cutline.Scores") -> None:
    from cutline.evaluation.results import FACT_PREFIX

    input_facts = [FACT_PREFIX + column for column in result.input_facts]
    comparison_header = ["other", "difference", "p"] if result.against else []
    rows = [[f"{result.pictures:,} images", "score", "95% interval", *comparison_header]]
    for name, value in result.measures.items():
        interval = result.intervals.get(name, ())
        label = f"{name} (input)" if name in input_facts else name
        row = [label, _format_score(value), " to ".join(map(_format_score, interval))]
        if test := result.against.get(name):
            row += [_format_score(test.other), f"{test.difference:+.4f}", f"{test.p_value:.3f}"]
        rows.append(row + [""] * (len(rows[0]) - len(row)))
    print_table(rows)
    for column, slices in result.slices.items():
        print()
        print_table(
            [[column, "images", *result.measures]]
            + [
                [
                    value or "(none)",
                    f"{data_slice.pictures:,}",
                    *(_format_score(data_slice.scores.get(name)) for name in result.measures),
                ]
                for value, data_slice in slices.items()
            ]
        )
    if result.input_columns:
        print()
        print_row(f"Input columns: {', '.join(result.input_columns)}.")
    health = result.health
    copied = "" if health.copied is None else f" {health.copied:.1%} copied from training,"
    empty = f" {health.empty:.1%} empty," if health.empty else ""
    print(
        f"\nCaptions: {health.distinct:.1%} distinct,{copied}{empty} {health.dangling:.1%} "
        f"dangling, {health.repeating:.1%} repeating.\nWords: {health.mean_words:.1f} per caption, "
        f"{health.reference_mean_words:.1f} per reference.\n{result.signature}"
    )


def _format_score(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
