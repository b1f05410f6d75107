"""Quantization calibration: record the activations of float graphs, and choose smoothing.

A few channels of a language model hold outliers a hundred times larger than the rest, for any
input. Centering the channels, migrating part of their scale into the weights (as in SmoothQuant)
and computing a few principal components in float leave the int8 range to the other channels.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from cutline.onnx_graphs.conversion import save_graph
from cutline.onnx_graphs.quantization import (
    GELU_MIN_MAGNITUDE,
    GELU_ZERO_POINT,
    WEIGHT_LIMIT,
    Floats,
    MatMulNode,
    SmoothingCalibration,
    find_matmul_nodes,
    quantize_graph,
    quantize_matrix,
)
from cutline.onnx_graphs.sessions import SessionFactory, SessionPool

type Calibrations = Mapping[str, Mapping[str, SmoothingCalibration]]
"""By graph file name, then by MatMul output name."""
type NodeId = tuple[str, str]
"""A graph file name and a MatMul output name."""

_ROWS_PER_RUN, _MAX_ROWS, _MAX_COLUMNS = 48, 512, 512
_COMPONENT_COUNT = 8
_MAX_ERROR_RATIO = 0.8  # a more expensive scheme must reduce the error to below this fraction
MAX_RELATIVE_ERROR = 0.05


class _RecordingSessionPool(SessionPool):
    """Records a sample of each MatMul's input rows. It acts as its own session, in one thread."""

    def __init__(self, graph_path: Path, temporary_directory: Path) -> None:
        model = onnx.load(graph_path)
        self.activations: dict[str, list[Floats]] = defaultdict(list)
        self._output_count = len(model.graph.output)
        self._names = sorted({node.input_name for node in find_matmul_nodes(model.graph).values()})
        for name in self._names:
            model.graph.node.append(helper.make_node("Identity", [name], [f"{name}.recorded"]))
            model.graph.output.append(
                helper.make_tensor_value_info(f"{name}.recorded", TensorProto.FLOAT, None)
            )
        save_graph(model, instrumented_path := temporary_directory / f"recording-{graph_path.name}")
        super().__init__(instrumented_path)
        self._rng = np.random.default_rng(0)

    def get_session(self, thread_count: int) -> Any:
        self._session = super().get_session(thread_count)
        return self

    def get_outputs(self) -> list[Any]:
        return list(self._session.get_outputs()[: self._output_count])

    def run(self, output_names: None, inputs: Mapping[str, Any]) -> list[Any]:
        outputs = self._session.run(output_names, inputs)
        for name, activation in zip(self._names, outputs[self._output_count :], strict=True):
            rows = activation.reshape(-1, activation.shape[-1])
            self.activations[name].append(rows[self._rng.permutation(len(rows))[:_ROWS_PER_RUN]])
        return list(outputs[: self._output_count])


def calibrate_graphs(
    run_samples: Callable[[SessionFactory], object], temporary_directory: Path
) -> Calibrations:
    """Calibrate each graph that `run_samples` opens with the factory and runs, in one thread."""
    activations: dict[Path, Mapping[str, list[Floats]]] = {}

    def open_recording_pool(graph_path: Path) -> SessionPool:
        pool = _RecordingSessionPool(graph_path, temporary_directory)
        activations[graph_path] = pool.activations
        return pool

    run_samples(open_recording_pool)
    return {
        graph_path.name: {
            name: calibrate_matmul(node, np.concatenate(recorded[node.input_name]))
            for name, node in find_matmul_nodes(onnx.load(graph_path).graph).items()
        }
        for graph_path, recorded in activations.items()
    }


