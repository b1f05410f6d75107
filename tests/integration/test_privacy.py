"""Telemetry stays off, and credentials stay out of messages and outputs."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import write_jsonl

import cutline
from cutline.data import object_storage
from cutline.errors import redact_credentials
from cutline.reporting import html
from cutline.utils.progress import logger

STORED_DIRECTORY = Path(__file__).parents[1] / "stored" / "v1"


@pytest.mark.parametrize("module", ["cutline", "cutline.onnx_graphs.sessions"])
def test_onnx_runtime_writes_no_device_id(tmp_path, module):
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME", "CI", "GITHUB_ACTIONS")
    }
    graph = STORED_DIRECTORY / "model" / "encoder.onnx"
    code = f"import {module}, onnxruntime; onnxruntime.InferenceSession({str(graph)!r})"
    environment["HOME"] = str(tmp_path)
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert not list(tmp_path.rglob("*"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://user:hunter2@host/a.jpg: failed", "https://host/a.jpg: failed"),
        ("http://user:hun/te?r#2@host:80/a@2x.jpg", "http://host:80/a@2x.jpg"),
        ("http://user:hun@ter 2@host/a.jpg", "http://host/a.jpg"),
        ("https://me@mail.org:hunter2@host/a.jpg", "https://host/a.jpg"),
        ("https://user:1234@host/a.jpg", "https://host/a.jpg"),
        ("'ftp://TOKEN@host/a'", "'ftp://host/a'"),
        ("https:/user:hunter2@host/t.csv does not exist", "https:/host/t.csv does not exist"),
        ("s3://AKIA:12/ab+c/d@bucket/photos", "s3://bucket/photos"),
        (
            "https://h/a?id=7&X-Amz-Credential=AK%2Fb&X-Amz-Signature=f00: failed",
            "https://h/a?id=7&X-Amz-Credential=***&X-Amz-Signature=***: failed",
        ),
        ("(/a.jpg?sv=1&sig=a%3D)", "(/a.jpg?sv=1&sig=***)"),
        ("https://h/a#access_token=abc", "https://h/a#access_token=***"),
    ],
)
def test_credentials_are_redacted(text, expected):
    assert redact_credentials(text) == redact_credentials(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "https://host:8080/icon@2x.png?id=3&w=200",
        "http://[::1]:80/icon@2x.png",
        "https://host/@user/a.jpg",
        "s3://bucket/icon@2x.png",
        "abfs://container@account/photos",
        r"C:\users\a:b@c.jpg",
        "Review at http://host:8001/#ab-cd",
    ],
)
def test_text_without_credentials_is_unchanged(text):
    assert redact_credentials(text) == text


def test_errors_logs_and_reports_are_redacted(caplog):
    url = "https://user:hunter2@host/a.jpg?token=hunter2"
    with pytest.raises(cutline.CutlineError) as raised:
        cutline.read_dataset(url)
    logger.addHandler(caplog.handler)
    logger.log(logging.ERROR, "Skipped %s", url)
    logger.removeHandler(caplog.handler)
    template = html._get_environment().from_string("{{ url }} {{ [{'name': url}] | tojson }}")
    for text in (str(raised.value), caplog.text, template.render(url=url)):
        assert "host/a.jpg" in text
        assert "hunter2" not in text


@pytest.mark.parametrize("secret", ["ab/cd+ef", "12/cd", "/ab?cd@ef+/"])
def test_s3_secret_with_slash_is_parsed_and_hidden(secret):
    address = f"s3://AKIA:{secret}@bucket/photos?region=us-east-1&endpoint_override=127.0.0.1:1"
    file_system, root = object_storage._open_file_system(address)
    assert (file_system.__reduce__()[1][0]["secret_key"], root) == (secret, "bucket/photos")
    with pytest.raises(cutline.CutlineError, match=r"^s3://bucket/photos is in object storage"):
        cutline.read_dataset(address)


def test_urls_that_differ_only_in_credentials_stay_distinct(tmp_path):
    rows = [
        {"image_url": f"https://host/get?key=hunter{index}", "caption": "x"} for index in range(600)
    ]
    dataset = cutline.read_dataset(write_jsonl(tmp_path / "rows.jsonl", rows))
    assert len({sample.name for sample in dataset.items}) == 600
    assert "hunter" not in repr(dataset)
