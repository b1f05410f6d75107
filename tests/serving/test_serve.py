import io
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import InferenceClient
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from support import open_browser_page, run_cli, send_request, start_server

import cutline

AUTH_HEADERS = {"Authorization": "Bearer secret"}


def start_caption_server(model, *options):
    return start_server("serve", "-m", model, "--device", "cpu", *options)


@pytest.fixture(scope="module")
def url(model):
    with start_caption_server(model, "--megabytes", "1", "--megapixels", "2") as (url, _):
        yield url


@pytest.fixture(scope="module")
def expected(model, deck):
    paths = sorted(deck.glob("*.jpg"))[:60]
    return dict(zip(paths, cutline.load(model, device="cpu").caption(paths), strict=True))


def create_blank_png(size):
    Image.new("1", (size, size)).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def start_request(url, length, headers=""):
    """Send the headers of a request, and return the connection for its body."""
    connection = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
    head = f"POST /caption HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {length}\r\n\r\n"
    connection.sendall(head.encode())
    return connection


def get_metrics(url, **options):
    families = text_string_to_metric_families(
        send_request(f"{url}/metrics", "GET", **options).data.decode()
    )
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_every_client_gets_the_same_caption_as_the_library(url, expected):
    path, caption = next(iter(expected.items()))
    for address in (url, f"{url}/caption"):
        assert InferenceClient(address, token="none").image_to_text(path).generated_text == caption
    form = {"note": "x", "file": ("a.jpg", path.read_bytes())}
    [response] = send_request(f"{url}/caption", fields=form).json()
    assert response == {
        "generated_text": caption,
        "confidence": round(caption.confidence, 4),
        "truncated": False,
        "needs_review": caption.needs_review,
        "review_reasons": list(caption.review_reasons),
        "error_probability": pytest.approx(caption.error_probability, abs=1e-3),
    }
    assert send_request(f"{url}/health", "GET").json() == {"status": "ok"}
    assert "/caption" in send_request(f"{url}/openapi.json", "GET").json()["paths"]


def test_concurrent_requests_get_matching_responses_despite_corrupt_images(url, expected):
    bodies = [
        path.read_bytes()[: None if index % 7 else 700] for index, path in enumerate(expected)
    ]
    before = get_metrics(url).get(("cutline_answers_total", "400"), 0)
    with ThreadPoolExecutor(16) as clients:
        responses = list(
            clients.map(lambda body: send_request(f"{url}/caption", body=body), bodies)
        )
    for index, (response, caption) in enumerate(zip(responses, expected.values(), strict=True)):
        assert response.status == (200 if index % 7 else 400)
        if index % 7:
            assert response.json()[0]["confidence"] == pytest.approx(caption.confidence, abs=1e-4)
            assert response.json()[0]["generated_text"] == caption
    assert get_metrics(url)["cutline_answers_total", "400"] == before + 9


def test_invalid_requests_are_rejected(url, expected):
    path, form = next(iter(expected)), {"Content-Type": "multipart/form-data; boundary=x"}
    cases = [
        (400, {"body": b""}),
        (400, {"body": str(path)}),
        (400, {"fields": {"file": str(path)}}),
        (400, {"fields": {"a": ("a.png", b"1"), "b": ("b.png", b"2")}}),
        (400, {"body": b"not a form", "headers": form}),
        (400, {"body": "[" * 20_000 + "]" * 20_000}),
        (415, {"json": {"inputs": f"{url}/health"}}),
        (413, {"body": create_blank_png(1500)}),
        (413, {"body": bytes(1_000_001)}),
        (413, {"body": iter([bytes(500_001)] * 2), "chunked": True}),
        (403, {"body": path.read_bytes(), "headers": {"Origin": "http://other.example"}}),
        (403, {"body": path.read_bytes(), "headers": {"Host": "other.example"}}),
    ]
    responses = [send_request(f"{url}/caption", **options) for _, options in cases]
    assert [response.status for response in responses] == [status for status, _ in cases]
    assert all(response.json()["error"] for response in responses)


def test_api_key_queue_limit_and_graceful_shutdown(model, expected):
    path, caption = next(iter(expected.items()))
    body, auth_line = path.read_bytes(), "Authorization: Bearer secret\r\n"
    with start_caption_server(model, "--api-key", "secret", "--queue", "1") as (url, server):
        for headers in ({}, {"Authorization": "Bearer sécret"}):
            assert send_request(url, body=body, headers=headers).status == 401
        assert (
            send_request(f"{url}/metrics", "GET").status,
            send_request(f"{url}/health", "GET").status,
        ) == (
            401,
            200,
        )

        def wait_for_queue(length):
            while get_metrics(url, headers=AUTH_HEADERS)[("cutline_queue",)] != length:
                time.sleep(0.01)

        with start_request(url, 5, auth_line):
            wait_for_queue(1)
            rejected = send_request(url, body=body, headers=AUTH_HEADERS)
            assert (rejected.status, rejected.headers["Retry-After"]) == (503, "1")
        wait_for_queue(0)  # the disconnected client released its slot
        with start_request(url, len(body), auth_line) as connection:
            wait_for_queue(1)
            server.send_signal(signal.SIGINT)
            connection.sendall(body)
            assert caption.encode() in connection.makefile("rb").read()
        server.wait(40)


def test_port_in_use_is_reported(model, url):
    result = run_cli("serve", "-m", model, "--port", url.rpartition(":")[2])
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "Cannot listen on 127.0.0.1" in result.stderr


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "server.example"])
@pytest.mark.parametrize("api_key", [None, ""])
def test_public_host_requires_an_api_key(tmp_path, host, api_key):
    with pytest.raises(cutline.CutlineError, match="requires an API key"):
        cutline.serve(tmp_path / "missing", host=host, api_key=api_key)


@pytest.mark.parametrize(
    ("host", "api_key"), [("localhost", None), ("::1", None), ("0.0.0.0", "secret")]
)
def test_loopback_host_or_api_key_passes_the_host_check(tmp_path, host, api_key):
    with pytest.raises(cutline.CutlineError, match="missing"):
        cutline.serve(tmp_path / "missing", host=host, api_key=api_key)


@pytest.mark.parametrize(("name", "value"), [("queue", 0), ("megabytes", 0), ("megapixels", 9999)])
def test_invalid_limit_is_named(tmp_path, name, value):
    with pytest.raises(cutline.CutlineError, match=f"{name}={value} must be"):
        cutline.serve(tmp_path / "missing", **{name: value})


def test_page_captions_a_file_and_escapes_markup(url, expected):
    (path, caption), markup = next(iter(expected.items())), "<img src=x onerror=alert(1)>"
    upload = {"name": markup, "mimeType": "image/jpeg", "buffer": path.read_bytes()}
    with open_browser_page(url) as page:
        page.set_input_files("#files", upload)
        assert page.locator(".caption").text_content() == caption
        assert page.locator("figure img").evaluate("image => image.decode().then(() => true)")
        page.route("**/caption?*", lambda route: route.fulfill(json=[{"generated_text": markup}]))
        page.set_input_files("#files", upload)
        page.locator(".caption").nth(1).wait_for()
        assert page.locator("figcaption").first.text_content() == f"{markup} {markup}"
        assert page.locator("img").count() == 2
