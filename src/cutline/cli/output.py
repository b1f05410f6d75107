"""Prints results to standard output, as JSON, tab-separated rows or aligned tables."""

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cutline.utils.atomic_io import get_report_path
from cutline.utils.progress import logger
from cutline.utils.serialization import serialize

if TYPE_CHECKING:
    from cutline.complexity.results import Estimate
    from cutline.evaluation.statistics import Proportion

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def print_json(result: Any) -> None:
    print(json.dumps(serialize(result), allow_nan=False))


def print_job_result(result: Any, output: Path | None, as_json: bool) -> None:
    """Summarize a batch job. Its rows are already printed, or in `output`."""
    if output or result.skipped:
        destination = f" to {output}" if output else ""
        logger.info("Wrote %d rows%s. Skipped: %d.", result.count, destination, len(result.skipped))
    if as_json:
        print_json(result)


def print_model_paths(output: Path) -> None:
    print_row(f"Model: {output}")
    print_row(f"Report: {get_report_path(output)}")


def format_estimate(estimate: "Proportion | Estimate | None", number_format: str = ".1%") -> str:
    """Format a value with its confidence interval."""
    if estimate is None:
        return "-"
    numbers = (format(number, number_format) for number in (estimate.value, *estimate.interval))
    return "{} ({} to {})".format(*numbers)


def remove_control_characters(text: str) -> str:
    """Replace line breaks and terminal escapes, which captions and file names may contain."""
    return _CONTROL_CHARACTERS.sub(" ", text)


def print_row(*cells: str) -> None:
    line = "\t".join(map(remove_control_characters, cells))
    if sys.stdout.isatty():  # a progress bar may be on the same terminal
        from tqdm import tqdm

        tqdm.write(line)
    else:
        print(line, flush=True)


def print_table(rows: list[list[str]]) -> None:
    rows = [[remove_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
