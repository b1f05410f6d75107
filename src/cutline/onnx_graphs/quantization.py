"""Dynamic int8 quantization of MatMul nodes, with per-token and per-output-channel scales.

ONNX Runtime's dynamic quantization uses one scale for the whole input. A vision transformer has a
few tokens with very large activations, which would then round the other tokens to zero.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

Floats = NDArray[np.float32]

# Without VNNI, x86 sums pairs of byte products in int16, where 2 * 255 * 64 is the largest to fit.
WEIGHT_LIMIT = 64

# GELU's minimum is -0.17, so its output is quantized asymmetrically, mostly above zero.
GELU_MIN_MAGNITUDE = 0.17
GELU_ZERO_POINT = 16

_MIN_TOKEN_COUNT = 8
_MIN_EMBEDDING_ROWS = 2048


@dataclass(frozen=True)
class MatMulNode:
    """A product of activations [batch, tokens, channels] and a constant weight matrix."""

    input_name: str
    weights: onnx.TensorProto
    is_transposed: bool
    input_shape: list[int]
    """0 stands for a dynamic axis."""
    follows_gelu: bool

    @property
    def matrix(self) -> Floats:
        """[input channels, output channels]"""
        stored = numpy_helper.to_array(self.weights)
        return stored.T if self.is_transposed else stored


@dataclass(frozen=True)
class SmoothingCalibration:
    """The statistics of a MatMul's input channels, and the smoothing chosen from them."""

    mean: Floats
    scale: Floats | None
    """If set, the input is centered and divided by this, and the weights are multiplied by it."""
    error: float
    """The remaining quantization error, relative to the norm of the output."""
    components: Floats | None = None
    """[channels, components]: the input's projection on these is multiplied in float."""


def find_matmul_nodes(graph: onnx.GraphProto) -> dict[str, MatMulNode]:
    """Return the quantizable MatMul nodes by output name."""
    weights = {
        tensor.name: (tensor, False) for tensor in graph.initializer if len(tensor.dims) == 2
    }
    for node in graph.node:
        if node.op_type == "Transpose" and node.input[0] in weights:
            weights[node.output[0]] = weights[node.input[0]][0], True
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info)
    }
    gelu_outputs = {node.output[0] for node in graph.node if node.op_type == "Gelu"}
    return {
        node.output[0]: MatMulNode(left, *weights[right], shapes[left], left in gelu_outputs)
        for node in graph.node
        if node.op_type == "MatMul"
        for left, right in [node.input]
        if right in weights and len(shapes.get(left, ())) == 3
    }


def quantize_matrix(matrix: Floats, limit: int) -> tuple[NDArray[np.int8], Floats]:
    """Return integer codes from `-limit` to `limit`, and one scale per column."""
    scales = np.maximum(np.abs(matrix).max(axis=0), 1e-12) / limit
    return np.rint(matrix / scales).astype(np.int8), scales.astype(np.float32)


def quantize_graph(
    model: onnx.ModelProto,
    calibrations: Mapping[str, SmoothingCalibration] | None = None,
    float_names: Collection[str] = (),
) -> None:
    """Quantize, in place, the MatMul nodes in `calibrations` and the embedding tables.

    Nodes in `float_names` store int8 weights but compute in float. Without `calibrations`, quantize
    every MatMul whose input has a fixed length of `_MIN_TOKEN_COUNT` tokens or more.
    """
    graph, matmuls = model.graph, find_matmul_nodes(model.graph)
    tables = {
        tensor.name: tensor
        for tensor in graph.initializer
        if calibrations and len(tensor.dims) == 2 and tensor.dims[0] >= _MIN_EMBEDDING_ROWS
    }
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        name = node.output[0]
        builder, matmul = _SubgraphBuilder(graph, name), matmuls.get(name)
        if matmul and calibrations and name in calibrations:
            _build_matmul(builder, matmul, calibrations[name], name in float_names)
        elif matmul and calibrations is None and matmul.input_shape[1] >= _MIN_TOKEN_COUNT:
            _build_matmul(builder, matmul, None, compute_in_float=False)
        elif node.op_type == "Gather" and node.input[0] in tables:
            _build_lookup(builder, numpy_helper.to_array(tables[node.input[0]]), node.input[1])
        nodes += builder.finish_nodes() or [node]
    # Remove the nodes and float initializers that no output depends on any more.
    live_names = {output.name for output in graph.output}
    for node in reversed(nodes):
        if not live_names.isdisjoint(node.output):
            live_names.update(node.input)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in live_names:
            del graph.initializer[index]
    del graph.node[:]
    graph.node.extend(node for node in nodes if not live_names.isdisjoint(node.output))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))


