"""Captioning with an OpenAI-compatible server, against a loopback mock."""

import csv
import itertools
import logging
import math
import socket
import threading
import time

import pytest
from mock_endpoint import create_completion, describe_image, start_mock_endpoint
from PIL import ExifTags, Image, ImageEnhance
from support import read_jsonl, run_cli, write_jsonl, write_random_image

import cutline
from cutline import CutlineError
from cutline.features.extractor import DEFAULT_ENCODER_SETTINGS
from cutline.inference.endpoint import client as endpoint_client
from cutline.inference.endpoint.client import API_KEY_VARIABLE, MAX_RETRIES, parse_endpoint
from cutline.inference.endpoint.model import clean_reply

WIDTHS = range(60, 68)
EXPECTED_CAPTIONS = [f"An image of width {width}" for width in WIDTHS]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(endpoint_client, "BACKOFF_SECONDS", 0.001)
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)
    with start_mock_endpoint() as server:
        yield server


@pytest.fixture
def photos(tmp_path):
    for width in WIDTHS:
        write_random_image(tmp_path / "photos" / f"{width}.png", width, (width, 48))
    return tmp_path / "photos"


@pytest.fixture
def tiny_default_encoder(tiny_encoder, monkeypatch):
    for key, value in {"name": str(tiny_encoder), "grid": 2, "merges": (0, 4)}.items():
        monkeypatch.setitem(DEFAULT_ENCODER_SETTINGS, key, value)


def list_captions(result):
    return [row.caption for row in result.captions]


def get_examples_by_width(server):
    return {request.image.width: request.examples for request in server.completion_requests}


def test_rows_hold_the_replies_in_input_order(server, photos):
    def respond(request):
        time.sleep(0.1 * (request.image.width == WIDTHS[0]))
        return describe_image(request)

    server.respond = respond
    (photos / "corrupt.jpg").write_text("not an image")
    result = cutline.caption(photos, endpoint=server.url)
    assert list_captions(result) == EXPECTED_CAPTIONS
    assert {row.confidence for row in result.captions} == {round(math.exp(-1), 4)}
    assert [sample.file_name for sample in result.skipped] == ["corrupt.jpg"]
    request = server.completion_requests[0]
    assert request.headers["Content-Type"] == "application/json"
    assert {key: value for key, value in request.body.items() if key != "messages"} == {
        "model": "vision-model",
        "max_tokens": 512,
        "temperature": 0,
        "seed": 0,
        "logprobs": True,
    }


def test_command_line_passes_its_options(server, photos):
    server.respond = lambda _: create_completion("Un gato\x1b[2J", "length")
    options = "--prompt", "¿Qué es?", "--max-tokens=9", "--temperature=0.5", "--top-k=7", "--seed=3"
    arguments = "60.png", "--endpoint", f"{server.url}/v1/", "-m", "./hf.co/a/b:Q4", *options
    result = run_cli("caption", *arguments, cwd=photos)
    assert (result.returncode, result.stdout) == (0, "60.png\tUn gato [2J\n")
    assert "truncated" in result.stderr
    (request,) = server.requests
    assert request.get_part("text") == "¿Qué es?"
    expected = {"model": "./hf.co/a/b:Q4", "max_tokens": 9, "temperature": 0.5, "top_k": 7}
    assert (expected | {"seed": 3}).items() <= request.body.items()


