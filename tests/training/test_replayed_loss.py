import pytest
import torch
from safetensors.torch import load_file
from simulated_gpu import simulate_gpu
from skip_policy import NO_GPU

import cutline
from cutline.utils import cuda_graphs

NO_NOISE = dict.fromkeys(["feature_dropout", "feature_noise", "region_dropout", "augmentation"], 0)
SHORT_RUN = {"dropout": 0, "epochs": 1, "label_smoothing": 0.1, "refit": "never"}


@pytest.fixture(params=["compact", "unfrozen", "adapter"])
def options(request, recipe, tiny_smolvlm):
    if request.param == "adapter":
        names = {
            "adapter.name": tiny_smolvlm[0],
            "encoder": request.getfixturevalue("tiny_encoder"),
        }
        return {"recipe": "adapter", "settings": SHORT_RUN | names | {"precision": "float"}}
    unfreeze = "all" if request.param == "unfrozen" else 0
    return {"recipe": recipe, "settings": SHORT_RUN | NO_NOISE | {"unfreeze": unfreeze}}


def assert_graphs_match_eager(deck, directory, options, device, monkeypatch, tolerance):
    monkeypatch.setattr(cuda_graphs.ReplayedCall, "has_capture_failed", False)
    replayed = cutline.train(deck, directory / "replayed", device=device, **options)
    assert not cuda_graphs.ReplayedCall.has_capture_failed
    monkeypatch.setenv("CUTLINE_CUDA_GRAPHS", "0")
    eager = cutline.train(deck, directory / "eager", device=device, **options)
    for split, expected in eager.history[0].items():
        assert replayed.history[0][split] == pytest.approx(expected, rel=tolerance)
    actual, expected = (
        torch.cat([tensor.flatten() for tensor in load_file(path).values()])
        for path in (run.model / "captioner.safetensors" for run in (replayed, eager))
    )
    assert (actual - expected).norm() < 10 * tolerance * expected.norm()


def test_replayed_steps_give_the_weights_of_eager_steps(deck, options, tmp_path, monkeypatch):
    graphs = simulate_gpu(monkeypatch)
    assert_graphs_match_eager(deck, tmp_path, options, "cpu", monkeypatch, 1e-3)
    assert any(
        graph.replay_count > 1 and any("_foreach_copy" in str(call[0]) for call in graph.calls)
        for graph in graphs
    )


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason=NO_GPU)
def test_cuda_graphs_give_the_weights_of_eager_steps(deck, options, tmp_path, monkeypatch):
    assert_graphs_match_eager(deck, tmp_path, options, "cuda", monkeypatch, 3e-2)
