"""Addition of LoRA weights to a language model's step graph, in float beside its int8 products."""

from collections.abc import Mapping

import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from cutline.models.adapted_llama import pair_lora_weights
from cutline.onnx_graphs.repeated_blocks import get_linear_names


def add_lora_branches(graph: onnx.GraphProto, weights: Mapping[str, Tensor], scale: float) -> None:
    """Add `scale * B @ A @ input` to each linear module of `weights`, a PEFT state dict."""
    branches = {}
    for module_name, (down, up) in pair_lora_weights(weights).items():
        input_name, output_name = get_linear_names(module_name)
        branches[output_name] = input_name, down, scale * up
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if (output_name := node.output[0]) not in branches:
            continue
        node.output[0] = f"{output_name}.base"
        activations, *matrices = branches.pop(output_name)
        for label, matrix in zip(("down", "up"), matrices, strict=True):
            name = f"{output_name}.lora_{label}"
            # The quantizer skips a 3-D operand. These products are too small to gain from int8.
            array = matrix.T[None].numpy()
            graph.initializer.append(numpy_helper.from_array(array, f"{name}.weight"))
            nodes.append(helper.make_node("MatMul", [activations, f"{name}.weight"], [name]))
            activations = name
        nodes.append(helper.make_node("Add", [node.output[0], activations], [output_name]))
    assert not branches, list(branches)
    del graph.node[:]
    graph.node.extend(nodes)