def calibrate_matmul(node: MatMulNode, activations: Floats) -> SmoothingCalibration:
    """Fit each scheme on half of `activations` [rows, channels], and compare on the other half."""
    activations = activations[np.random.default_rng(0).permutation(len(activations))[:_MAX_ROWS]]
    matrix, mean = node.matrix, activations.mean(0)
    fit_rows, test_rows = activations[::2] - mean, activations[len(activations) > 1 :: 2] - mean
    weight_peaks = _apply_floor(np.abs(matrix).max(1))
    columns = matrix[:, :: -(-matrix.shape[1] // _MAX_COLUMNS)]
    exact = test_rows @ columns
    # A norm or a softmax follows, and either removes the mean over channels.
    output_norm = float(np.linalg.norm(exact - exact.mean(1, keepdims=True))) + 1e-9

    def compute_error(rows: Floats, weights: Floats, expected: Floats) -> float:
        codes, scales = quantize_matrix(weights, WEIGHT_LIMIT)
        return float(np.linalg.norm(rows @ (codes * scales) - expected)) / output_norm

    def fit_smoothing(components: Floats | None) -> SmoothingCalibration:
        fit_residual, test_residual = (
            rows if components is None else rows - rows @ components @ components.T
            for rows in (fit_rows, test_rows)
        )
        scale = np.sqrt(_apply_floor(np.abs(fit_residual).max(0)) / weight_peaks)
        quantized = _simulate_quantization(np.asarray(test_residual / scale), follows_gelu=False)
        error = compute_error(quantized, columns * scale[:, None], test_residual @ columns)
        return SmoothingCalibration(mean, scale, error, components)

    unsmoothed = _simulate_quantization(test_rows + mean, node.follows_gelu) - mean
    best = SmoothingCalibration(mean, None, compute_error(unsmoothed, columns, exact))
    for candidate in map(fit_smoothing, (None, _compute_principal_components(fit_rows))):
        best = candidate if candidate.error < _MAX_ERROR_RATIO * best.error else best
    return best


def sort_by_error(calibrations: Calibrations) -> list[NodeId]:
    """Return every calibrated node, in descending order of error."""
    nodes = [(graph, name) for graph in calibrations for name in calibrations[graph]]
    return sorted(nodes, key=lambda node: -calibrations[node[0]][node[1]].error)


def select_inaccurate_nodes(calibrations: Calibrations) -> set[NodeId]:
    """Return the nodes whose int8 error is so large that they must always be computed in float."""
    return {
        (graph, name)
        for graph, name in sort_by_error(calibrations)
        if calibrations[graph][name].error > MAX_RELATIVE_ERROR
    }


def write_int8_graphs(
    float_directory: Path,
    output_directory: Path,
    calibrations: Calibrations,
    float_nodes: Collection[NodeId],
) -> None:
    for graph_name, graph_calibrations in calibrations.items():
        model = onnx.load(float_directory / graph_name)
        float_names = {name for graph, name in float_nodes if graph == graph_name}
        quantize_graph(model, graph_calibrations, float_names)
        save_graph(model, output_directory / graph_name)


def _compute_principal_components(rows: Floats) -> Floats:
    """Return orthonormal [channels, components]. With few rows, this is much faster than an SVD."""
    _, eigenvectors = np.linalg.eigh(rows.astype(np.float64) @ rows.T.astype(np.float64))
    return np.linalg.qr(rows.T @ eigenvectors[:, : -_COMPONENT_COUNT - 1 : -1])[0].astype(
        np.float32
    )


def _apply_floor(peaks: Floats) -> Floats:
    """Bound `peaks` from below, because a channel idle in calibration may be active later."""
    return np.maximum(peaks, np.float32(0.3 * peaks.mean() + 1e-6))


def _simulate_quantization(rows: Floats, follows_gelu: bool) -> Floats:
    """Round `rows` to 8 bits and back, with one scale per row, as the int8 graph does."""
    levels = 255 - GELU_ZERO_POINT if follows_gelu else 127
    min_scale = GELU_MIN_MAGNITUDE / GELU_ZERO_POINT if follows_gelu else 1e-12
    scale = np.maximum(np.abs(rows).max(1, keepdims=True) / levels, min_scale)
    return np.asarray(np.rint(rows / scale) * scale, np.float32)
