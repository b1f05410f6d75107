"""The routes of the grid: search, accepting many captions, find and replace, and undo."""

import functools
import uuid
from collections import deque
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from cutline.reviewing.corrections import Change
from cutline.reviewing.search import (
    CaptionFilter,
    Replacement,
    is_user_column,
    list_frequent_values,
)
from cutline.reviewing.server.entry_views import describe_card
from cutline.reviewing.server.requests import CaptionText, RaterRequest, get_item, parse_body
from cutline.reviewing.session import ReviewSession

_PAGE_SIZE, _PREVIEW_SIZE, _MAX_STORED_PREVIEWS = 48, 100, 8


class _SearchRequest(BaseModel):
    filter: CaptionFilter = CaptionFilter()
    page: Annotated[int, Field(ge=0)] = 0


class _ColumnRequest(BaseModel):
    column: str = ""


class _AcceptRequest(RaterRequest):
    shown: dict[int, CaptionText]
    """The text on the page, by entry index."""


class _PreviewRequest(BaseModel):
    filter: CaptionFilter = CaptionFilter()
    replacement: Replacement


class _IdRequest(RaterRequest):
    id: str


def create_grid_router(session: ReviewSession) -> APIRouter:
    router, corrections = APIRouter(prefix="/grid"), session.corrections
    dataset = corrections.images.dataset
    # A replacement applies the changes that its preview showed, whatever was drafted since.
    previews: deque[tuple[str, list[Change]]] = deque(maxlen=_MAX_STORED_PREVIEWS)

    @functools.cache
    def list_column_names() -> list[str]:
        return list(filter(is_user_column, dataset.columns))

    @router.post("/columns")
    def list_columns(body: Annotated[_ColumnRequest, parse_body(_ColumnRequest)]) -> dict[str, Any]:
        values = list_frequent_values(dataset, body.column) if body.column else []
        return {"columns": list_column_names(), "values": values}

    @router.post("/search")
    def search_entries(
        body: Annotated[_SearchRequest, parse_body(_SearchRequest)],
    ) -> dict[str, Any]:
        entries = body.filter.select_entries(corrections.entries)
        page_count = max(1, -(-len(entries) // _PAGE_SIZE))
        start = (page := min(body.page, page_count - 1)) * _PAGE_SIZE
        cards = list(map(describe_card, entries[start : start + _PAGE_SIZE]))
        return {"count": len(entries), "page": page, "pageCount": page_count, "cards": cards}

    @router.post("/accept")
    def accept_captions(body: Annotated[_AcceptRequest, parse_body(_AcceptRequest)]) -> int:
        shown = {get_item(corrections.entries, index): text for index, text in body.shown.items()}
        return corrections.accept_captions(shown, body.rater)

    @router.post("/preview")
    def preview_replacement(
        body: Annotated[_PreviewRequest, parse_body(_PreviewRequest)],
    ) -> dict[str, Any]:
        changes = body.replacement.plan_changes(body.filter.select_entries(corrections.entries))
        previews.append((preview_id := uuid.uuid4().hex, changes))
        examples = [
            {"name": change.entry.image.sample.name, "parts": body.replacement.split(change.before)}
            for change in changes[:_PREVIEW_SIZE]
        ]
        return {"id": preview_id, "count": len(changes), "examples": examples}

    @router.post("/replace")
    def apply_replacement(body: Annotated[_IdRequest, parse_body(_IdRequest)]) -> int:
        if (changes := dict(previews).get(body.id)) is None:
            raise HTTPException(410, "That preview was out of date, so nothing changed. Try again.")
        return corrections.apply_changes(changes, body.rater)

    @router.post("/undo")
    def undo_batch(body: Annotated[_IdRequest, parse_body(_IdRequest)]) -> None:
        corrections.undo_batch(body.id, body.rater)
        if session.draft_loop:
            session.draft_loop.wake()

    return router
