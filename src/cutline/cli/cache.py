"""The `cache` command."""

from typing import Annotated, Literal

from typer import Argument

import cutline
from cutline.cli.options import AsJson
from cutline.cli.output import print_json, print_table


def cache(
    action: Annotated[
        Literal["show", "clear"],
        Argument(help="show prints the cache's size, and clear empties it."),
    ] = "show",
    as_json: AsJson = False,
) -> None:
    """Show or clear the cache. Trained models do not need it."""
    usage = cutline.cache(clear=action == "clear")
    if as_json:
        return print_json(usage)
    print(usage.path)
    sizes = usage.sections | {"total": usage.bytes, "limit": usage.cap_bytes}
    print_table([[name, f"{size / 1e6:>10,.1f} MB"] for name, size in sizes.items()])
