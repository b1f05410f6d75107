"""Uploading a model and loading it again, with a mock hub."""

import json
import shutil
from pathlib import Path

import pytest
from mock_hub import TOKEN, start_mock_hub
from support import run_cli

import cutline
from cutline import CutlineError
from cutline.inference.checkpoints import open_model_directory, open_model_metadata
from cutline.models.model_directory import ModelDirectory

STORED = Path(__file__).parents[1] / "stored"
IMAGE = min((STORED / "v1" / "cards").glob("*.jpg"))
NAME = "owner/cards"


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with start_mock_hub(tmp_path / "home") as hub:
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield hub


@pytest.fixture
def local_model(tmp_path):
    return shutil.copytree(STORED / "v2" / "model", tmp_path / "model")


def get_remote_files(hub, revision="main"):
    return hub.repositories["model", NAME].get_files(revision)


def add_manifest_entry(model, name):
    manifest = model / ".cutline-files"
    manifest.write_text(f"{manifest.read_text()}\n{name}")


def test_pushed_model_is_private_and_generates_the_same_caption(mock_hub, local_model):
    (local_model / "notes.txt").write_text("Not for sharing.")
    result = json.loads(run_cli("push", local_model, NAME, "--json").stdout)
    files = get_remote_files(mock_hub, result["revision"])
    assert mock_hub.repositories["model", NAME].private
    assert result["private"]
    assert set(result["files"]) == {path.name for path in (STORED / "v2" / "model").iterdir()}
    assert set(files) == {*result["files"], ".gitattributes"}
    assert result["bytes"] == sum(len(files[name]) for name in result["files"])
    assert f"-m {NAME}\n".encode() in files["README.md"]
    expected, actual = (cutline.load(model).caption(IMAGE) for model in (local_model, NAME))
    assert (actual, actual.confidence) == (expected, expected.confidence)


def test_only_the_required_files_are_downloaded(mock_hub, local_model):
    cutline.push(local_model, NAME)
    repository = mock_hub.repositories["model", NAME]
    repository.add_commit(repository.get_files() | {"demo.mp4": b"video"})
    assert open_model_metadata(NAME).split_records
    assert set(mock_hub.downloads) == {".cutline-files", "cutline.json", "split.jsonl"}
    open_model_directory(NAME, onnx_only=True)
    assert not [name for name in mock_hub.downloads if name.endswith(".safetensors")]
    assert open_model_directory(NAME).get_file("encoder.safetensors")
    assert "demo.mp4" not in mock_hub.downloads
    assert len(mock_hub.downloads) == len(set(mock_hub.downloads))


def test_files_of_any_name_are_uploaded_and_downloaded(mock_hub, local_model):
    (local_model / "index").mkdir()
    (local_model / "index" / "part[0].bin").write_bytes(b"vectors")
    add_manifest_entry(local_model, "index/part[0].bin")
    cutline.push(local_model, NAME)
    assert open_model_directory(NAME).get_file("index/part[0].bin").read_bytes() == b"vectors"


def test_each_revision_loads_its_own_files(mock_hub, local_model):
    first = cutline.push(local_model, NAME)
    assert cutline.load(NAME).directory.config.export_precision is None
    cutline.push(local_model, f"{NAME}@release/1")
    cutline.push(STORED / "v2" / "export", NAME)
    assert "captioner.safetensors" not in get_remote_files(mock_hub)
    for model_id, is_export in {
        NAME: True,
        f"hf://{NAME}": True,
        f"{NAME}@{first.revision}": False,
        f"{NAME}@release/1": False,
    }.items():
        assert bool(cutline.load(model_id).directory.config.export_precision) == is_export
    with pytest.raises(CutlineError, match="no branch, tag or commit 'absent'"):
        cutline.load(f"{NAME}@absent")


def test_downloaded_model_loads_offline(mock_hub, local_model, monkeypatch):
    cutline.push(local_model, NAME)
    expected = cutline.load(NAME).caption(IMAGE)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    mock_hub.requests.clear()
    assert cutline.load(NAME).caption(IMAGE) == expected
    assert not mock_hub.requests


