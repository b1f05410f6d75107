"""An OpenAI-compatible server on the loopback interface, which records its requests."""

import base64
import contextlib
import io
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

TOKEN_LOG_PROBABILITIES = (-0.5, -1.5)


@dataclass
class Request:
    path: str
    headers: dict
    body: dict | None

    def get_part(self, part_type):
        (message,) = self.body["messages"]
        (part,) = (part[part_type] for part in message["content"] if part["type"] == part_type)
        return part

    @property
    def image(self):
        encoded = self.get_part("image_url")["url"].removeprefix("data:image/jpeg;base64,")
        return Image.open(io.BytesIO(base64.b64decode(encoded, validate=True)))

    @property
    def examples(self):
        return [line[2:] for line in self.get_part("text").splitlines() if line.startswith("- ")]


def create_completion(text, finish_reason="stop", log_probabilities=TOKEN_LOG_PROBABILITIES):
    tokens = [{"token": "a", "logprob": value, "top_logprobs": []} for value in log_probabilities]
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text},
        "logprobs": {"content": tokens} if tokens else None,
        "finish_reason": finish_reason,
    }
    return 200, {"object": "chat.completion", "choices": [choice]}


def describe_image(request):
    return create_completion(f"An image of width {request.image.width}")


class MockEndpoint(ThreadingHTTPServer):
    """`respond` maps a completion request to a status, a body and optional headers.

    If it returns None, the connection is closed. If `models` is None, their route returns 404.
    """

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.models, self.respond = [], ["vision-model"], describe_image

    @property
    def completion_requests(self):
        return [request for request in self.requests if request.body]

    def route_request(self, request):
        self.requests.append(request)
        path = request.path.partition("?")[0]
        if path == "/v1/chat/completions":
            return self.respond(request)
        if path == "/v1/models" and self.models is not None:
            return 200, {"object": "list", "data": [{"id": name} for name in self.models] or None}
        return 404, b"404 page not found"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.path, dict(self.headers), json.loads(content) if content else None)
        if (response := self.server.route_request(request)) is None:
            return
        status, body, *headers = response
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in dict(*headers, **{"Content-Length": len(content)}).items():
            self.send_header(name, value)
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def start_mock_endpoint(port=0):
    with MockEndpoint(port) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
