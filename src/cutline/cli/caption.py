"""The `caption` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

import cutline
from cutline.cli.options import (
    AsJson,
    BannedWords,
    Beams,
    Device,
    Inputs,
    MaxCharacters,
    MaxWords,
    NumCaptions,
    OutputTable,
    Overwrite,
    Precision,
    Prefix,
    ResumeBatchJob,
    Split,
    UseRay,
    add_reading_options,
)
from cutline.cli.output import print_job_result, print_row, remove_control_characters
from cutline.inference.review_reasons import format_reasons
from cutline.utils.progress import logger

if TYPE_CHECKING:
    from cutline.inference.caption import CaptionRow


@add_reading_options
def caption(
    inputs: Inputs,
    model: Annotated[
        str | None,
        Option(
            "--model",
            "-m",
            help="A model directory, a hub ID, or a model of the --endpoint. "
            "By default, a pretrained model.",
        ),
    ] = None,
    output: OutputTable = None,
    split: Split = None,
    columns: Annotated[
        list[str] | None,
        Option(
            "--column",
            metavar="NAME=VALUE",
            help="A column's value, for the images that have none.",
        ),
    ] = None,
    prompt: Annotated[
        str | None,
        Option(help="The prompt for a pretrained model or an endpoint. {NAME} inserts a column."),
    ] = None,
    max_tokens: Annotated[
        int | None,
        Option(help="The maximum number of new tokens. By default 128, or 512 from an endpoint."),
    ] = None,
    num_captions: NumCaptions = 1,
    prefix: Prefix = None,
    banned_words: BannedWords = None,
    max_words: MaxWords = None,
    max_characters: MaxCharacters = None,
    alt_text: Annotated[
        bool,
        Option("--alt-text", help="Shorten each caption to 125 characters, for screen readers."),
    ] = False,
    txt: Annotated[
        bool, Option("--txt", help="Write a .txt file beside each image that has no caption file.")
    ] = False,
    xmp: Annotated[
        bool, Option("--xmp", help="Write an XMP sidecar for each image that has no description.")
    ] = False,
    endpoint: Annotated[
        str | None,
        Option(metavar="URL", help="Send the images to this OpenAI-compatible server."),
    ] = None,
    examples: Annotated[
        str | None,
        Option(
            metavar="DATA",
            help="Show the endpoint captions of this dataset. By default, those of the input.",
        ),
    ] = None,
    num_examples: Annotated[
        int, Option(help="The number of example captions in each request to the endpoint.")
    ] = 5,
    concurrency: Annotated[
        int, Option(help="The maximum number of simultaneous requests to the endpoint.")
    ] = 4,
    beams: Beams = None,
    length_penalty: Annotated[
        float, Option(help="The exponent of length normalization. Higher favours longer captions.")
    ] = 1.0,
    temperature: Annotated[
        float, Option(help="Above 0, sample with this temperature instead of using beam search.")
    ] = 0.0,
    top_k: Annotated[int, Option(help="Sample from this many most probable tokens.")] = 50,
    seed: Annotated[int, Option(help="The random seed for sampling.")] = 0,
    ray: UseRay = False,
    resume: ResumeBatchJob = False,
    overwrite: Overwrite = False,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Caption images with a trained model, a pretrained model or your own server."""
    result = cutline.caption(
        inputs,
        model,
        output=output,
        split=split,
        columns=_parse_columns(columns or []),
        prompt=prompt,
        max_tokens=max_tokens,
        num_captions=num_captions,
        prefix=prefix,
        banned_words=banned_words or (),
        max_words=max_words,
        max_characters=max_characters,
        alt_text=alt_text,
        txt=txt,
        xmp=xmp,
        endpoint=endpoint,
        examples=examples,
        num_examples=num_examples,
        concurrency=concurrency,
        beams=beams,
        length_penalty=length_penalty,
        temperature=temperature,
        top_k=top_k,
        seed=seed,
        ray=ray,
        resume=resume,
        overwrite=overwrite,
        device=device,
        precision=precision,
        reading=reading,
        keep=as_json,
        on_caption=None if output or as_json else _print_caption,
    )
    print_job_result(result, output, as_json)


def _parse_columns(assignments: list[str]) -> dict[str, str]:
    if invalid := [text for text in assignments if "=" not in text]:
        raise cutline.CutlineError(f"--column takes NAME=VALUE, not '{invalid[0]}'.")
    return dict(text.split("=", 1) for text in assignments)


def _print_caption(row: "CaptionRow") -> None:
    """The reasons go to standard error, so that each line of standard output has two fields."""
    print_row(row.file_name, row.caption)
    if row.needs_review:
        message = f"{row.file_name} needs review: {format_reasons(row.review_reasons)}."
        logger.info("%s", remove_control_characters(message))