class _SubgraphBuilder:
    """Collects the nodes that replace one node. The last of them takes over its output name."""

    def __init__(self, graph: onnx.GraphProto, output_name: str) -> None:
        self._graph, self._output_name = graph, output_name
        self._nodes: list[onnx.NodeProto] = []

    def add_constant(self, value: object, dtype: type[np.generic] = np.float32) -> str:
        name = f"{self._output_name}.constant{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._output_name}.{op_type}{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def finish_nodes(self) -> list[onnx.NodeProto]:
        if self._nodes:
            self._nodes[-1].output[0] = self._output_name
        return self._nodes


def _build_matmul(
    builder: _SubgraphBuilder,
    matmul: MatMulNode,
    calibration: SmoothingCalibration | None,
    compute_in_float: bool,
) -> None:
    add_node, add_constant = builder.add_node, builder.add_constant
    matrix, activations, float_terms = matmul.matrix, matmul.input_name, []
    smoothing = calibration.scale if calibration else None
    smoothed_matrix = matrix if smoothing is None else matrix * smoothing[:, None]
    codes, scales = quantize_matrix(smoothed_matrix, 127 if compute_in_float else WEIGHT_LIMIT)
    if calibration and smoothing is not None:
        activations = add_node("Sub", activations, add_constant(calibration.mean))
        if (components := calibration.components) is not None:
            projection = add_node("MatMul", activations, add_constant(components))
            activations = add_node(
                "Sub", activations, add_node("MatMul", projection, add_constant(components.T))
            )
            float_terms = [add_node("MatMul", projection, add_constant(components.T @ matrix))]
        activations = add_node("Mul", activations, add_constant(1 / smoothing))
    weights = add_constant(codes, np.int8)
    if compute_in_float:
        # ONNX Runtime constant-folds the Cast and the Mul when it opens the graph.
        dequantized = add_node(
            "Mul", add_node("Cast", weights, to=TensorProto.FLOAT), add_constant(scales)
        )
        output = add_node("MatMul", activations, dequantized)
    else:
        is_asymmetric = matmul.follows_gelu and smoothing is None
        output = _build_integer_matmul(
            builder, activations, matmul.input_shape, is_asymmetric, weights, scales
        )
    if calibration:  # bias correction, which makes the output exact for the mean input
        residual = matrix - codes * scales if smoothing is None else matrix
        for term in (add_constant(calibration.mean @ residual), *float_terms):
            output = add_node("Add", output, term)


def _build_integer_matmul(
    builder: _SubgraphBuilder,
    activations: str,
    input_shape: list[int],
    is_asymmetric: bool,
    weights: str,
    weight_scales: Floats,
) -> str:
    add_node, add_constant = builder.add_node, builder.add_constant
    zero_point = GELU_ZERO_POINT if is_asymmetric else 128
    magnitudes = activations if is_asymmetric else add_node("Abs", activations)
    peaks = add_node("ReduceMax", magnitudes, add_constant([2], np.int64))
    token_scales = add_node(
        "Max",
        add_node("Mul", peaks, add_constant(1 / (255 - zero_point))),
        add_constant(GELU_MIN_MAGNITUDE / zero_point if is_asymmetric else 1e-12),
    )
    # With a static shape, per-axis QuantizeLinear scales and rounds in one pass.
    if input_shape[0] == 1 and (token_count := input_shape[1]):
        flat_scales = add_node("Reshape", token_scales, add_constant([token_count], np.int64))
        zero_points = add_constant([zero_point] * token_count, np.uint8)
        codes = add_node("QuantizeLinear", activations, flat_scales, zero_points)
    else:
        scaled = add_node("Div", activations, token_scales)
        codes = add_node(
            "QuantizeLinear", scaled, add_constant(1), add_constant(zero_point, np.uint8)
        )
    unscaled = add_node(
        "MatMulIntegerToFloat",
        codes,
        weights,
        add_constant(1),
        add_constant(weight_scales),
        add_constant(zero_point, np.uint8),
        domain="com.microsoft",
    )
    return add_node("Mul", unscaled, token_scales)


def _build_lookup(builder: _SubgraphBuilder, table: Floats, token_ids: str) -> None:
    codes, scales = quantize_matrix(table.T, 127)
    rows = builder.add_node("Gather", builder.add_constant(codes.T, np.int8), token_ids)
    row_scales = builder.add_node("Gather", builder.add_constant(scales[:, None]), token_ids)
    builder.add_node("Mul", builder.add_node("Cast", rows, to=TensorProto.FLOAT), row_scales)
