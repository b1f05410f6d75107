"""The routes for the progress of the review, retraining and export."""

from typing import Annotated, Any

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel

from cutline.reviewing.draft_loop import DraftLoop
from cutline.reviewing.server.requests import RaterRequest, parse_body
from cutline.reviewing.session import ReviewSession
from cutline.utils.serialization import serialize


class _ExportRequest(BaseModel):
    include_drafts: bool


def create_loop_router(session: ReviewSession) -> APIRouter:
    router, corrections, exporter = APIRouter(), session.corrections, session.exporter

    def get_draft_loop() -> DraftLoop:
        if session.draft_loop is None:
            raise HTTPException(409, "This review has no drafts to write.")
        return session.draft_loop

    @router.post("/progress")
    def get_progress(body: Annotated[RaterRequest, parse_body(RaterRequest)]) -> dict[str, Any]:
        accepted_count, recent_count = corrections.count_recent_acceptances()
        batch = corrections.find_last_batch(body.rater)
        return {
            "total": len(corrections.entries),
            "left": corrections.count_pending(),
            "acceptance": {"accepted": accepted_count, "of": recent_count},
            "loop": serialize(session.draft_loop.get_status()) if session.draft_loop else None,
            "lastBatch": batch
            and {"id": batch.id, "action": batch.action, "count": len(batch.entries)},
            "export": {
                "directory": str(exporter.directory),
                "includeDrafts": exporter.include_drafts,
            },
        }

    @router.post("/retrain")
    def request_retrain() -> None:
        get_draft_loop().request_retrain()

    @router.post("/resume")
    def resume_drafting() -> None:
        get_draft_loop().resume()

    @router.post("/export")
    def export_dataset(body: Annotated[_ExportRequest, parse_body(_ExportRequest)]) -> Any:
        return serialize(exporter.export_dataset(body.include_drafts))

    return router
