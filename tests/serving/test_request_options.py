"""Columns and generation options over HTTP, with a stub model in this process."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient
from stub_model import StubModel
from support import write_random_image

from cutline.serving.app import create_app


@pytest.fixture(scope="module")
def client():
    model = StubModel(checked_columns=("colour",))
    config = model.create_generation_config(banned_words=["boot"])
    limits = {"max_requests": 64, "max_megabytes": 1, "max_megapixels": 1}
    with TestClient(
        create_app(model, config, api_key=None, **limits), "http://localhost"
    ) as client:
        yield client


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return write_random_image(tmp_path_factory.mktemp("photos") / "a.png").read_bytes()


def test_columns_are_query_parameters_form_fields_or_json(client, image):
    assert client.get("/info").json() == {
        "input_columns": ["brand"],
        "checked_columns": ["colour"],
        "caption_column": "title",
    }
    row = {"Brand": "Löwe", "colour": "red"}
    expected = {
        "generated_text": "Löwe shoe 80",
        "confidence": 0.5,
        "truncated": False,
        "needs_review": True,
        "review_reasons": ["contradicts_column: colour", "likely_wrong"],
        "error_probability": 0.75,
    }
    for fields in (row, {"columns": json.dumps(row)}):
        assert client.post("/caption", content=image, params=fields).json() == [expected]
        assert client.post("/caption", files={"file": image}, data=fields).json() == [expected]


def test_concurrent_requests_keep_their_own_options_and_the_servers(client, image):
    def request_captions(number):
        fields = {"brand": number, "prefix": f"p{number % 3}", "num_captions": 2}
        response = client.post("/caption", content=image, params=fields | {"banned_words": "x"})
        return [answer["generated_text"] for answer in response.json()]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(request_captions, range(24))) == [
            [f"p{number % 3} {number} {noun} 80" for noun in ("shoe", "sandal")]
            for number in range(24)
        ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "has no column 'brand'"),
        ({"brand": "", "num_captions": 11}, "num_captions is invalid"),
        ({"columns": "[" * 5000}, "columns is invalid"),
        ({"brand": "x" * 10_001}, "brand has over 10,000 characters"),
    ],
)
def test_invalid_request_names_its_field(client, image, fields, message):
    response = client.post("/caption", files={"file": image}, data=fields)
    assert (response.status_code, message in response.json()["error"]) == (400, True)
