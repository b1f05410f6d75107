"""The `review` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import cutline
from cutline.cli.options import AsJson, Data, Device, Overwrite, Split, add_reading_options
from cutline.cli.output import format_estimate, print_json, print_row, print_table

if TYPE_CHECKING:
    from cutline.reviewing.summary import RatingSummary, ReviewResult


@add_reading_options
def review(
    data: Data,
    predictions: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A system's captions. Give two to compare them."),
    ] = None,
    quiz: Annotated[
        Path | None,
        Option(metavar="MODEL", help="Label images by hand, and compare with this classifier."),
    ] = None,
    answers: Annotated[
        Path, Option(metavar="FILE", help="The file that stores the answers.")
    ] = Path("cutline-answers.jsonl"),
    split: Split = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Write the corrected dataset.")
    ] = None,
    include_drafts: Annotated[
        bool,
        Option("--include-drafts", help="Also write unreviewed drafts, marked as machine-written."),
    ] = False,
    draft: Annotated[
        bool, Option(help="Draft captions and retrain in the background.", show_default=False)
    ] = True,
    model: Annotated[
        str | None,
        Option(
            "--model",
            "-m",
            metavar="MODEL",
            help="The model for the first drafts. By default, the pretrained one.",
        ),
    ] = None,
    recipe: Annotated[
        str | None, Option(help="The recipe to retrain with. By default, the best quick one.")
    ] = None,
    device: Device = "auto",
    summary: Annotated[
        bool, Option("--summary", help="Summarize the stored answers without serving the page.")
    ] = False,
    host: Annotated[
        str, Option(help="The address to bind. 0.0.0.0 admits other machines that have the link.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(help="The port; 0 selects a free one.")] = 8001,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Correct drafts and retrain on them, rate captions, or compare systems, in a browser."""
    result = cutline.review(
        data,
        predictions=predictions or (),
        quiz=quiz,
        answers=answers,
        split=split,
        output=output,
        include_drafts=include_drafts,
        draft=draft,
        model=model,
        recipe=recipe,
        device=device,
        summary=summary,
        host=host,
        port=port,
        overwrite=overwrite,
        reading=reading,
    )
    if as_json:
        print_json(result)
    else:
        _print_result(result)
    if result.output_error:
        raise Exit(1)


def _print_result(result: "ReviewResult") -> None:
    print_row(f"Raters: {', '.join(result.raters) or 'none'}.")
    if result.ratings:
        _print_summary(result.ratings, "Mean rating", ".2f", "Kendall's tau-c with the ratings")
    if result.comparisons:
        _print_summary(
            result.comparisons, "Win rate", ".0%", "Fraction of choices that a metric agrees with"
        )
    if result.quiz:
        rows = [
            [
                score.rater,
                f"{score.person.count:,}",
                format_estimate(score.person),
                format_estimate(score.machine),
            ]
            for score in result.quiz
        ]
        print_table([["", "Images", "Rater", "Classifier"], *rows])
    if result.corrected or result.confirmed:
        print(f"\nCorrected: {result.corrected:,}. Confirmed unchanged: {result.confirmed:,}.")
        if result.unreviewed:
            print(f"Not reviewed yet: {result.unreviewed:,}.")
    if result.other_answers:
        print(f"Not counted, as they are about other captions: {result.other_answers:,} answers.")
    if result.output:
        print_row(f"Corrected dataset: {result.output}")


def _print_summary(
    summary: "RatingSummary", title: str, number_format: str, agreement_label: str
) -> None:
    rows = [
        [
            " against ".join(estimate.systems),
            format(estimate.value, number_format),
            " to ".join(format(bound, number_format) for bound in estimate.interval),
            f"{estimate.pictures:,}",
        ]
        for estimate in summary.estimates
    ]
    print()
    print_table([["", title, "95% interval", "Images"], *rows])
    if summary.rater_agreement is not None:
        print(f"Agreement between raters (Krippendorff's alpha): {summary.rater_agreement:.2f}.")
    if metrics := [f"{name} {value:.2f}" for name, value in summary.metric_agreement.items()]:
        print(f"{agreement_label}: {', '.join(metrics)}.")