def test_image_is_sent_upright_and_reduced_without_metadata(server, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "private"
    path = tmp_path / "private.jpg"
    Image.new("RGB", (2048, 1024)).save(path, exif=exif, comment="private", xmp=b"private")
    cutline.caption(path, endpoint=server.url)
    (request,) = server.completion_requests
    assert request.image.size == (512, 1024)
    assert b"private" not in request.image.fp.getvalue() + repr(request).encode()


@pytest.mark.usefixtures("tiny_default_encoder")
def test_blank_rows_get_the_nearest_captioned_rows_as_examples(server, photos, tmp_path):
    rows = [("file_name", "caption")]
    for width in WIDTHS:
        edited = ImageEnhance.Brightness(Image.open(photos / f"{width}.png")).enhance(0.98)
        edited.resize((2 * width, 96)).save(photos / f"new-{width}.png")
        rows += [(f"{width}.png", f"Lámina\n{width}"), (f"new-{width}.png", "")]
    with (photos / "stock.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    output = tmp_path / "filled.csv"
    cutline.caption(photos / "stock.csv", endpoint=server.url, output=output, num_examples=3)
    assert {
        width // 2: (examples[0], len(examples))
        for width, examples in get_examples_by_width(server).items()
    } == {width: (f"Lámina {width}", 3) for width in WIDTHS}
    with output.open(encoding="utf-8-sig", newline="") as file:
        captions = [row["caption"] for row in csv.DictReader(file)]
    assert captions[:2] == ["Lámina\n60", "An image of width 120"]


@pytest.mark.usefixtures("tiny_default_encoder")
def test_examples_are_distinct_and_exclude_the_image_and_its_split(server, photos):
    rows = [
        {"file_name": f"{width}.png", "caption": f"Plate {min(width, 64)}"}
        | {"split": "test" if width < 62 else "train"}
        for width in WIDTHS
    ]
    table = write_jsonl(photos / "metadata.jsonl", rows)
    cutline.caption(photos, endpoint=server.url)
    assert sorted(get_examples_by_width(server)[60]) == [f"Plate {n}" for n in range(61, 65)]
    for examples in (None, table):
        server.requests.clear()
        cutline.caption(photos, endpoint=server.url, split="test", examples=examples)
        assert sorted(get_examples_by_width(server)[60]) == ["Plate 62", "Plate 63", "Plate 64"]
    cutline.caption(photos, endpoint=server.url, num_examples=0)
    assert get_examples_by_width(server)[60] == []


def test_reading_options_apply_to_the_examples(server, photos, tmp_path):
    new_directory = write_random_image(tmp_path / "new" / "a.png").parent
    table = write_jsonl(tmp_path / "stock.jsonl", [{"file_name": "60.png", "pie": "Una lámina"}])
    reading = cutline.Reading(images=photos, caption_column="pie")
    cutline.caption(new_directory, endpoint=server.url, examples=table, reading=reading)
    assert get_examples_by_width(server) == {80: ["Una lámina"]}
    with pytest.raises(CutlineError, match="examples has no readable image with a caption"):
        cutline.caption(photos, endpoint=server.url, examples=new_directory)


def test_default_model_is_the_only_listed_one(server, photos):
    for server.models, message in ((["a", "b"], r"2 models \(a, b\)"), ([], "0 models")):
        with pytest.raises(CutlineError, match=f"has {message}. Name one with"):
            cutline.caption(photos, endpoint=server.url)
    assert not server.completion_requests
    server.models = None
    assert list_captions(cutline.caption(photos, endpoint=server.url)) == EXPECTED_CAPTIONS
    assert "model" not in server.completion_requests[0].body


def test_concurrency_is_reached_and_not_exceeded(server, photos):
    barrier, active, active_counts = threading.Barrier(2, timeout=30), set(), []

    def respond(request):
        active.add(id(request))
        barrier.wait()
        time.sleep(0.03)
        active_counts.append(len(active))
        active.remove(id(request))
        return describe_image(request)

    server.respond = respond
    cutline.caption(photos, endpoint=server.url, concurrency=2)
    assert max(active_counts) == 2


def test_transient_failures_are_retried_with_backoff(server, photos, monkeypatch):
    monkeypatch.setattr(endpoint_client, "BACKOFF_SECONDS", 0.02)
    failures = [(429, {}, {"Retry-After": "1"}), None, (503, {}, {"Retry-After": "?"}), (500, b"")]
    times = []

    def respond(request):
        times.append(time.monotonic())
        return failures.pop(0) if failures else describe_image(request)

    server.respond = respond
    result = cutline.caption(photos / "60.png", endpoint=server.url)
    assert list_captions(result) == EXPECTED_CAPTIONS[:1]
    for (start, end), min_delay in zip(
        itertools.pairwise(times), (1, 0.04, 0.08, 0.16), strict=True
    ):
        assert end - start >= min_delay


@pytest.mark.parametrize("txt", [False, True])
def test_job_resumes_after_an_outage(server, photos, tmp_path, txt):
    options = {"endpoint": server.url, "output": tmp_path / "out.jsonl", "txt": txt}
    server.respond = lambda request: describe_image(request) if request.image.width < 63 else None
    with pytest.raises(CutlineError, match=r"request to .* failed"):
        cutline.caption(photos, **options)
    widths = [request.image.width for request in server.completion_requests]
    assert widths.count(63) == 1 + MAX_RETRIES
    with pytest.raises(CutlineError, match="Cannot resume: the model changed"):
        cutline.caption(photos, "another-model", **options)
    with start_mock_endpoint() as restarted:
        cutline.caption(photos, **options | {"endpoint": restarted.url})
    assert sorted(get_examples_by_width(restarted)) == list(WIDTHS[3:])
    assert [row["caption"] for row in read_jsonl(options["output"])] == EXPECTED_CAPTIONS


def test_fatal_error_cancels_the_retries_of_other_requests(server, photos):
    server.respond = lambda request: (
        (401, {}) if request.image.width == 60 else (429, {}, {"Retry-After": "100"})
    )
    start_time = time.monotonic()
    with pytest.raises(CutlineError, match=API_KEY_VARIABLE):
        cutline.caption(photos, endpoint=server.url)
    assert time.monotonic() - start_time < 50


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((400, {"error": {"message": "no image input"}}), r"status 400 \(no image input\)"),
        ((400, {"object": "error", "message": "too long"}), r"status 400 \(too long\)"),
        ((500, {"error": "no mmproj"}), r"status 500 \(no mmproj\)"),
        ((200, b"<html>Log in</html>"), "not in OpenAI's format"),
        ((200, {"choices": []}), "not in OpenAI's format"),
        (create_completion(None, "content_filter"), "empty caption.*content_filter"),
        (create_completion("<think>First,", "length"), "needs a higher"),
    ],
)
def test_rejection_skips_one_image_but_stops_if_it_applies_to_all(
    server, photos, response, message
):
    server.respond = lambda request: (
        response if request.image.width == 60 else describe_image(request)
    )
    result = cutline.caption(photos, endpoint=server.url)
    assert list_captions(result) == EXPECTED_CAPTIONS[1:]
    assert [sample.file_name for sample in result.skipped] == ["60.png"]
    server.respond, server.requests = lambda _: response, []
    with pytest.raises(CutlineError, match=message):
        cutline.caption(photos, endpoint=server.url, concurrency=1)
    assert WIDTHS[-1] not in get_examples_by_width(server)


