"""Tracing of a stack of identical blocks in the time that one block takes.

The exporter spends seconds on each layer. So the model is traced with a placeholder node for each
block, one block is traced alone, and a copy of its graph with the layer's weights replaces each
placeholder.
"""

from collections.abc import Iterator, Mapping, Sequence

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from cutline.models.llama import BlockOutputs
from cutline.onnx_graphs.templates import WEIGHT_PREFIX, get_weights

_DOMAIN, _OP_TYPE = "cutline", "Block"


class LlamaBlockPlaceholder(nn.Module):
    """Has the methods of `LlamaBlock`, and returns tensors of the same shapes."""

    def __init__(self, num_kv_heads: int, head_size: int) -> None:
        super().__init__()
        self._num_kv_heads, self._head_size = num_kv_heads, head_size

    def forward(self, *inputs: Tensor) -> BlockOutputs:
        image_count, length, _ = inputs[0].shape
        return _emit_node(inputs, (image_count, self._num_kv_heads, length, self._head_size))

    def decode_step(self, *inputs: Tensor) -> BlockOutputs:
        *leading_sizes, length, head_size = inputs[-1].shape
        return _emit_node(inputs, (*leading_sizes, length + 1, head_size))


def _emit_node(inputs: Sequence[Tensor], key_shape: Sequence[int]) -> BlockOutputs:
    hidden_states, keys, values = torch.onnx.ops.symbolic_multi_out(
        f"{_DOMAIN}::{_OP_TYPE}",
        inputs,
        dtypes=[torch.float32] * 3,
        shapes=[inputs[0].shape, key_shape, key_shape],
        version=1,
    )
    return hidden_states, keys, values


def get_linear_names(module_name: str) -> tuple[str, str]:
    """Return the names of the input and the output of a block's linear module in the graph."""
    return f"{module_name}.input", f"{module_name}.output"


def expand_placeholders(
    model: onnx.ModelProto, block_graph: onnx.GraphProto, blocks: Sequence[nn.Module]
) -> None:
    """Replace the placeholders of `model`, in order, by `block_graph` with the weights of `blocks`.

    `block_graph` must be a template of one block.
    """
    graph, layers = model.graph, enumerate(blocks)
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        if node.domain == _DOMAIN:
            layer, block = next(layers)
            nodes += _instantiate_block(graph, block_graph, node, layer, get_weights(block))
        else:
            nodes.append(node)
    opsets = [opset for opset in model.opset_import if opset.domain != _DOMAIN]
    for field, values in ((graph.node, nodes), (model.opset_import, opsets)):
        del field[:]
        field.extend(values)


def _instantiate_block(
    graph: onnx.GraphProto,
    block_graph: onnx.GraphProto,
    placeholder: onnx.NodeProto,
    layer: int,
    weights: Mapping[str, Tensor],
) -> Iterator[onnx.NodeProto]:
    """Add the layer's initializers and shapes to `graph`, and yield its nodes."""
    names = {"": ""}  # an omitted optional input
    for values, outer_names in (
        (block_graph.input, placeholder.input),
        (block_graph.output, placeholder.output),
    ):
        names |= {value.name: name for value, name in zip(values, outer_names, strict=False)}

    def rename(name: str) -> str:
        return names.get(name, f"blocks.{layer}.{name.removeprefix(WEIGHT_PREFIX)}")

    transposed_weights = {
        node.output[0]: node.input[0]
        for node in block_graph.node
        if node.op_type == "Transpose" and node.input[0] in weights
    }
    shapes = {value.name: value.type for value in (*block_graph.input, *block_graph.value_info)}
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in block_graph.initializer}
    for name, array in (constants | {name: weights[name].numpy() for name in weights}).items():
        graph.initializer.append(numpy_helper.from_array(array, rename(name)))
    for source in block_graph.node:
        inputs = list(map(rename, source.input))
        if source.op_type == "MatMul" and (weight := transposed_weights.get(source.input[1])):
            input_name, output_name = get_linear_names(rename(weight).removesuffix(".weight"))
            yield helper.make_node("Identity", inputs[:1], [input_name])
            inputs[0], names[source.output[0]] = input_name, output_name
            # The shape tells the quantizer that this is a product of [batch, tokens, channels].
            rank = len(shapes[source.input[0]].tensor_type.shape.dim)
            graph.value_info.append(
                helper.make_tensor_value_info(input_name, onnx.TensorProto.FLOAT, [None] * rank)
            )
        node = helper.make_node(source.op_type, inputs, list(map(rename, source.output)))
        node.attribute.extend(source.attribute)
        yield node
