"""A review on a small dataset, served from a thread, with a worker that runs no model."""

import contextlib
import json
import socket
import threading
import time
from pathlib import Path

import uvicorn
from support import read_jsonl, send_request, write_jsonl, write_random_image

import cutline
from cutline.reviewing.answers import AnswerFile
from cutline.reviewing.questions import QuestionSet
from cutline.reviewing.server.app import create_app
from cutline.reviewing.session import DraftingOptions, ExportOptions, ReviewSession

MARKUP = "<img src=x onerror=alert(1)> & </textarea>"
ANIMALS = "dog cat bird fish horse sheep goat duck".split()


class Workspace:
    """Eight images, `0.jpg` to `7.jpg`, and two systems' predictions, least confident last."""

    def __init__(self, directory):
        self.directory, self.data = directory, directory / "data"
        self.answers, self.output = directory / "answers.jsonl", directory / "out"
        for index in range(len(ANIMALS)):
            write_random_image(self.data / f"{index}.jpg", index)
        self.write_references([f"a {animal} in a field" for animal in ANIMALS])
        self.write_predictions("good", [f"a {animal} in a wood" for animal in ANIMALS])
        self.write_predictions("bad", [MARKUP] * 7 + ["a duck in a wood"])

    def write_references(self, captions=((),) * 8):
        rows = [
            {"file_name": f"{index}.jpg", "caption": caption, "side": "LR"[index % 2]}
            for index, caption in enumerate(captions)
        ]
        write_jsonl(self.data / "metadata.jsonl", rows)

    def write_predictions(self, system, captions, **columns):
        rows = [
            {"file_name": f"{index}.jpg", "caption": caption, "confidence": 1 - index / 10}
            | {name: values[index] for name, values in columns.items()}
            for index, caption in enumerate(captions)
        ]
        write_jsonl(self.directory / f"{system}.jsonl", rows)

    def list_files(self, systems):
        return [self.directory / f"{system}.jsonl" for system in systems]

    def open_session(self, *systems, drafting=None):
        dataset = cutline.read_dataset(self.data)
        questions = QuestionSet.from_dataset(dataset, self.list_files(systems))
        return ReviewSession.open(
            questions, AnswerFile(self.answers), drafting, ExportOptions(self.output)
        )

    def open_drafting_session(self):
        self.write_references()
        return self.open_session(drafting=DraftingOptions())

    def summarize(self, *systems, **options):
        files = self.list_files(systems)
        return cutline.review(self.data, files, answers=self.answers, summary=True, **options)

    def read_answers(self, *fields):
        answers = AnswerFile(self.answers).read()
        return [tuple(getattr(answer, field) for field in fields) for answer in answers]

    def read_output(self):
        rows = read_jsonl(self.output / "metadata.jsonl")
        return {row["file_name"]: (row["caption"], row["caption_source"]) for row in rows}


class StubWorker:
    """A draft names its model and image. The higher an image's number, the more it teaches."""

    def __init__(self):
        self.calls, self.failures, self.review_reasons = [], {}, {}
        self.may_proceed = threading.Event()
        self.may_proceed.set()

    def call(self, method, **arguments):
        self.calls.append((method, json.loads(json.dumps(arguments))))
        self.may_proceed.wait()
        if method in self.failures:
            raise cutline.CutlineError(self.failures[method])
        return getattr(self, method)(**arguments)

    def stop(self):
        self.may_proceed.set()

    def list_calls(self, method):
        return [arguments for name, arguments in self.calls if name == method]

    def draft_captions(self, model, rows):
        return [
            {
                "caption": f"{'retrained' if model else 'first'} draft of {name}",
                "review_reasons": self.review_reasons.get(name, []),
            }
            for name in (Path(row["path"]).name for row in rows)
        ]

    def encode_images(self, paths):
        pass

    def select_images(self, candidates, captioned, count):
        return sorted(range(len(candidates)), key=candidates.__getitem__, reverse=True)

    def train_model(self, rows, output):
        Path(output).mkdir(exist_ok=True)
        return {"kind": "retrieval", "is_usable": True}


def find_entry(session, name):
    return next(entry for entry in session.corrections.entries if entry.image.sample.name == name)


def save_caption(session, name, text=None, rater="ana"):
    """Without `text`, accept the entry's."""
    entry = find_entry(session, name)
    session.corrections.save_caption(entry, rater, entry.proposal, text or entry.text, entry.text)


def list_pending_names(session):
    return [entry.image.sample.name for entry in session.corrections.list_pending()]


def wait_until(predicate, timeout_seconds=60, interval_seconds=0.02):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(interval_seconds)


@contextlib.contextmanager
def serve_session(session, api_key=None, port=0):
    """Yield the page's URL."""
    config = uvicorn.Config(create_app(session, api_key), log_config=None, lifespan="off")
    server = uvicorn.Server(config)
    with (
        socket.create_server(("127.0.0.1", port)) as listener,
        session.draft_loop or contextlib.nullcontext(),
    ):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def create_client(url):
    """Return a function that posts to the API as the page does."""
    page = send_request(url, "GET").data.decode()
    fingerprint = page.partition('data-fingerprint="')[2].partition('"')[0]

    def post(path, headers=None, **body):
        return send_request(
            f"{url}api/{path}",
            body=json.dumps({"rater": "ana", "client": "tab"} | body),
            headers={"X-Review": fingerprint} | (headers or {}),
        )

    return post
