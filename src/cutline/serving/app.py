"""The HTTP application of a captioning model."""

import asyncio
import contextlib
import io
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import prometheus_client as prometheus
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException as StarletteHTTPException

from cutline.data.images import read_pixel_count
from cutline.errors import CutlineError, PictureError
from cutline.inference.generation import GenerationConfig
from cutline.inference.model import Caption, ImageWithColumns, Model
from cutline.inference.prompt_template import map_groups
from cutline.reporting.html import render_template
from cutline.serving.batching import Batcher
from cutline.serving.request_options import QUERY_PARAMETERS, RequestOptions, parse_request_options
from cutline.utils.version import __version__
from cutline.web.guards import create_access_check
from cutline.web.uploads import UploadReceiver

_FILE_SCHEMA = {"type": "string", "format": "binary"}
_REQUEST_BODY_SCHEMA = {
    "required": True,
    "content": {
        "image/*": {"schema": _FILE_SCHEMA},
        "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _FILE_SCHEMA}}},
    },
}
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    400: {"description": "Not a readable image, a missing column or an invalid option"},
    401: {"description": "A missing or wrong API key"},
    413: {"description": "Too many bytes or pixels"},
    503: {"description": "The queue is full. Try again."},
}


class Answer(BaseModel):
    generated_text: str
    confidence: float
    truncated: bool
    needs_review: bool
    review_reasons: list[str]
    error_probability: float | None


class ModelInfo(BaseModel):
    input_columns: list[str]
    checked_columns: list[str]
    caption_column: str | None


class _Metrics:
    def __init__(self) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        common_options: dict[str, Any] = {"namespace": "cutline", "registry": registry}
        self.responses = prometheus.Counter(
            "answers", "Responses by status", ["status"], **common_options
        )
        self.latency = prometheus.Histogram(
            "caption_seconds", "Latency of captions", **common_options
        )
        self.queue = prometheus.Gauge(
            "queue", "Requests uploading, waiting or running", **common_options
        )
        self.batch_sizes = prometheus.Histogram(
            "batch_pictures", "Images in a batch", buckets=(1, 2, 4, 8, 16), **common_options
        )


def create_app(
    model: Model,
    config: GenerationConfig,
    *,
    api_key: str | None,
    max_requests: int,
    max_megabytes: float,
    max_megapixels: float,
) -> FastAPI:
    metrics, request_slots = _Metrics(), asyncio.Semaphore(max_requests)

    def caption_batch(
        requests: Sequence[tuple[bytes, RequestOptions]], thread_count: int
    ) -> list[Caption | PictureError]:
        def caption_group(indices: list[int]) -> list[Caption | PictureError]:
            metrics.batch_sizes.observe(len(indices))
            group = [requests[index] for index in indices]
            inputs = [ImageWithColumns(image, options.columns) for image, options in group]
            return model.caption_batch(inputs, group[0][1].config, thread_count)

        return map_groups([options.config for _, options in requests], caption_group)

    batcher, uploads = Batcher(caption_batch), UploadReceiver(max_megabytes)

    async def caption_body(body: io.BytesIO, options: RequestOptions) -> Caption:
        """No local variable holds the bytes, because a traceback would keep them in memory."""
        if await asyncio.to_thread(read_pixel_count, body) > max_megapixels * 1e6:
            raise HTTPException(413, f"The limit is {max_megapixels:g} megapixels.")
        try:
            return await asyncio.wrap_future(batcher.submit((body.getvalue(), options)))
        except PictureError as error:
            raise HTTPException(400, f"Cannot read the image: {error.reason}.") from None

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        batcher.close()

    protected = [Depends(create_access_check(api_key))]

    # FastAPI's documentation pages are disabled because they load scripts from the internet.
    # A route's `name` is part of its OpenAPI operation id, so it must not change.
    app = FastAPI(
        title="Cutline",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        lifespan=lifespan,
    )

    @app.exception_handler(StarletteHTTPException)
    async def handle_http_error(_: Request, error: StarletteHTTPException) -> Response:
        metrics.responses.labels(error.status_code).inc()
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    @app.post("/", include_in_schema=False, dependencies=protected)
    @app.post(
        "/caption",
        dependencies=protected,
        openapi_extra={"requestBody": _REQUEST_BODY_SCHEMA, "parameters": QUERY_PARAMETERS},
        responses=_ERROR_RESPONSES,
        name="caption",
    )
    async def caption_image(request: Request) -> list[Answer]:
        """Caption one image. Each parameter, and each column, may also be a form field."""
        if request.headers.get("content-type", "").lower().startswith("application/json"):
            raise HTTPException(415, "Send the image's bytes, or a multipart form with one file.")
        if request_slots.locked():
            raise HTTPException(503, "The queue is full. Try again.", {"Retry-After": "1"})
        start_time = time.perf_counter()
        async with request_slots:
            with metrics.queue.track_inprogress():
                async with uploads.receive_body(request) as body:
                    form_fields = getattr(request.state, "form_fields", ())
                    fields = [*request.query_params.multi_items(), *form_fields]
                    try:
                        options = parse_request_options(fields, model, config)
                    except CutlineError as error:
                        raise HTTPException(400, str(error)) from None
                    best = await caption_body(body, options)
        best = model.finalize_caption(best, options.config, options.columns)
        metrics.responses.labels(200).inc()
        metrics.latency.observe(time.perf_counter() - start_time)
        return [
            Answer(
                generated_text=caption,
                confidence=round(caption.confidence, 4),
                truncated=caption.truncated,
                needs_review=caption.needs_review,
                review_reasons=list(caption.review_reasons),
                error_probability=caption.error_probability and round(caption.error_probability, 4),
            )
            for caption in (best, *best.alternatives)
        ]

    @app.get("/info", dependencies=protected, name="info")
    async def get_model_info() -> ModelInfo:
        """The columns that a request must give, and those that it may."""
        return ModelInfo(
            input_columns=list(model.input_columns),
            checked_columns=list(model.checked_columns),
            caption_column=model.caption_column,
        )

    @app.get("/health", name="health")
    async def get_health() -> dict[str, str]:
        """The port opens only after the model is warmed up."""
        return {"status": "ok"}

    @app.get("/metrics", dependencies=protected, response_class=Response, name="measured")
    async def get_metrics() -> Response:
        """Metrics in the Prometheus text format."""
        return Response(
            prometheus.generate_latest(metrics.registry), 200, None, prometheus.CONTENT_TYPE_LATEST
        )

    @app.get("/", include_in_schema=False)
    async def get_page() -> HTMLResponse:
        return HTMLResponse(
            render_template("drop.html", needs_key=bool(api_key)), 200, {"X-Frame-Options": "DENY"}
        )

    return app