def test_server_without_log_probabilities_gives_zero_confidence(server, photos, caplog):
    server.respond = lambda request: (
        (400, {"error": {"message": "Unknown field 'logprobs'"}})
        if "logprobs" in request.body
        else create_completion("A cat", log_probabilities=())
    )
    result = cutline.caption(photos, endpoint=server.url, concurrency=1)
    assert {(row.caption, row.confidence) for row in result.captions} == {("A cat", 0)}
    assert len(server.completion_requests) == len(WIDTHS) + 1
    assert caplog.text.count("no log-probabilities") == 1


def test_api_key_reaches_only_the_authorization_header(server, photos, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-other")
    cutline.caption(photos / "60.png", endpoint=server.url)
    assert "sk-other" not in repr(server.requests)
    monkeypatch.setenv(API_KEY_VARIABLE, "sk-secret\n")
    server.respond = lambda request: (401, {"error": f"Bad {request.headers['Authorization']}"})
    with pytest.raises(CutlineError, match=r"Bad Bearer \*\*\*"):
        cutline.caption(photos, endpoint=server.url)
    assert server.requests[-1].headers["Authorization"] == "Bearer sk-secret"
    monkeypatch.setenv(API_KEY_VARIABLE, "sk-secret\r\nHost: other")
    with pytest.raises(CutlineError, match="must be printable ASCII") as raised:
        cutline.caption(photos, endpoint=server.url)
    assert "sk-secret" not in caplog.text + str(raised.value)


def test_no_redirect_or_proxy_receives_an_image(server, photos, monkeypatch):
    with start_mock_endpoint() as other:
        monkeypatch.setenv("http_proxy", other.url)
        monkeypatch.setenv("no_proxy", "")
        server.respond = lambda _: (307, {}, {"Location": f"{other.url}/v1/chat/completions"})
        with pytest.raises(CutlineError, match=f"redirects to {other.url}"):
            cutline.caption(photos, endpoint=server.url)
    assert other.requests == []


def test_oversized_response_is_refused(server, photos, monkeypatch):
    monkeypatch.setattr(endpoint_client, "MAX_RESPONSE_BYTES", 1000)
    server.respond = lambda _: create_completion("a" * 1000)
    with pytest.raises(CutlineError, match="over 1,000 bytes"):
        cutline.caption(photos, endpoint=server.url)


@pytest.mark.usefixtures("server")
def test_refused_connection_names_the_cause(photos):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(CutlineError, match=r"/v1 failed \(.*refused.*\)\. Check the URL"):
            cutline.caption(photos, endpoint=f"http://127.0.0.1:{unused.getsockname()[1]}")


def test_invalid_options_send_no_image(server, photos, tmp_path):
    (tmp_path / "cutline.json").write_text("{}")
    for options, message in [
        ({"endpoint": server.url.removeprefix("http://")}, "must be an HTTP or HTTPS URL"),
        ({"endpoint": ""}, "must be an HTTP or HTTPS URL"),
        ({"endpoint": server.url.replace("//", "//user:secret@")}, "must not hold credentials"),
        ({"endpoint": None, "examples": photos}, "examples requires"),
        ({"model": tmp_path}, "is a Cutline model"),
        ({"ray": True}, "cannot be used with"),
        ({"beams": 3}, "no beam search"),
        ({"concurrency": 0}, "must be from 1 to 256"),
        ({"num_examples": -1}, "must be from 0 to 100"),
        ({"max_tokens": 0}, "must be 1 or more"),
    ]:
        with pytest.raises(CutlineError, match=message):
            cutline.caption(photos, **{"endpoint": server.url} | options)
    assert not server.completion_requests


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("", "/v1"),
        ("/", "/v1"),
        ("/v1/ ", "/v1"),
        ("/v1/chat/completions", "/v1"),
        ("/chat/completions", ""),
        ("/api/v2?version=1#top", "/api/v2?version=1"),
    ],
)
def test_endpoint_is_reduced_to_the_base_url(path, expected):
    assert parse_endpoint(f"http://localhost:1{path}").url == f"http://localhost:1{expected}"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (' "A cat."\n', "A cat."),
        ("“A cat”", "A cat"),
        ('"Open" and "Closed"', '"Open" and "Closed"'),
        ("<think>\nA dog?\n</think>\n\nA\ncat", "A cat"),
        ("A dog?</think>A cat", "A cat"),
    ],
)
def test_reply_is_reduced_to_the_caption(reply, expected):
    assert clean_reply(reply) == expected


