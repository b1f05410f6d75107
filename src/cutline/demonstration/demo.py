"""`cutline.demo`: audit, train, caption, score and inspect a synthetic deck of cards."""

from dataclasses import dataclass
from pathlib import Path

import cutline
from cutline.data.dataset import StrPath
from cutline.data.synthetic import write_deck
from cutline.evaluation.results import Scores
from cutline.inference.caption import CaptionRow
from cutline.reporting.html import encode_thumbnail, render_template
from cutline.utils.atomic_io import atomic_write_directory, check_output_directory
from cutline.utils.input_guard import guard_inputs
from cutline.utils.progress import logger

_CARD_COUNT, _UNSEEN_COUNT, _BLANK_COUNT, _DUPLICATE_COUNT = 320, 24, 5, 6
_EXAMPLE_COUNT = 4
_INDEX_PAGE = "index.html"


@dataclass(frozen=True)
class DemoResult:
    """The result of `demo`."""

    folder: Path
    """The output directory."""
    page: Path
    """The HTML page that links to every report."""
    found: dict[str, int]
    """The number of audit findings of each kind."""
    captions: list[CaptionRow]
    """The captions of the unseen cards, whose names are not in the training data."""
    exactly_right: int
    """The number of those captions that equal their reference."""
    scores: Scores
    """The metrics of those captions."""


@guard_inputs()
def demo(
    output: StrPath = "cutline-demo", *, overwrite: bool = False, device: str = "auto"
) -> DemoResult:
    """Generate a deck of cards, audit it, train on it, score unseen cards and inspect the model.

    Args:
        output: The directory to create, for the data, the model and the reports.
        overwrite: Whether to replace an existing `output`.
        device: The device to run on: "auto", "cpu", "cuda" or "mps".

    Returns:
        The audit's counts, and the captions and scores of the unseen cards.

    Raises:
        CutlineError: `output` exists, or the default encoder cannot be downloaded.
    """
    output = Path(output)
    check_output_directory(output, overwrite)
    with atomic_write_directory(output, overwrite) as directory:
        deck, unseen, cleaned, model, predictions = (
            directory / name for name in ("deck", "unseen", "audit", "model", "captions.jsonl")
        )
        logger.info("Generating a deck of %d cards.", _CARD_COUNT)
        deck_cards = write_deck(
            deck,
            _CARD_COUNT,
            blank_count=_BLANK_COUNT,
            duplicate_count=_DUPLICATE_COUNT,
            named_captions=True,
        )
        deck_names = {card.name for card in deck_cards}
        cards = write_deck(
            unseen, _UNSEEN_COUNT, seed=1, named_captions=True, excluded_names=deck_names
        )
        finding_counts = cutline.audit(deck, cleaned, device=device).counts
        cutline.train(cleaned, model, device=device)
        rows = cutline.caption(unseen, model, output=predictions, device=device).captions
        scores = cutline.score(
            predictions,
            unseen,
            facts=["name", "hp", "type", "style", "body", "scene"],
            model=model,
            report=directory / "scores.html",
        )
        inspection = cutline.inspect(
            cleaned, directory / "inspect", model=model, by=["type", "style"], device=device
        )
        exact_count = sum(
            row.caption == card.named_caption for row, card in zip(rows, cards, strict=True)
        )
        result = DemoResult(output, output / _INDEX_PAGE, finding_counts, rows, exact_count, scores)
        page = render_template(
            "demo.html",
            result=result,
            card_count=_CARD_COUNT,
            inspection_summary=inspection.summary[:2],
            examples=[
                (encode_thumbnail(unseen / row.file_name, 240), row.caption)
                for row in rows[:_EXAMPLE_COUNT]
            ],
        )
        (directory / _INDEX_PAGE).write_text(page, "utf-8")
    return result
