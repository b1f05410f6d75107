import contextlib
import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from review_support import create_client, save_caption, serve_session, wait_until
from support import send_request

import cutline
from cutline import CutlineError
from cutline.reviewing import review


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("my notes", "not a Cutline answers file"),
        ('{"cutline_answers": 1}\n{},\n', "line 2"),
        ('{"cutline_answers": 2}', "Upgrade"),
    ],
)
def test_invalid_answers_file_is_rejected_and_unchanged(workspace, content, message):
    workspace.answers.write_text(content)
    with pytest.raises(CutlineError, match=message):
        cutline.review(workspace.data, answers=workspace.answers, port=0)
    assert workspace.answers.read_text() == content


def patch_listener(monkeypatch, run, is_loopback=True):
    listener = SimpleNamespace(is_loopback=is_loopback, url="http://host", run=run)
    monkeypatch.setattr(review, "Listener", lambda *_: contextlib.nullcontext(listener))
    monkeypatch.setattr(review, "create_app", lambda session, key: (session, key))


def test_public_host_gets_a_random_access_key(workspace, monkeypatch):
    keys = []
    patch_listener(monkeypatch, lambda app: keys.append(app[1]), is_loopback=False)
    for _ in range(2):
        cutline.review(workspace.data, answers=workspace.answers)
    assert len(set(keys)) == 2
    assert all(len(key) > 20 for key in keys)


def test_summary_is_returned_if_the_output_cannot_be_written(workspace, monkeypatch):
    def answer_and_block_output(app):
        save_caption(app[0], "0.jpg", "a hound")
        workspace.output.write_text("my notes")

    patch_listener(monkeypatch, answer_and_block_output)
    result = cutline.review(workspace.data, answers=workspace.answers, output=workspace.output)
    assert (result.corrected, result.output) == (1, None)
    assert "Cutline did not write it" in result.output_error
    assert workspace.output.read_text() == "my notes"


def test_invalid_and_cross_site_requests_are_rejected(workspace):
    with serve_session(workspace.open_session("good")) as url:
        post = create_client(url)
        item = post("questions/rate/open").json()["item"]
        payload = {"index": item["index"], "captions": item["captions"], "value": 1}
        for status, changes in (
            (403, {"headers": {"Origin": "http://other.example"}}),
            (403, {"headers": {"Sec-Fetch-Site": "same-site"}}),
            (403, {"headers": {"Host": "other.example"}}),
            (412, {"headers": {"X-Review": "of another dataset"}}),
            (400, {"value": 6}),
            (400, {"rater": " "}),
            (404, {"index": -1}),
            (400, {"value": "x" * 10_001}),
        ):
            assert post("questions/rate/answer", **payload | changes).status == status
        assert send_request(url + "static/..%2Freview.py", "GET").status == 404
        assert not workspace.answers.exists()
        assert post("questions/rate/answer", **payload).status == 200


@contextlib.contextmanager
def start_review(workspace, *arguments):
    """Yield a client and the process of `cutline review` with an output."""
    options = ["--answers", workspace.answers, "-o", workspace.output, "--port", "0", *arguments]
    command = [sys.executable, "-m", "cutline", "review", workspace.data, *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            line = next(line for line in process.stderr if not line.startswith("Read "))
            assert line.startswith("Review at"), line
            yield create_client(line.split()[-1]), process
        finally:
            process.kill()


def save_next_caption(post, text):
    item = post("corrections/open").json()["item"]
    fields = {"proposal": item["proposal"], "previous_text": item["text"], "text": text}
    assert post("corrections/save", index=item["index"], **fields).status == 200
    return item["name"]


def test_any_stop_signal_writes_the_results_and_the_same_command_resumes(workspace):
    workspace.write_references()
    names = []
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        with start_review(workspace, "--no-draft") as (post, process):
            names += [save_next_caption(post, "a caption") for _ in range(2)]
            if stop_signal == signal.SIGTERM:
                (workspace.data / names[0]).rename(workspace.directory / names[0])
            process.send_signal(stop_signal)
            stdout, stderr = process.communicate(timeout=60)
        assert process.returncode == 0, stderr
        assert f"Corrected: {len(names)}." in stdout
        assert f"Corrected dataset: {workspace.output}" in stdout
    assert f"files are gone: {names[0]}" in stderr
    assert set(workspace.read_output()) == set(names[1:])


def test_loop_drafts_and_retrains_with_real_models(workspace, model, tiny_encoder):
    (workspace.data / "metadata.jsonl").unlink()
    recipe = workspace.directory / "recipe.toml"
    recipe.write_text(
        f'model = {{ kind = "retrieval", refit = "always" }}\ntext = {{ read = "never" }}\n'
        f'encoder = {{ name = "{tiny_encoder.as_posix()}", grid = 2, merges = [0, 4] }}\n'
    )
    arguments = ["--model", model, "--recipe", recipe, "--include-drafts", "--json"]
    with start_review(workspace, *arguments) as (post, process):

        def wait_for_drafts(is_retrained):
            def is_drafted():
                loop = post("progress").json()["loop"]
                assert not loop["error"]
                return loop["activity"] == "idle" and bool(loop["retraining"]) == is_retrained

            wait_until(is_drafted, timeout_seconds=600, interval_seconds=0.3)
            return [card["text"] for card in post("grid/search").json()["cards"]]

        assert all(wait_for_drafts(is_retrained=False))
        corrections = [f"my own words for image {number}" for number in range(6)]
        for text in corrections:
            save_next_caption(post, text)
        assert post("retrain").status == 200
        assert set(wait_for_drafts(is_retrained=True)) == set(corrections)
        process.send_signal(signal.SIGINT)
        assert json.loads(process.communicate(timeout=60)[0])["unreviewed"] == 2
    sources = sorted(source for _, source in workspace.read_output().values())
    assert sources == ["human"] * 6 + ["machine"] * 2
