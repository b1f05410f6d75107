"""Graph templates: ONNX graphs that take a model's weights as inputs, cached by architecture.

Tracing takes seconds, and binding weights to a template takes milliseconds. So an architecture is
traced once, however many models share it.
"""

import importlib.metadata
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor, nn

from cutline.utils.cached_artifacts import get_or_build_directory
from cutline.utils.hashing import hash_files, hash_value

WEIGHT_PREFIX = "model."
"""The name of a weight in a graph is this, followed by its name in the module."""

# Computed on import, so that it describes the loaded code even if the package is then upgraded.
_CODE_FINGERPRINT = [
    hash_files(sorted(Path(__file__).parents[1].rglob("*.py"))),
    *map(importlib.metadata.version, ("torch", "onnxscript")),
]


def get_or_trace_templates(
    architecture: object, trace: Callable[[], Iterable[onnx.ModelProto]]
) -> list[onnx.ModelProto]:
    """Return the graphs of `trace`. The repr of `architecture` must determine them."""

    def write_templates(directory: Path) -> None:
        for index, template in enumerate(trace()):
            onnx.save(template, directory / f"{index:02}.onnx")

    key = hash_value([_CODE_FINGERPRINT, repr(architecture)])
    directory = get_or_build_directory("graphs", key, None, write_templates)
    return [onnx.load(path) for path in sorted(directory.glob("*.onnx"))]


def get_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return every parameter and buffer, persistent or not, by its name in a graph."""
    tensors = (*module.named_parameters(), *module.named_buffers())
    return {WEIGHT_PREFIX + name: tensor.detach() for name, tensor in tensors}


def bind_weights(template: onnx.ModelProto, weights: Mapping[str, Tensor]) -> None:
    """Turn the inputs of `template` that are in `weights` into initializers, in place."""
    graph = template.graph
    for node in graph.node:
        # As a constant, a size keeps no float weight alive in an int8 graph.
        if node.op_type == "Shape" and node.input[0] in weights:
            bounds = {attribute.name: attribute.i for attribute in node.attribute}
            sizes = weights[node.input[0]].shape[bounds.get("start") : bounds.get("end")]
            value = numpy_helper.from_array(np.array(sizes, np.int64))
            node.CopyFrom(helper.make_node("Constant", [], list(node.output), value=value))
    used_names = {name for node in graph.node for name in node.input}
    for name in filter(used_names.__contains__, weights):
        graph.initializer.append(numpy_helper.from_array(weights[name].cpu().numpy(), name))
    inputs = [value for value in graph.input if value.name not in weights]
    del graph.input[:]
    graph.input.extend(inputs)
