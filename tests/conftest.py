import os
from pathlib import Path

import pytest
from fast_tracing import TEMPLATE_CACHE_VARIABLE
from hypothesis import settings
from skip_policy import NO_GPU, NO_REAL_DATA, skip_when_offline
from support import TINY_RECIPE, create_tiny_gpt2, save_tiny_encoder

import cutline
from cutline.data.synthetic import write_deck
from cutline.utils.devices import DeviceConfig

SLOW_DIRECTORIES = ("inference", "integration", "models", "training")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Start with the slowest files, so that parallel workers finish at the same time."""
    items.sort(key=lambda item: item.path.parent.name not in SLOW_DIRECTORIES)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DeviceConfig.resolve().device == "cpu":
        pytest.skip(NO_GPU)


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """A temporary cache for all xdist workers, or CUTLINE_TEST_CACHE to keep one between runs."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    directory = os.environ.get("CUTLINE_TEST_CACHE") or str(root / "cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUTLINE_CACHE", directory)
        patch.setenv(TEMPLATE_CACHE_VARIABLE, directory)
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def real_data_directory():
    """Real datasets, which are not part of the project."""
    default_directory = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("CUTLINE_TEST_DATA", default_directory))
    if not directory.is_dir():
        pytest.skip(NO_REAL_DATA)
    return directory


@pytest.fixture(scope="session")
def default_encoder():
    from cutline.features.extractor import load_default_extractor

    with skip_when_offline():
        return load_default_extractor()


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"), "siglip")


@pytest.fixture(scope="session")
def tiny_smolvlm(tmp_path_factory):
    """The checkpoint directory, the transformers model and its tokenizer."""
    from tiny_models import save_tiny_smolvlm

    directory = tmp_path_factory.mktemp("smolvlm")
    return directory, *save_tiny_smolvlm(directory)


@pytest.fixture(scope="session")
def recipe(tmp_path_factory, tiny_encoder):
    path = tmp_path_factory.mktemp("recipe") / "tiny.toml"
    path.write_text(TINY_RECIPE.format(encoder=tiny_encoder.as_posix()))
    return path


@pytest.fixture(scope="session")
def deck(tmp_path_factory):
    directory = tmp_path_factory.mktemp("deck")
    write_deck(directory, 150)
    return directory


@pytest.fixture(scope="session")
def tiny_checkpoints(tmp_path_factory, deck):
    """Settings that put a tiny ViT and a tiny GPT-2 in a recipe."""
    directory = tmp_path_factory.mktemp("gpt2")
    captions = [sample.captions[0] for sample in cutline.read_dataset(deck).items]
    create_tiny_gpt2(directory, captions).save_pretrained(directory)
    return {
        "encoder": save_tiny_encoder(tmp_path_factory.mktemp("vit"), "vit"),
        "decoder": directory,
    }


@pytest.fixture(scope="session")
def hub(tmp_path_factory, deck):
    """A Hugging Face cache with tiny random models under the default models' names."""
    from tiny_models import populate_hub_cache

    captions = [sample.captions[0] for sample in cutline.read_dataset(deck).items]
    return populate_hub_cache(tmp_path_factory.mktemp("hub"), captions)


@pytest.fixture(scope="session")
def run(tmp_path_factory, deck, recipe, shared_cache):
    return cutline.train(
        deck, tmp_path_factory.mktemp("run") / "model", recipe=recipe, device="cpu"
    )


@pytest.fixture(scope="session")
def model(run):
    return run.model
