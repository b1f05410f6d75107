"""A client for the chat completions API of an OpenAI-compatible server."""

import contextlib
import itertools
import os
import random
import re
import textwrap
import threading
from collections.abc import Mapping
from typing import Any

import urllib3
from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError
from urllib3.exceptions import HTTPError, InvalidHeader, LocationParseError, SSLError
from urllib3.util import Url, parse_url

from cutline.errors import CutlineError, format_truncated_list
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import format_duration, logger

API_KEY_VARIABLE = "CUTLINE_ENDPOINT_API_KEY"

MAX_RETRIES = 5
BACKOFF_SECONDS = 0.5
"""The delay before the first retry. It doubles for each further one."""
MAX_RETRY_AFTER_SECONDS = 120
MAX_RESPONSE_BYTES = 16_000_000
TIMEOUT = urllib3.Timeout(connect=10, read=600)  # a server on a CPU may queue for minutes

_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
# llama.cpp and Ollama report some invalid inputs with status 500.
_REJECTION_STATUSES = (400, 413, 415, 422, 500)
_OPTIONAL_FIELDS = ("logprobs", "top_k", "seed", "n")
_MAX_ERROR_LENGTH = 300


class RejectedRequestError(CutlineError):
    """A failure that the content of one request may have caused."""


class TokenLogProbability(BaseModel):
    logprob: float | None = None


class Completion(BaseModel):
    """One choice of a response."""

    content: str | None = Field(None, validation_alias=AliasPath("message", "content"))
    finish_reason: str | None = None
    tokens: list[TokenLogProbability] | None = Field(
        None, validation_alias=AliasPath("logprobs", "content")
    )


class _CompletionResponse(BaseModel):
    choices: list[Completion] = Field(min_length=1)


class _ListedModel(BaseModel):
    id: str


class _ModelsResponse(BaseModel):
    data: list[_ListedModel] | None  # Ollama returns null if it has no models


class _ErrorResponse(BaseModel):
    message: str = Field(
        validation_alias=AliasChoices(AliasPath("error", "message"), "message", "detail", "error")
    )


