"""What the routes share: request bodies, and the lookup of an item by its index."""

from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request
from pydantic import BaseModel, Field, StringConstraints

from cutline.data.loading import MAX_CAPTION_LENGTH
from cutline.web.uploads import UploadReceiver

OUTDATED_PAGE_MESSAGE = "This page is out of date. Reload it: your unsaved text is kept."
MAX_REQUEST_MEGABYTES = 2

CaptionText = Annotated[str, Field(max_length=MAX_CAPTION_LENGTH)]
RaterName = Annotated[
    str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1, max_length=80)
]


class RaterRequest(BaseModel):
    rater: RaterName


def parse_body(model: type[BaseModel]) -> Any:
    """Return a FastAPI dependency that parses a body of bounded size as `model`."""

    async def receive_model(request: Request) -> BaseModel:
        uploads: UploadReceiver = request.app.state.uploads
        try:
            async with uploads.receive_body(request) as body:
                return model.model_validate_json(body.getvalue())
        except ValueError:
            raise HTTPException(
                400, "That could not be saved. Check your name, and that the text is not too long."
            ) from None

    return Depends(receive_model)


def get_item[T](items: Sequence[T], index: int) -> T:
    if not 0 <= index < len(items):
        raise HTTPException(404, OUTDATED_PAGE_MESSAGE)
    return items[index]
