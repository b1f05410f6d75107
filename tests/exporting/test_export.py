"""ONNX exports: the int8 cost limit, and running without torch."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from support import read_directory_contents

import cutline
from cutline import CutlineError
from cutline.exporting import quantization_check


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    return cutline.export(model, tmp_path_factory.mktemp("export") / "int8")


@pytest.fixture(scope="module")
def images(deck):
    return sorted(deck.glob("*.jpg"))[:40]


def list_op_types(directory):
    return [
        node.op_type for path in directory.glob("*.onnx") for node in onnx.load(path).graph.node
    ]


def test_int8_cost_is_measured_on_the_training_runs_validation_images(exported, run, deck):
    cost, directory = exported.cost, exported.folder
    assert cost.pictures == run.pictures["validation"]
    assert cost.cost <= 0.01
    assert json.loads((directory / "export.json").read_text())["cider"] == cost.cider
    scores = cutline.evaluate(directory, deck, split="validation").scores
    assert scores["cider"] == pytest.approx(cost.cider)
    assert list_op_types(directory).count("MatMulIntegerToFloat") == cost.products - cost.in_float
    assert not any(
        str(deck).encode() in content for content in read_directory_contents(directory).values()
    )


def test_float_export_matches_torch(model, images, tmp_path):
    float_export = cutline.export(model, tmp_path / "float", precision="fp32")
    assert {path.name for path in float_export.folder.glob("*.safetensors")} == {
        "checks.safetensors",
        "rectifier.safetensors",
    }
    expected = cutline.load(model, device="cpu", precision="float").caption(images)
    assert cutline.load(float_export.folder).caption(images) == expected


def test_matmuls_fall_back_to_float_until_the_cost_limit_is_met(model, deck, tmp_path, monkeypatch):
    """The patched export captions wrongly while over `max_int8_count` MatMuls are int8."""
    caption_samples = quantization_check._caption_samples

    def caption_with_int8_errors(export, samples, label):
        original = caption_samples(export, samples, label)
        int8_count = list_op_types(export.path).count("MatMulIntegerToFloat")
        return dict.fromkeys(original, "no") if int8_count > max_int8_count else original

    monkeypatch.setattr(quantization_check, "_caption_samples", caption_with_int8_errors)
    max_int8_count = 10
    cost = cutline.export(model, tmp_path / "mixed", data=deck, most_cost=1).cost
    assert cost.products - cost.in_float <= max_int8_count < cost.products
    assert cost.cost <= 1


def test_export_above_max_cost_fails_and_writes_nothing(model, deck, tmp_path, monkeypatch):
    """The cost's interval includes 0, and its estimate still exceeds the limit."""
    monkeypatch.setattr(quantization_check, "_FLOAT_FRACTIONS", ())
    cost = quantization_check.QuantizationCost(1, 1, 2, 1.0, 0.98, 0.02, (-0.1, 0.1), 0.5)
    monkeypatch.setattr(quantization_check, "_measure_cost", lambda *_: cost)
    with pytest.raises(CutlineError, match=r"exceeds most_cost=0\.01"):
        cutline.export(model, tmp_path / "out", data=deck, pictures=4)
    assert not list(tmp_path.glob("*out*"))


def test_explicit_max_cost_needs_validation_images(model, tmp_path, monkeypatch):
    monkeypatch.setattr(quantization_check, "load_validation_index", lambda _: [])
    with pytest.raises(CutlineError, match=r"Cannot check most_cost=0\.5"):
        cutline.export(model, tmp_path / "out", most_cost=0.5)
    assert not (tmp_path / "out").exists()


def test_export_captions_do_not_depend_on_the_batch(exported, images):
    loaded = cutline.load(exported.folder)
    assert loaded.caption(images) == [loaded.caption(image) for image in images]


def test_export_rejects_training_and_other_precisions(exported, deck, tmp_path):
    with pytest.raises(CutlineError, match="Pass the model that it was exported from"):
        cutline.train(deck, tmp_path / "more", from_model=exported.folder)
    with pytest.raises(CutlineError, match="runs in int8"):
        cutline.load(exported.folder, precision="float")


def test_export_runs_offline_in_the_documented_install_without_torch(
    exported, images, deck, tmp_path
):
    project, python = Path(__file__).parents[2], tmp_path / "venv" / "bin" / "python"
    if os.name == "nt":
        python = tmp_path / "venv" / "Scripts" / "python.exe"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile"]
    if subprocess.run([*pip, "--retries", "0", "tqdm"], check=False).returncode:
        pytest.skip("no package index")
    installed = (
        f"{package.name}=={package.version}\n" for package in importlib.metadata.distributions()
    )
    (constraints := tmp_path / "constraints.txt").write_text("".join(installed))
    requirements = ["-r", exported.folder / "requirements.txt", "-c", constraints]
    subprocess.run([*pip, *requirements], check=True)
    subprocess.run([*pip, "--no-deps", project], check=True)

    copied_export = shutil.copytree(exported.folder, tmp_path / "moved")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "CUTLINE_CACHE": str(tmp_path), "PYTHONPATH": ""}

    def run_python(*arguments):
        return subprocess.run([python, *arguments], env=offline, capture_output=True, text=True)

    assert "No module named 'torch'" in run_python("-c", "import torch").stderr
    captioning = run_python("-m", "cutline", "caption", images[0], "-m", copied_export)
    assert captioning.stdout.split("\t")[1].strip() == cutline.load(copied_export).caption(
        images[0]
    ), captioning.stderr
    assert run_python("-c", "import cutline; cutline.serve; cutline.classify.predict").stderr == ""
    training = run_python("-m", "cutline", "train", deck, "-o", tmp_path / "new")
    assert "needs the full install" in training.stderr
    assert "Traceback" not in training.stderr
