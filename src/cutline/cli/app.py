"""The `cutline` entry point: registers the commands, and turns errors into one-line messages."""

import gc
import io
import logging
import os
import sys
from typing import Annotated

import typer

import cutline
from cutline.cli import (
    audit,
    cache,
    caption,
    classify,
    complexity,
    demo,
    embed,
    evaluate,
    export,
    inspect,
    overfit,
    push,
    recipes,
    review,
    score,
    serve,
    train,
    tune,
)
from cutline.cli.output import remove_control_characters
from cutline.cli.spelling import FlagSpellingCommand
from cutline.errors import CutlineError, redact_credentials
from cutline.utils.progress import logger

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    demo.demo,
    audit.audit,
    train.train,
    overfit.overfit,
    tune.tune,
    caption.caption,
    score.score,
    evaluate.evaluate,
    embed.embed,
    inspect.inspect,
    export.export,
    push.push,
    serve.serve,
    review.review,
    recipes.recipes,
    cache.cache,
):
    app.command(cls=FlagSpellingCommand)(command)
for name, description, commands in (
    (
        "complexity",
        "Measure visual complexity, or predict it from captions or images.",
        (complexity.measure, complexity.learn, complexity.predict),
    ),
    (
        "classify",
        "Train, run and stress-test image classifiers.",
        (classify.train, classify.predict, classify.stress),
    ),
):
    app.add_typer(group := typer.Typer(no_args_is_help=True), name=name, help=description)
    for command in commands:
        group.command(cls=FlagSpellingCommand)(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"cutline {cutline.__version__}")
        raise typer.Exit


@app.callback()
def _configure_logging(
    quiet: Annotated[
        bool, typer.Option("--quiet", "-q", help="Hide progress, and log only warnings.")
    ] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Captions in your collection's own language."""
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    if "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0":
        logger.setLevel(logging.ERROR)  # under torchrun, only rank 0 prints
        sys.stdout = io.StringIO()


class _ConsoleHandler(logging.Handler):
    """Writes to standard error without breaking a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(remove_control_characters(record.getMessage()), sys.stderr)


def main() -> None:
    gc.set_threshold(100_000)  # imports and datasets make many objects, and almost no cycles
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    logger.handlers, logger.propagate = [_ConsoleHandler()], False
    try:
        app(prog_name="cutline")
    except CutlineError as error:
        sys.exit(f"Error: {remove_control_characters(str(error))}")
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error.name} is not installed. This command needs the full install.")
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        message = redact_credentials(prefix + (error.strerror or str(error)))
        sys.exit(f"Error: {remove_control_characters(message)}.")
    except MemoryError:
        sys.exit("Error: Out of memory.")
