import json
import socket

import pytest
import torch
from safetensors.torch import load_file
from skip_policy import NO_GPU
from support import run_cli

import cutline
from cutline.training.distributed import ProcessGroup

NO_NOISE_SETTINGS = ["dropout=0", "feature_dropout=0", "feature_noise=0"]
# A batch of 7 rows never shards evenly, and the last batch leaves some process with no row.
SHORT_RUN_SETTINGS = ["epochs=2", "batch_captions=7", "self_critical.epochs=1", "batch_pictures=7"]
# A thread of the process group that outlives the command can abort the process at exit.
THREAD_LISTING_SCRIPT = """import atexit, pathlib, sys
@atexit.register
def print_thread_names():
    for name in pathlib.Path("/proc/self/task").glob("*/comm"):
        sys.stderr.write(name.read_text())
from cutline.cli.app import main
del sys.argv[1:3]
main()
"""


def run_torchrun(process_count, deck, output, recipe, settings, device):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        str(port),
    ]
    options = [f"--set={setting}" for setting in settings]
    arguments = [
        "train",
        deck,
        "-o",
        output,
        "--recipe",
        recipe,
        "--device",
        device,
        "--json",
        *options,
    ]
    (script := output.with_suffix(".py")).write_text(THREAD_LISTING_SCRIPT)
    process = run_cli(
        *arguments, python=[*launcher, "--nproc-per-node", str(process_count), script], timeout=600
    )
    assert process.returncode == 0, process.stderr
    assert "gloo_runloop" not in process.stderr
    return json.loads(process.stdout)  # parses only if a single process printed


def list_losses(history):
    return [epoch[split]["loss"] for epoch in history for split in ("train", "validation")]


def test_data_parallelism_with_accumulation_matches_a_single_process(deck, recipe, tmp_path):
    settings = [*NO_NOISE_SETTINGS, *SHORT_RUN_SETTINGS]
    single = cutline.train(
        deck, tmp_path / "single", recipe=recipe, settings=settings, device="cpu"
    )
    distributed = run_torchrun(
        2, deck, tmp_path / "distributed", recipe, [*settings, "accumulation=2"], "cpu"
    )
    # CPUs with bfloat16 train in it, and its rounding depends on the batch shape.
    tolerance = 2e-2 if torch.cpu.get_capabilities().get("avx512_bf16") else 1e-4
    assert list_losses(distributed["history"]) == pytest.approx(
        list_losses(single.history), rel=tolerance
    )
    expected_reward = single.self_critical.history[0]["train"]["reward"]
    actual_reward = distributed["self_critical"]["history"][0]["train"]["reward"]
    assert actual_reward == pytest.approx(expected_reward, rel=10 * tolerance)
    first, second = (
        load_file(tmp_path / name / "captioner.safetensors") for name in ("single", "distributed")
    )
    name = "decoder.words.weight"
    assert (first[name] - second[name]).norm() < 10 * tolerance * first[name].norm()


@pytest.mark.parametrize("projector", ["grid", "queries", "informative", "linear"])
def test_unfrozen_encoder_trains_in_mixed_precision(
    deck, recipe, tiny_checkpoints, monkeypatch, projector
):
    monkeypatch.setattr("cutline.utils.torch_devices.has_fast_bfloat16", lambda device: True)
    settings = {"unfreeze": "all", "bridge": projector, "tokens": 1, "rate": 0.01}
    if projector == "linear":
        settings |= {"tokens": 0, "decoder": tiny_checkpoints["decoder"]}
    assert cutline.overfit(deck, pictures=2, recipe=recipe, settings=settings).passed


def test_map_returns_sharded_results_in_input_order(monkeypatch):
    monkeypatch.setattr(ProcessGroup, "gather", lambda self, shard: [["a", "d"], shard, ["c"]])
    assert ProcessGroup("cpu", rank=1, world_size=3).map(str.upper, "abcde") == list("aBcdE")


@pytest.mark.gpu
def test_gpu_trained_model_runs_on_cpu(deck, recipe, tmp_path):
    run = cutline.train(deck, tmp_path / "model", recipe=recipe)
    assert cutline.load(run.model).device_config.device != "cpu"
    for device in ("auto", "cpu"):
        assert cutline.evaluate(run.model, deck, facts=["type"], device=device).facts["type"] > 0.8


@pytest.mark.gpu
def test_vit_gpt2_fine_tunes_the_whole_encoder_on_gpu(deck, tiny_checkpoints, tmp_path):
    settings = tiny_checkpoints | {"rate": 3e-3, "epochs": 30}
    run = cutline.train(deck, tmp_path / "model", recipe="vit-gpt2", settings=settings)
    assert 'unfreeze = "all"' in (run.model / "recipe.toml").read_text()
    for device in ("auto", "cpu"):
        assert cutline.evaluate(run.model, deck, facts=["type"], device=device).facts["type"] > 0.8


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason=NO_GPU)
def test_torchrun_trains_both_phases_on_every_gpu(deck, recipe, tmp_path):
    settings = [*SHORT_RUN_SETTINGS, "unfreeze=1", "accumulation=2", "baseline=greedy"]
    run = run_torchrun(torch.cuda.device_count(), deck, tmp_path / "m", recipe, settings, "cuda")
    assert run["history"][1]["validation"]["loss"] < run["history"][0]["validation"]["loss"]
    assert run["self_critical"]["history"][0]["train"]["reward"] > 0
