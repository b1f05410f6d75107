"""The `demo` command."""

from pathlib import Path

import cutline
from cutline.cli.options import AsJson, Device, OutputDirectory, Overwrite
from cutline.cli.output import print_json, print_row
from cutline.cli.score import print_scores


def demo(
    output: OutputDirectory = Path("cutline-demo"),
    overwrite: Overwrite = False,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Generate a synthetic deck of cards, then audit, train, evaluate and inspect."""
    result = cutline.demo(output, overwrite=overwrite, device=device)
    if as_json:
        return print_json(result)
    for row in result.captions:
        print_row(row.file_name, row.caption)
    print()
    print_scores(result.scores)
    findings = ", ".join(f"{count} {kind}" for kind, count in result.found.items())
    print(f"\nThe audit found: {findings}.")
    print(f"Exact matches on held-out cards: {result.exactly_right} of {len(result.captions)}.")
    print_row(f"Open {result.page} for the reports.")
