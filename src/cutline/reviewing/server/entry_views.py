"""A `CaptionEntry` as the page receives it."""

from typing import Any

from cutline.errors import redact_credentials
from cutline.inference.review_reasons import describe_reason
from cutline.reviewing.corrections import CorrectionSet
from cutline.reviewing.entries import CaptionEntry
from cutline.reviewing.search import get_status, is_user_column
from cutline.utils.hashing import hash_value

_MAX_COLUMNS, _MAX_VALUE_LENGTH = 30, 300


def describe_card(entry: CaptionEntry) -> dict[str, Any]:
    return {
        "index": entry.index,
        "image": entry.image.index,
        "name": entry.image.sample.name,
        "text": entry.text,
        "status": get_status(entry),
        "isReference": entry.reference is not None,
        "reasons": [] if entry.is_reviewed else list(map(describe_reason, entry.review_reasons)),
    }


def describe_entry(entry: CaptionEntry, corrections: CorrectionSet) -> dict[str, Any]:
    sample, card = entry.image.sample, describe_card(entry)
    columns = [
        (name, redact_credentials(value)[:_MAX_VALUE_LENGTH])
        for name, value in sample.columns.items()
        if value and is_user_column(name)
    ]
    drafts = dict.fromkeys([entry.proposal, *(draft.caption for draft in reversed(entry.drafts))])
    return card | {
        "key": hash_value([sample.name, entry.image.content_hash, entry.reference]),
        # An unreviewed entry's text is read once, as a draft may arrive between two reads.
        "proposal": card["text"] if card["status"] == "unreviewed" else entry.proposal,
        "reviewer": entry.history[-1].rater if entry.is_reviewed else None,
        "awaitsDraft": entry.needs_draft(0) and not entry.history,
        "otherDrafts": [text for text in drafts if text not in ("", card["text"])],
        "otherCaptions": [
            text for text, _ in corrections.list_captions(entry.image, excluded=entry)
        ],
        "columns": columns[:_MAX_COLUMNS],
    }
