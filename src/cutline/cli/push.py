"""The `push` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import cutline
from cutline.cli.options import AsJson
from cutline.cli.output import print_json, print_row


def push(
    model: Annotated[Path, Argument(metavar="MODEL", help="A model or export directory.")],
    repository: Annotated[
        str, Argument(metavar="OWNER/NAME", help="The repository, with an optional @BRANCH.")
    ],
    public: Annotated[
        bool, Option("--public", help="Upload to a public repository. By default, it is private.")
    ] = False,
    publish_captions: Annotated[
        bool,
        Option(
            "--publish-captions",
            help="Allow a public upload of a model that stores its training captions.",
        ),
    ] = False,
    message: Annotated[str | None, Option(help="The commit message.")] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace files that are not from an earlier push.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Upload a model to the Hugging Face hub."""
    result = cutline.push(
        model,
        repository,
        public=public,
        publish_captions=publish_captions,
        message=message,
        overwrite=overwrite,
    )
    if as_json:
        return print_json(result)
    visibility = "private" if result.private else "public"
    print_row(f"Uploaded {result.bytes / 1e6:,.1f} MB to {result.url} ({visibility}).")
    print_row(f"Load this version with: -m {result.repository}@{result.revision}")
