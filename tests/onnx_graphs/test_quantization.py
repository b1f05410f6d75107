"""The accuracy of int8 MatMul nodes on activations with outliers."""

from copy import deepcopy

import numpy as np
import onnx
import torch

from cutline.onnx_graphs.calibration import calibrate_matmul
from cutline.onnx_graphs.quantization import find_matmul_nodes, quantize_graph
from cutline.onnx_graphs.sessions import open_session
from cutline.onnx_graphs.tracing import trace_module


def test_int8_handles_an_outlier_token_without_saturating(tmp_path):
    torch.manual_seed(0)
    layer, tokens = torch.nn.Linear(64, 16, bias=False), torch.randn(1, 10, 64)
    layer.weight.data[0] = 1  # maximal weights times the maximal inputs below could saturate
    tokens[0, 0] = 1000
    graph = trace_module(layer, {"tokens": tokens}, ["result"])
    quantize_graph(graph)
    assert "MatMul" not in {node.op_type for node in graph.graph.node}
    onnx.save(graph, tmp_path / "int8.onnx")
    [actual] = open_session(tmp_path / "int8.onnx", 1).run(None, {"tokens": tokens.numpy()})
    expected = layer(tokens).detach().numpy()
    assert (
        np.linalg.norm(actual - expected, axis=2) / np.linalg.norm(expected, axis=2)
    ).max() < 0.03


def test_smoothing_handles_outlier_channels(tmp_path):
    torch.manual_seed(0)
    layer, tokens = torch.nn.Linear(64, 48, bias=False), torch.randn(20, 10, 64)
    tokens[..., 3] += 500
    tokens += 80 * torch.randn(20, 10, 1) * (torch.arange(64) % 16 == 0)
    graph = trace_module(layer, {"tokens": tokens[:1]}, ["result"])
    expected = layer(tokens).detach().numpy()
    [(name, node)] = find_matmul_nodes(graph.graph).items()
    calibrations = {name: calibrate_matmul(node, tokens[10:].flatten(0, 1).numpy())}

    def compute_error(*options):
        quantize_graph(quantized := deepcopy(graph), *options)
        assert quantized.ByteSize() < graph.ByteSize()
        onnx.save(quantized, tmp_path / "int8.onnx")
        [actual] = open_session(tmp_path / "int8.onnx", 1).run(None, {"tokens": tokens[:1].numpy()})
        return np.abs(actual - expected[:1]).mean()

    assert compute_error(calibrations, {name}) < compute_error(calibrations) < compute_error() / 20
