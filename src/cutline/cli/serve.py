"""The `serve` command."""

from typing import Annotated

from typer import Option

import cutline
from cutline.cli.options import (
    BannedWords,
    Beams,
    Device,
    MaxCharacters,
    MaxWords,
    Precision,
    Prefix,
)


def serve(
    model: Annotated[str, Option("--model", "-m", help="A model directory.")],
    host: Annotated[
        str, Option(help="The address to bind. 0.0.0.0 admits other machines, and needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(help="The port; 0 selects a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="CUTLINE_API_KEY", help="The key that clients must send.")
    ] = None,
    queue: Annotated[int, Option(help="The maximum number of concurrent requests.")] = 64,
    megabytes: Annotated[float, Option(help="The maximum size of an upload, in megabytes.")] = 50,
    megapixels: Annotated[float, Option(help="The maximum size of an image, in megapixels.")] = 110,
    beams: Beams = None,
    prefix: Prefix = None,
    banned_words: BannedWords = None,
    max_words: MaxWords = None,
    max_characters: MaxCharacters = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Caption images over HTTP."""
    cutline.serve(
        model,
        host=host,
        port=port,
        api_key=api_key,
        queue=queue,
        megabytes=megabytes,
        megapixels=megapixels,
        beams=beams,
        prefix=prefix,
        banned_words=banned_words or (),
        max_words=max_words,
        max_characters=max_characters,
        device=device,
        precision=precision,
    )
