"""One trained classifier and its stress test, shared by the classification tests."""

import pytest

import cutline


@pytest.fixture(scope="session")
def head_result(deck, tiny_encoder, tmp_path_factory):
    directory = tmp_path_factory.mktemp("head") / "model"
    return cutline.classify.train(deck, directory, label="Scene", encoder=str(tiny_encoder))


@pytest.fixture(scope="session")
def stress_directory(tmp_path_factory):
    """Filled by `stress_result`."""
    return tmp_path_factory.mktemp("stress") / "output"


@pytest.fixture(scope="session")
def stress_result(head_result, deck, stress_directory):
    return cutline.classify.stress(deck, head_result.model, output=stress_directory)
