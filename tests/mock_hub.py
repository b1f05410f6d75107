"""A Hugging Face hub on the loopback interface, with the endpoints that upload and download."""

import base64
import contextlib
import hashlib
import http.server
import json
import re
import threading
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

TOKEN = "hf_mock"

_NAME = r"(?P<name>[^/]+/[^/]+)"
_API_ROUTE = re.compile(
    rf"/api/(?P<type>model|dataset)s/{_NAME}(/(?P<action>\w+)/(?P<revision>[^/]+))?(/(?P<path>.*))?"
)
_FILE_ROUTE = re.compile(
    rf"(/(?P<type>dataset)s)?/{_NAME}/(?P<action>resolve)/(?P<revision>[^/]+)/(?P<path>.+)"
)


@dataclass
class Repository:
    private: bool = False
    gated: bool = False
    refs: dict = field(default_factory=dict)
    """The commit hash of each branch or tag."""
    commits: dict = field(default_factory=dict)
    """The contents of each file, by commit hash."""

    def add_commit(self, files, branch="main"):
        commit = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()
        self.commits[commit], self.refs[branch] = dict(files), commit
        return commit

    def get_files(self, revision="main"):
        return self.commits[self.refs.get(revision, revision)]


class MockHub(http.server.ThreadingHTTPServer):
    """Only `TOKEN` can write, and read a private or gated repository."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.requests = []
        """The method and path of each request."""
        self.downloads = []
        """The name of each file whose content was sent."""
        self.supports_ranges = True
        self.range_byte_count = 0

    def add_repository(self, name, files, repo_type="model", **options):
        """`files` maps names to bytes, or is a directory."""
        if not isinstance(files, dict):
            paths = (path for path in files.rglob("*") if path.is_file())
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        repository = self.repositories[repo_type, name] = Repository(**options)
        repository.add_commit(files)
        return repository


@contextlib.contextmanager
def start_mock_hub(home_directory):
    """Point the hub's client at a new `MockHub`, logged out, in this process and its children."""
    with MockHub() as hub, pytest.MonkeyPatch.context() as patch:
        paths = {"HF_HUB_CACHE": "hub", "HF_TOKEN_PATH": "token", "HF_HOME": ""}
        for name, path in paths.items():
            patch.setattr(constants, name, str(home_directory / path))
            patch.setenv(name, str(home_directory / path))
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"):
            patch.delenv(name, raising=False)
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", hub.url)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def _hash_blob(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append((self.command, path))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_authorized = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if self.command == "POST" and not is_authorized:
            return self.send_json({"error": "Invalid credentials"}, 401)
        if path == "/api/validate-yaml":
            return self.send_json({})
        if path == "/api/repos/create":
            return self.create_repository(json.loads(body))
        if not (route := _API_ROUTE.fullmatch(path) or _FILE_ROUTE.fullmatch(path)):
            return self.send_json({"error": "No such route"}, 404)
        repository = self.server.repositories.get((route["type"] or "model", route["name"]))
        if repository is None or (repository.private and not is_authorized):
            return self.send_hub_error(404 if is_authorized else 401, "RepoNotFound")
        if repository.gated and route["action"] == "resolve" and not is_authorized:
            return self.send_hub_error(401, "GatedRepo")
        revision = unquote(route["revision"] or "main")
        if route["action"] == "branch":
            status = 409 if revision in repository.refs else 200
            repository.refs.setdefault(revision, repository.refs["main"])
            return self.send_json({}, status)
        if (commit := repository.refs.get(revision, revision)) not in repository.commits:
            return self.send_hub_error(404, "RevisionNotFound")
        self.send_revision(route, repository, commit, body)

    do_HEAD = do_POST = do_GET

    def send_revision(self, route, repository, commit, body):
        files, name = repository.commits[commit], route["name"]
        match route["action"]:
            case None | "revision":
                siblings = [{"rfilename": path} for path in files]
                info = {"id": name, "sha": commit, "private": repository.private}
                self.send_json(info | {"siblings": siblings})
            case "tree":
                self.send_json(
                    [
                        {"type": "file", "path": path, "size": len(data), "oid": _hash_blob(data)}
                        for path, data in files.items()
                    ]
                )
            case "resolve" if (path := unquote(route["path"])) in files:
                self.send_file(path, files[path], commit)
            case "preupload":
                mode = {"uploadMode": "regular", "shouldIgnore": False}
                self.send_json({"files": [file | mode for file in json.loads(body)["files"]]})
            case "commit":
                files = dict(files)
                for line in map(json.loads, body.splitlines()):
                    if line["key"] == "file":
                        files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                    elif line["key"] == "deletedFile":
                        del files[line["value"]["path"]]
                commit = repository.add_commit(files, unquote(route["revision"]))
                url = f"{self.server.url}/{name}/commit/{commit}"
                self.send_json({"commitUrl": url, "commitOid": commit})
            case _:
                self.send_hub_error(404, "EntryNotFound")

    def send_file(self, path, content, commit):
        headers = {"ETag": f'"{_hash_blob(content)}"', "X-Repo-Commit": commit}
        if path.endswith(".safetensors"):  # as for any file in Git LFS
            headers["X-Linked-Etag"] = f'"{hashlib.sha256(content).hexdigest()}"'
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and self.server.supports_ranges:
            self.server.range_byte_count += len(part := content[int(span[1]) : int(span[2]) + 1])
            return self.send_content(part, 206, headers)
        if self.command == "GET":
            self.server.downloads.append(path)
        self.send_content(content, 200, headers)

    def create_repository(self, payload):
        name = f"{payload['organization']}/{payload['name']}"
        if not (exists := ("model", name) in self.server.repositories):
            is_private = payload.get("visibility") == "private"
            self.server.add_repository(name, {".gitattributes": b"\n"}, private=is_private)
        self.send_json({"url": f"{self.server.url}/{name}"}, 409 if exists else 200)

    def send_hub_error(self, status, code):
        self.send_json({"error": code}, status, {"X-Error-Code": code})

    def send_json(self, value, status=200, headers=None):
        headers = {"Content-Type": "application/json", **(headers or {})}
        self.send_content(json.dumps(value).encode(), status, headers)

    def send_content(self, content, status, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
