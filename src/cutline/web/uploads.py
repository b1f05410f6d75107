"""Receives request bodies, with a bound on the bytes that all requests hold in memory."""

import asyncio
import contextlib
import io
import math
from collections.abc import AsyncIterator

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message

UPLOAD_TIMEOUT_SECONDS = 60
MAX_MEGABYTES_IN_FLIGHT = 200

_MEGABYTE = 1_000_000


class UploadReceiver:
    """A request reserves its whole size once it has sent 1 MB, and waits unread until that fits.

    So smaller requests never wait, and a client that only sends headers reserves nothing.
    """

    def __init__(self, megabytes: float) -> None:
        self._megabytes = megabytes
        self._free_megabytes = asyncio.Semaphore(MAX_MEGABYTES_IN_FLIGHT)
        self._reservation_lock = asyncio.Lock()  # partial reservations would deadlock

    @contextlib.asynccontextmanager
    async def receive_body(self, request: Request) -> AsyncIterator[io.BytesIO]:
        """The body, or a form's one file. It is freed, with its reservation, on exit."""
        max_bytes, received_bytes = self._megabytes * _MEGABYTE, 0
        expected_bytes = int(request.headers.get("content-length", 0))
        self._check_size(expected_bytes)
        if "transfer-encoding" in request.headers:
            expected_bytes = math.ceil(max_bytes)

        async def receive_message() -> Message:
            nonlocal received_bytes
            message = await request.receive()
            previous_bytes = received_bytes
            received_bytes += len(message.get("body", b""))
            self._check_size(received_bytes)
            if previous_bytes <= _MEGABYTE < received_bytes:
                timeout.reschedule(None)  # waiting for the reservation does not count
                await self._reserve_bytes(expected_bytes, cleanup)
                timeout.reschedule(asyncio.get_running_loop().time() + UPLOAD_TIMEOUT_SECONDS)
            return message

        with contextlib.ExitStack() as cleanup, io.BytesIO() as body:
            try:
                async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS) as timeout:
                    await _copy_body(Request(request.scope, receive_message), body)
            except (TimeoutError, ClientDisconnect):
                raise HTTPException(
                    408, f"The upload did not end within {UPLOAD_TIMEOUT_SECONDS} s."
                ) from None
            yield body

    def _check_size(self, byte_count: int) -> None:
        if byte_count > self._megabytes * _MEGABYTE:
            raise HTTPException(413, f"The limit is {self._megabytes:g} MB.")

    async def _reserve_bytes(self, byte_count: int, cleanup: contextlib.ExitStack) -> None:
        async with self._reservation_lock:
            for _ in range(min(math.ceil(byte_count / _MEGABYTE), MAX_MEGABYTES_IN_FLIGHT)):
                await self._free_megabytes.acquire()
                cleanup.callback(self._free_megabytes.release)


async def _copy_body(request: Request, body: io.BytesIO) -> None:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        async for chunk in request.stream():
            body.write(chunk)
        return
    async with request.form(max_files=1, max_fields=256, max_part_size=65_536) as form:
        request.state.form_fields = [
            item for item in form.multi_items() if isinstance(item[1], str)
        ]
        files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
        if not files:
            raise HTTPException(400, "The form has no file.")
        while chunk := await files[0].read(_MEGABYTE):
            body.write(chunk)
