"""The `recipes` command."""

import tomllib
from typing import Annotated

from typer import Argument

import cutline
from cutline.cli.options import AsJson
from cutline.cli.output import print_json, print_table


def recipes(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="A recipe name or a TOML file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the recipes, or print one with every key explained."""
    if as_json:
        print_json(
            tomllib.loads(cutline.recipe_text(name)) if name else {"recipes": cutline.recipes()}
        )
    elif name:
        print(cutline.recipe_text(name), end="")
    else:
        print_table([list(pair) for pair in cutline.recipes().items()])
