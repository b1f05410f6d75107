"""Downloading image URLs, from a local test server."""

import base64
import http.server
import os
import socket
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from support import write_jsonl, write_random_image

import cutline
from cutline import read_dataset
from cutline.data import downloads
from cutline.data.downloads import Downloader
from cutline.data.image_hashing import hash_images


@pytest.fixture
def server(tmp_path, monkeypatch):
    """An image server. As an HTTP proxy, it answers every request itself."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    content, request_counts = write_random_image(tmp_path / "served.jpg").read_bytes(), Counter()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            request_counts[self.path] += 1
            self.server.last_headers = self.headers
            if self.path == "/slow":
                return time.sleep(0.3)
            is_unavailable = self.path == "/flaky" and request_counts[self.path] == 1
            if self.path.endswith("/redirect"):
                self.send_response(302)
                self.send_header("Location", self.server.location.decode("latin-1"))
                return self.end_headers()
            self.send_response(
                {"/gone": 404, "/moved": 302, "/loop": 302}.get(
                    self.path, 503 if is_unavailable else 200
                )
            )
            self.send_header("Location", "/a.jpg" if self.path == "/moved" else "/loop")
            self.end_headers()
            self.wfile.write({"/page": b"<html>", "/big": content * 100}.get(self.path, content))

        def do_CONNECT(self):
            request_counts[f"CONNECT {self.path}"] += 1
            self.send_error(403)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        http_server.request_counts, http_server.content = request_counts, content
        yield http_server
        http_server.shutdown()


@pytest.fixture
def download_image(server, tmp_path, empty_cache):
    def download_image(path, allow_private=True):
        row = {"image_url": f"http://127.0.0.1:{server.server_port}{path}", "caption": "x"}
        return hash_images(
            read_dataset(write_jsonl(tmp_path / "t.jsonl", [row])).items, allow_private
        )

    return download_image


@pytest.mark.parametrize(("path", "request_count"), [("/a.jpg", 1), ("/moved", 2), ("/flaky", 2)])
def test_image_is_downloaded_once(server, download_image, path, request_count):
    for _ in range(2):
        [(sample, _)], skipped = download_image(path)
        assert (sample.path.read_bytes(), skipped) == (server.content, [])
    assert server.request_counts.total() == request_count


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/gone", "404"),
        ("/page", "not an image"),
        ("/big", "limit"),
        ("/loop", "redirects"),
        ("/slow", "timed out"),
    ],
)
def test_failed_download_reports_its_cause(download_image, monkeypatch, path, cause):
    monkeypatch.setattr(downloads, "MAX_DOWNLOAD_BYTES", 20_000)
    if path == "/slow":
        monkeypatch.setattr(downloads, "READ_TIMEOUT_SECONDS", 0.1)
    hashed_samples, [skipped_sample] = download_image(path)
    assert not hashed_samples
    assert cause in skipped_sample.detail


def test_private_address_is_not_requested_by_default(server, download_image):
    _, [skipped_sample] = download_image("/a.jpg", allow_private=False)
    assert "allow_private=True" in skipped_sample.detail
    assert not server.request_counts


@pytest.fixture
def host_addresses(monkeypatch):
    """Replaces DNS: only the names in this dict resolve."""
    addresses, resolve_address = {}, socket.getaddrinfo

    def resolve_host(host, *arguments, **options):
        if not (entries := [host] if host.startswith("127.") else addresses.get(host)):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [row for entry in entries for row in resolve_address(entry, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    return addresses


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("/写真 1.jpg?q=voilà".encode(), "/%E5%86%99%E7%9C%9F%201.jpg?q=voil%C3%A0"),
        (b"/caf\xe9.jpg", "/caf%E9.jpg"),
        (b"/caf%C3%A9.jpg", "/caf%C3%A9.jpg"),
    ],
)
def test_redirect_keeps_the_bytes_of_its_location(server, download_image, location, expected):
    server.location = location
    assert download_image("/redirect")[1] == []
    assert list(server.request_counts) == ["/redirect", expected]


def test_user_agent_is_descriptive_and_configurable(server, download_image, monkeypatch):
    download_image("/a.jpg")
    assert server.last_headers["User-Agent"].startswith(f"cutline/{cutline.__version__} (image")
    monkeypatch.setenv("CUTLINE_USER_AGENT", "Archive/1.0")
    download_image("/b.jpg")
    assert server.last_headers["User-Agent"] == "Archive/1.0"


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has only one loopback address")
def test_next_address_is_tried_after_a_refused_connection(server, host_addresses):
    host_addresses["images.test"] = ["127.0.0.2", "127.0.0.1"]
    host = f"images.test:{server.server_port}"
    with socket.socket() as refusing_socket:
        refusing_socket.bind(("127.0.0.2", server.server_port))
        assert Downloader(True).download_content(f"http://{host}/a.jpg") == server.content
    assert server.last_headers["Host"] == host


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_proxy_resolves_a_public_name(server, host_addresses, monkeypatch, variable):
    monkeypatch.setenv(variable, f"user:p%40ss@127.0.0.1:{server.server_port}")
    assert Downloader(False).download_content("http://images.test/a.jpg#top") == server.content
    assert list(server.request_counts) == ["http://images.test/a.jpg"]
    credentials = server.last_headers["Proxy-Authorization"].removeprefix("Basic ")
    assert base64.b64decode(credentials) == b"user:p@ss"


def test_https_is_tunneled_and_no_proxy_is_direct(server, host_addresses, monkeypatch):
    for variable in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(variable, f"http://user:hunter2@127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", ".direct.test")
    monkeypatch.setattr("urllib3.Retry.sleep", lambda *_: None)
    with pytest.raises(cutline.PictureError, match=r"proxy.*403") as raised:
        Downloader(False).download_content("https://images.test/a.jpg")
    assert "hunter2" not in str(raised.value)
    host_addresses["a.direct.test"] = ["127.0.0.1"]
    Downloader(True).download_content(f"http://a.direct.test:{server.server_port}/a.jpg")
    assert list(server.request_counts) == ["CONNECT images.test:443", "/a.jpg"]


@pytest.mark.parametrize("host", ["127.0.0.1", "loopback.test", "storage", "storage.internal."])
def test_private_address_is_not_requested_through_a_proxy(
    server, host_addresses, monkeypatch, host
):
    host_addresses["loopback.test"] = ["127.0.0.1"]
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{server.server_port}")
    server.location = f"http://{host}:{server.server_port}/a.jpg".encode()
    for url in (server.location.decode(), "http://images.test/redirect"):
        with pytest.raises(cutline.PictureError, match="is a private address"):
            Downloader(False).download_content(url)
    assert list(server.request_counts) == ["http://images.test/redirect"]


def test_is_public_address():
    private = (
        "10.0.0.1 192.168.1.1 169.254.0.9 100.64.0.1 ::1 fd00::1 ::ffff:10.0.0.1 64:ff9b::a00:1"
    )
    assert not any(map(downloads.is_public_address, private.split()))
    assert downloads.is_public_address("93.184.216.34")


def test_signed_url_is_requested_in_full_and_never_written(server, tmp_path, empty_cache, caplog):
    origin = f"http://user:hunter2@127.0.0.1:{server.server_port}"
    urls = [f"{origin}/a.jpg?sig=hunter2", f"{origin}/gone", "http://user:hunter2/x@127.0.0.1/a"]
    table = write_jsonl(tmp_path / "t.jsonl", [{"image_url": url, "caption": "x"} for url in urls])
    result = cutline.caption(
        table,
        model=Path(__file__).parents[1] / "stored" / "v1" / "model",
        output=tmp_path / "out.csv",
        reading=cutline.Reading(allow_private=True),
    )
    assert (result.count, len(result.skipped)) == (1, 2)
    assert server.request_counts["/a.jpg?sig=hunter2"] == 1
    assert "hunter2" not in repr(result) + caplog.text + (tmp_path / "out.csv").read_text()
