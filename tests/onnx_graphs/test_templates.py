"""A cached template gives each model its own weights and sizes, and never outlives its code."""

import importlib.util
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import torch
from support import compute_logits

from cutline.inference.onnx_backend import OnnxDecoder
from cutline.models.captioner import Captioner
from cutline.models.config import CaptionerConfig
from cutline.models.decoder_state import DecoderInputs
from cutline.models.model_directory import PREFILL_GRAPH, STEP_GRAPH
from cutline.onnx_graphs import templates
from cutline.onnx_graphs.conversion import export_captioner

CONFIG = CaptionerConfig(5, 8, 12, 20, 16, 2, 2, 32)


def test_models_that_differ_in_vocabulary_and_length_share_a_template(tmp_path):
    graph_paths = tmp_path / PREFILL_GRAPH, tmp_path / STEP_GRAPH
    torch.manual_seed(0)
    features, first_captioner = torch.randn(1, 5, 8), Captioner(CONFIG)
    random_state = torch.get_rng_state()
    export_captioner(first_captioner, *graph_paths)
    assert torch.equal(torch.get_rng_state(), random_state)
    for vocab_size, max_positions in ((16, 16), (5000, 3)):
        config = replace(CONFIG, vocab_size=vocab_size, max_positions=max_positions)
        captioner = Captioner(config).eval().requires_grad_(False)
        captioner.lexical_prior.word_embeddings.normal_()
        with mock.patch("torch.onnx.export", side_effect=AssertionError("traced again")):
            export_captioner(captioner, *graph_paths)
        state = OnnxDecoder.open(tmp_path).prefill(DecoderInputs(features.numpy()), 1)
        scores, token_ids = state.compute_top_k(np.array([[vocab_size - 1]]), vocab_size)
        expected = compute_logits(captioner, features, [vocab_size - 1])[0].log_softmax(-1)
        np.testing.assert_allclose(scores[0, 0], expected[token_ids[0, 0]], atol=1e-5)


def test_changed_source_and_corrupt_entries_are_traced_again(empty_cache, tmp_path):
    package = shutil.copytree(Path(templates.__file__).parents[1], tmp_path / "cutline")
    trace = mock.Mock(return_value=[onnx.ModelProto(doc_string="traced")])

    def count_traces_after_import():
        spec = importlib.util.spec_from_file_location("copy", package / "onnx_graphs/templates.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        assert module.get_or_trace_templates(CONFIG, trace) == trace.return_value
        return trace.call_count

    assert [count_traces_after_import(), count_traces_after_import()] == [1, 1]
    next(empty_cache.rglob("*.onnx")).write_bytes(b"")
    assert count_traces_after_import() == 2
    with (package / "models" / "layers.py").open("a") as source:
        source.write("EPSILON = 1\n")
    assert count_traces_after_import() == 3