@pytest.mark.parametrize(("private", "message"), [(True, "is private"), (False, "is public")])
def test_visibility_must_match_an_existing_repository(mock_hub, local_model, private, message):
    repository = mock_hub.add_repository(NAME, {}, private=private)
    with pytest.raises(CutlineError, match=message):
        cutline.push(local_model, NAME, public=private)
    assert repository.get_files() == {}
    assert cutline.push(local_model, NAME, public=not private).private == private


def test_stored_captions_are_published_only_on_request(mock_hub, local_model, monkeypatch):
    monkeypatch.setattr(ModelDirectory, "contains_captions", True)
    with pytest.raises(CutlineError, match="publish_captions=True"):
        cutline.push(local_model, NAME, public=True)
    assert not mock_hub.requests
    cutline.push(local_model, "owner/private")
    cutline.push(local_model, NAME, public=True, publish_captions=True)
    assert not mock_hub.repositories["model", NAME].private


def test_other_files_of_the_repository_are_kept(mock_hub, local_model):
    mock_hub.add_repository(NAME, {"README.md": b"Mine", "LICENSE": b"MIT"}, private=True)
    with pytest.raises(CutlineError, match=r"README\.md\. Pass overwrite=True"):
        cutline.push(local_model, NAME)
    assert get_remote_files(mock_hub)["README.md"] == b"Mine"
    cutline.push(local_model, NAME, overwrite=True)
    cutline.push(local_model, NAME)
    assert get_remote_files(mock_hub)["LICENSE"] == b"MIT"


def test_format_1_is_uploaded_without_its_training_data(mock_hub, tmp_path):
    model = shutil.copytree(STORED / "v1" / "model", tmp_path / "old")
    (model / "report.html").write_text("<img alt='card-002.jpg'>")
    cutline.push(model, NAME)
    assert not [name for name, data in get_remote_files(mock_hub).items() if b"card-0" in data]
    assert open_model_metadata(NAME).split_records == ModelDirectory.open(model).split_records


@pytest.mark.parametrize(
    ("damage_model", "message"),
    [
        (lambda model: (model / "step.onnx").unlink(), r"step\.onnx is missing"),
        (lambda model: (model / ".cutline-files").unlink(), "copy that hidden file"),
        (lambda model: (model / "cutline.json").unlink(), "not a Cutline model"),
        (lambda model: add_manifest_entry(model, "../notes.txt"), "outside the model"),
    ],
)
def test_invalid_model_is_rejected_before_any_request(mock_hub, local_model, damage_model, message):
    damage_model(local_model)
    with pytest.raises(CutlineError, match=message):
        cutline.push(local_model, NAME)
    assert not mock_hub.requests


@pytest.mark.parametrize(
    ("token", "repository", "message"),
    [
        ("", NAME, "requires a token.*hf auth login"),
        ("hf_expired", NAME, "status 401: Invalid credentials.*hf auth login"),
        (TOKEN, "cards", "must be OWNER/NAME"),
    ],
)
def test_failed_upload_names_its_cause(
    mock_hub, local_model, monkeypatch, token, repository, message
):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(CutlineError, match=message):
        cutline.push(local_model, repository)
    assert not mock_hub.repositories


@pytest.mark.parametrize(
    ("access", "message"),
    [("gated", "is gated.*hf auth login"), ("private", "If it is private.*hf auth login")],
)
def test_restricted_repository_requires_a_login(
    mock_hub, local_model, monkeypatch, access, message
):
    mock_hub.add_repository(NAME, local_model, **{access: True})
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(CutlineError, match=message):
        cutline.load(NAME)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert cutline.load(NAME).caption(IMAGE) == cutline.load(local_model).caption(IMAGE)


def test_repository_without_a_model_is_named_as_such(mock_hub):
    mock_hub.add_repository(NAME, {"README.md": b"Empty"})
    with pytest.raises(CutlineError, match=f"'{NAME}' is not a Cutline model"):
        cutline.load(NAME)
