"""The routes for rating, comparing and the quiz."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException
from pydantic import StrictInt

from cutline.reviewing.annotation_queue import get_display_order
from cutline.reviewing.server.requests import CaptionText, RaterRequest, get_item, parse_body
from cutline.reviewing.session import ReviewSession

type _Mode = Literal["rate", "compare", "quiz"]


class _OpenRequest(RaterRequest):
    index: int | None = None
    """None for the next pending question."""
    skipped: frozenset[int] = frozenset()


class _AnswerRequest(RaterRequest):
    index: int
    captions: list[str]
    value: StrictInt | CaptionText


def create_question_router(session: ReviewSession) -> APIRouter:
    router, queue = APIRouter(prefix="/questions/{mode}"), session.queue

    def describe_question(mode: str, index: int, rater: str) -> dict[str, Any]:
        question = get_item(queue.list_questions(mode), index)
        session.questions.images.read_images([question.image])
        answer = queue.get_answers(rater).get(question.id)
        return {
            "index": index,
            "image": question.image.index,
            "captions": answer.captions if answer else get_display_order(question, rater),
            "value": answer.value if answer else None,
        }

    @router.post("/history")
    def list_history(
        mode: _Mode, body: Annotated[RaterRequest, parse_body(RaterRequest)]
    ) -> list[int]:
        return queue.list_answered_indices(mode, body.rater)

    @router.post("/open")
    def open_question(
        mode: _Mode, body: Annotated[_OpenRequest, parse_body(_OpenRequest)]
    ) -> dict[str, Any]:
        index = body.index
        if index is None:
            index = queue.find_next_index(mode, body.rater, body.skipped)
        return {
            "item": None if index is None else describe_question(mode, index, body.rater),
            "left": len(queue.list_pending_indices(mode, body.rater)),
        }

    @router.post("/answer")
    def record_answer(
        mode: _Mode, body: Annotated[_AnswerRequest, parse_body(_AnswerRequest)]
    ) -> None:
        question = get_item(queue.list_questions(mode), body.index)
        try:
            queue.record_answer(question, body.rater, body.captions, body.value)
        except ValueError:
            raise HTTPException(400, "Choose one of the answers on the page.") from None

    return router
