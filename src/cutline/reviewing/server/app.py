"""The HTTP application of the review page."""

from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse

from cutline.data.images import encode_jpeg_thumbnail
from cutline.data.loading import MAX_CAPTION_LENGTH
from cutline.errors import CutlineError, PictureError
from cutline.reporting.html import render_template
from cutline.reviewing.server.correction_routes import create_correction_router
from cutline.reviewing.server.grid_routes import create_grid_router
from cutline.reviewing.server.loop_routes import create_loop_router
from cutline.reviewing.server.question_routes import create_question_router
from cutline.reviewing.server.requests import (
    MAX_REQUEST_MEGABYTES,
    OUTDATED_PAGE_MESSAGE,
    get_item,
)
from cutline.reviewing.session import ReviewSession
from cutline.web.guards import create_access_check
from cutline.web.uploads import UploadReceiver

_STATIC_DIRECTORY = Path(__file__).parents[1] / "static"
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}
_IMAGE_SIZES = {"large": 1400, "small": 360}


def create_app(session: ReviewSession, api_key: str | None) -> FastAPI:
    """Without `api_key`, only requests addressed to a loopback name are accepted."""
    app, questions = FastAPI(openapi_url=None), session.questions
    app.state.uploads = UploadReceiver(MAX_REQUEST_MEGABYTES)
    static_files = {path.name: path for path in _STATIC_DIRECTORY.iterdir()}

    async def check_fingerprint(x_review: Annotated[str, Header()] = "") -> None:
        """A page from an earlier review on this port would address other images by its indices."""
        if x_review != questions.fingerprint:
            raise HTTPException(412, OUTDATED_PAGE_MESSAGE)

    api = APIRouter(
        prefix="/api",
        dependencies=[Depends(create_access_check(api_key)), Depends(check_fingerprint)],
    )

    @app.get("/")
    def get_page() -> HTMLResponse:
        page = render_template(
            "review.html",
            modes=questions.modes,
            fingerprint=questions.fingerprint,
            max_caption_length=MAX_CAPTION_LENGTH,
        )
        return HTMLResponse(page, headers={"X-Frame-Options": "DENY", "Cache-Control": "no-store"})

    @app.get("/static/{name}")
    async def get_static_file(name: str) -> Response:
        if not (path := static_files.get(name)):
            raise HTTPException(404)
        return Response(path.read_bytes(), media_type=_MEDIA_TYPES.get(path.suffix))

    @api.get("/images/{index}/{size}")
    def get_image(index: int, size: Literal["large", "small"]) -> Response:
        image = get_item(questions.images.items, index)
        questions.images.read_images([image])
        content = encode_jpeg_thumbnail(image.sample.path, _IMAGE_SIZES[size], quality=88)
        return Response(content, media_type="image/jpeg")

    app.add_exception_handler(CutlineError, _explain_error)
    app.add_exception_handler(OSError, _explain_error)
    for create_router in (
        create_question_router,
        create_correction_router,
        create_grid_router,
        create_loop_router,
    ):
        api.include_router(create_router(session))
    app.include_router(api)
    return app


def _explain_error(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, OSError):
        message = f"That was not saved: {error.strerror or error}. Fix that, and try again."
        return JSONResponse({"detail": message}, 507)
    if isinstance(error, PictureError):
        return JSONResponse({"detail": f"This image cannot be opened: {error.reason}."}, 422)
    return JSONResponse({"detail": str(error)}, 422)
