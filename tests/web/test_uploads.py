import asyncio

import pytest
from fastapi import HTTPException, Request

from cutline.web import uploads


def create_request(chunks, headers):
    messages = iter([*({"body": chunk, "more_body": True} for chunk in chunks), {}])

    async def receive_message():
        await asyncio.sleep(0)
        return {"type": "http.request"} | next(messages)

    encoded_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
    return Request({"type": "http", "headers": encoded_headers}, receive_message)


@pytest.mark.parametrize(
    "headers", [{"content-length": "4000000"}, {"transfer-encoding": "chunked"}]
)
def test_large_uploads_wait_for_the_byte_budget(monkeypatch, headers):
    monkeypatch.setattr(uploads, "MAX_MEGABYTES_IN_FLIGHT", 10)
    receiver, held_sizes = uploads.UploadReceiver(megabytes=5), []

    async def hold_upload(request, release):
        async with receiver.receive_body(request) as body:
            held_sizes.append(body.tell())
            await release.wait()
            raise HTTPException(400)

    async def run_uploads():
        requests = [create_request([bytes(500_000)] * 8, headers) for _ in range(6)]
        requests.append(create_request([b"x"] * 30, {"content-length": "30"}))
        release = asyncio.Event()
        tasks = [asyncio.create_task(hold_upload(request, release)) for request in requests]
        for _ in range(200):
            await asyncio.sleep(0)
        assert sorted(held_sizes) == [30, 4_000_000, 4_000_000]
        release.set()
        await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 30)

    asyncio.run(run_uploads())
    assert held_sizes.count(4_000_000) == 6