class EndpointClient:
    """Thread-safe. It connects only to the endpoint's host: it uses no proxy and no redirect."""

    def __init__(self, endpoint: str, max_connections: int) -> None:
        self._base_url = parse_endpoint(endpoint)
        self.url = self._base_url._replace(query=None).url
        """For messages. The query is omitted, because it may hold a secret."""
        self._api_key = _read_api_key()
        headers = {"User-Agent": "cutline"}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        self._pools = urllib3.PoolManager(
            headers=headers, maxsize=max_connections, timeout=TIMEOUT, retries=False
        )
        self._unsupported_fields: frozenset[str] = frozenset()

    def find_default_model(self) -> str | None:
        """Return the server's only model, or None if the server has no route that lists them."""
        status, content = self._send_request("models", None, threading.Event(), MAX_RETRIES)
        if status in (404, 405, 501):
            return None
        models = self._parse_response(_ModelsResponse, "models", status, content).data or []
        if len(models) == 1:
            return models[0].id
        names = format_truncated_list([model.id for model in models], 20)
        raise CutlineError(
            f"{self.url} has {len(models)} models{names and f' ({names})'}. "
            f"Name one with {format_parameter('model')}."
        )

    def create_completions(
        self, body: Mapping[str, Any], cancelled: threading.Event, max_retries: int = MAX_RETRIES
    ) -> list[Completion]:
        """Post `body`. An optional field that the server rejects by name is no longer sent."""
        route = "chat/completions"
        while True:
            body = {key: body[key] for key in body if key not in self._unsupported_fields}
            status, content = self._send_request(route, body, cancelled, max_retries)
            message = self._format_error(content) if status in (400, 422) else ""
            words = re.findall(r"\w+", message)
            rejected = {
                name
                for name in body.keys() & _OPTIONAL_FIELDS
                if name in (words if name == "n" else message)
            }
            if not rejected:
                return self._parse_response(_CompletionResponse, route, status, content).choices
            self._unsupported_fields |= rejected

    def _send_request(
        self,
        route: str,
        body: Mapping[str, Any] | None,
        cancelled: threading.Event,
        max_retries: int,
    ) -> tuple[int, bytes]:
        """Return the last status and content. `urllib3.Retry` cannot be cancelled in its delay."""
        url = self._base_url._replace(path=f"{self._base_url.path}/{route}").url
        for retry_count in itertools.count():
            delay = BACKOFF_SECONDS * 2**retry_count * random.uniform(1, 1.25)
            try:
                with self._pools.request(
                    "POST" if body else "GET", url, json=body, redirect=False, preload_content=False
                ) as response:
                    content = response.read(MAX_RESPONSE_BYTES + 1)
            except HTTPError as error:
                reason = getattr(error.__cause__, "strerror", None) or error.__cause__ or error
                cause = f"The request to {self.url} failed ({reason})"
                if retry_count == max_retries or isinstance(error, SSLError):
                    raise CutlineError(f"{cause}. Check the URL and the server.") from None
            else:
                if location := response.get_redirect_location():
                    raise CutlineError(
                        f"{self.url} redirects to {self._redact(location)}, and redirects are not "
                        f"followed. If you trust that server, set {format_parameter('endpoint')} "
                        "to it."
                    )
                if retry_count == max_retries or response.status not in _RETRIED_STATUSES:
                    return response.status, content
                cause = f"{self.url} returned status {response.status}"
                delay = max(delay, _parse_retry_after(response.headers.get("Retry-After", "0")))
            if not cancelled.is_set():
                logger.info("%s. Retrying in %s.", cause, format_duration(delay))
            if cancelled.wait(delay):
                break
        raise CutlineError(f"{cause}.")

    def _parse_response[T: BaseModel](
        self, schema: type[T], route: str, status: int, content: bytes
    ) -> T:
        url = f"{self.url}/{route}"
        if len(content) > MAX_RESPONSE_BYTES:
            raise CutlineError(f"{url} returned over {MAX_RESPONSE_BYTES:,} bytes, the limit.")
        if status == 200:
            with contextlib.suppress(ValidationError):
                return schema.model_validate_json(content)
            raise RejectedRequestError(
                f"{url} returned a response that is not in OpenAI's format "
                f"({self._format_error(content)})."
            )
        message = f"{url} returned status {status} ({self._format_error(content)})."
        if status in (401, 403):
            message += f" Set {API_KEY_VARIABLE} to a key that the server accepts."
        elif status == 404:
            message += f" Check {format_parameter('endpoint')} and {format_parameter('model')}."
        raise (RejectedRequestError if status in _REJECTION_STATUSES else CutlineError)(message)

    def _format_error(self, content: bytes) -> str:
        try:
            message = _ErrorResponse.model_validate_json(content).message
        except ValidationError:
            message = content.decode(errors="replace")
        message = self._redact(message)[: 10 * _MAX_ERROR_LENGTH]
        return textwrap.shorten(message, _MAX_ERROR_LENGTH, placeholder=" ...") or "no content"

    def _redact(self, text: str) -> str:
        return text.replace(self._api_key, "***") if self._api_key else text


def parse_endpoint(endpoint: str) -> Url:
    """Return the API's base URL, given that, a server's root or its chat completions route."""
    parameter = format_parameter("endpoint")
    try:
        url = parse_url(endpoint.strip())
    except LocationParseError:
        url = Url()
    if url.scheme not in ("http", "https") or not url.host:
        raise CutlineError(
            f"{parameter} must be an HTTP or HTTPS URL, such as http://localhost:11434/v1."
        )
    if url.auth:
        raise CutlineError(f"{parameter} must not hold credentials. Set {API_KEY_VARIABLE}.")
    path = (url.path or "").rstrip("/")
    return url._replace(
        path=path.removesuffix("/chat/completions") if path else "/v1", fragment=None
    )


def _read_api_key() -> str:
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", api_key):
        raise CutlineError(f"{API_KEY_VARIABLE} must be printable ASCII, without spaces.")
    return api_key


def _parse_retry_after(header: str) -> float:
    """Return the seconds in a Retry-After header, which is a number or a date. 0 if invalid."""
    with contextlib.suppress(InvalidHeader):
        return urllib3.Retry(retry_after_max=MAX_RETRY_AFTER_SECONDS).parse_retry_after(header)
    return 0
