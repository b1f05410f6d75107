"""The routes for correcting one caption at a time."""

from typing import Annotated, Any

from fastapi import APIRouter, HTTPException
from fastapi.responses import JSONResponse
from pydantic import Field

from cutline.reviewing.corrections import ConflictError
from cutline.reviewing.server.entry_views import describe_entry
from cutline.reviewing.server.requests import CaptionText, RaterRequest, get_item, parse_body
from cutline.reviewing.session import ReviewSession


class _OpenRequest(RaterRequest):
    client: Annotated[str, Field(max_length=64)]
    index: int | None = None
    """None for the next pending entry."""
    skipped: frozenset[int] = frozenset()


class _SaveRequest(RaterRequest):
    index: int
    proposal: CaptionText
    previous_text: CaptionText
    text: CaptionText


def create_correction_router(session: ReviewSession) -> APIRouter:
    router = APIRouter(prefix="/corrections")
    corrections, leases = session.corrections, session.leases

    @router.post("/history")
    def list_history(body: Annotated[RaterRequest, parse_body(RaterRequest)]) -> list[int]:
        return [entry.index for entry in corrections.list_answered(body.rater)]

    @router.post("/open")
    def open_entry(body: Annotated[_OpenRequest, parse_body(_OpenRequest)]) -> dict[str, Any]:
        """Opening the same entry again renews its lease."""
        if body.index is None:
            entry = leases.lease_next_entry(body.client, body.rater, body.skipped)
        else:
            entry = get_item(corrections.entries, body.index)
            corrections.select_readable([entry])
            leases.acquire_lease(entry, body.client, body.rater)
        held = {lease.entry.index: lease.rater for lease in leases.list_leases(body.client)}
        return {
            "item": describe_entry(entry, corrections) if entry else None,
            "left": corrections.count_pending(),
            "held": [{"index": index, "rater": rater} for index, rater in held.items()],
        }

    @router.post("/save")
    def save_caption(body: Annotated[_SaveRequest, parse_body(_SaveRequest)]) -> JSONResponse:
        entry = get_item(corrections.entries, body.index)
        if not body.text.strip():
            raise HTTPException(400, "Write a caption first, or skip this image.")
        try:
            corrections.save_caption(
                entry, body.rater, body.proposal, body.text, body.previous_text
            )
        except ConflictError:
            message = (
                f"While you had it open, {entry.history[-1].rater} changed this caption to "
                f"“{entry.text}”. Save again to replace it with yours."
            )
            return JSONResponse({"detail": message, "currentText": entry.text}, 409)
        if session.draft_loop:
            session.draft_loop.wake()
        return JSONResponse(None)

    return router