def test_in_memory_examples_and_an_output_beside_the_images(server, photos):
    examples = [(Image.new("RGB", (32, 32)), "Una lámina")]
    for options in ({"examples": examples}, {"overwrite": True}):
        server.requests.clear()
        cutline.caption(photos, endpoint=server.url, output=photos / "drafts.jsonl", **options)
        assert get_examples_by_width(server)[60] == ["Una lámina"] * ("examples" in options)


def test_prompt_quotes_each_row(server, photos):
    rows = [{"file_name": "60.png", "Brand": "{brand} %s"}, {"file_name": "61.png", "Brand": None}]
    table, prompt = write_jsonl(photos / "stock.jsonl", rows), 'A {brand}, as {"caption": "..."}'
    cutline.caption(table, endpoint=server.url, prompt=prompt, concurrency=1)
    assert [request.get_part("text") for request in server.completion_requests] == [
        'A {brand} %s, as {"caption": "..."}',
        'A , as {"caption": "..."}',
    ]
    with pytest.raises(CutlineError, match="has no column 'size'"):
        cutline.caption(table, endpoint=server.url, prompt="{size}")


@pytest.mark.parametrize("honors_n", [True, False])
def test_replies_are_sampled_until_enough_meet_the_constraints(server, photos, honors_n):
    replies = iter(["A cat.", "A dog. It is a big one.", "a dog", "A fox."])

    def respond(request):
        count = request.body.get("n", 1) if honors_n else 1
        return 200, {
            "choices": [create_completion(next(replies))[1]["choices"][0] for _ in range(count)]
        }

    server.respond = respond
    options = {"num_captions": 2, "banned_words": ["cat"], "max_words": 4}
    result = cutline.caption(photos / "60.png", endpoint=server.url, **options)
    assert list_captions(result) == ["A dog.", "A fox."]
    assert len(server.completion_requests) == (3 if honors_n else 4)
    assert "Do not use these words: cat." in server.completion_requests[0].get_part("text")


def test_image_is_skipped_if_every_reply_has_a_banned_word(server, photos):
    result = cutline.caption(photos, endpoint=server.url, banned_words=["60"])
    assert [sample.file_name for sample in result.skipped] == ["60.png"]
    assert list_captions(result) == EXPECTED_CAPTIONS[1:]


def test_command_line_takes_columns_and_reports_flags_on_standard_error(server, photos):
    server.respond = lambda _: create_completion("A red red shoe")
    options = "--prompt", "A {size}", "--column", "Size=EU=42", "--prefix", "ohwx"
    result = run_cli("caption", "60.png", "--endpoint", server.url, *options, cwd=photos)
    assert (result.returncode, result.stdout) == (0, "60.png\tohwx A red red shoe\n")
    assert "60.png needs review: repeats." in result.stderr
    assert server.completion_requests[0].get_part("text") == "A EU=42"
