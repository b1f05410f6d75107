"""Access control for HTTP requests: the API key, and cross-site and DNS rebinding checks."""

import hmac
from collections.abc import Awaitable, Callable

from fastapi import HTTPException, Request

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


def create_access_check(api_key: str | None) -> Callable[[Request], Awaitable[None]]:
    """A FastAPI dependency that requires `api_key`, or without one a loopback `Host` header.

    The `Host` check blocks DNS rebinding. A cross-site POST is rejected in both cases.
    """

    async def check_access(request: Request) -> None:
        if not api_key and request.url.hostname not in _LOOPBACK_NAMES:
            raise HTTPException(403, "Without an API key, the Host header must be localhost.")
        if request.method == "POST" and not _is_same_origin(request):
            raise HTTPException(403, "Cross-site POST requests are not allowed.")
        if api_key and not _has_bearer_token(request, api_key):
            raise HTTPException(
                401,
                "Send the API key as 'Authorization: Bearer KEY'.",
                {"WWW-Authenticate": "Bearer"},
            )

    return check_access


def _is_same_origin(request: Request) -> bool:
    if fetch_site := request.headers.get("sec-fetch-site"):
        return fetch_site == "same-origin"
    return request.headers.get("origin") in (None, f"http://{request.url.netloc}")


def _has_bearer_token(request: Request, api_key: str) -> bool:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(
        token.encode("latin-1"), api_key.encode()
    )
