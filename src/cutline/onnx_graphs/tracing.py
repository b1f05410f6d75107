"""Tracing of a torch module into an ONNX graph."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from cutline.onnx_graphs.templates import get_weights

OPSET = 20
FUSED_OPSET = 23
"""Has attention as one operator, which takes 40% less time on a sequence of 1,024 tokens."""

type Axes = tuple[int, ...]
type TensorFunction = Callable[[Mapping[str, Tensor]], Iterable[Tensor]]


class _FlatModule(nn.Module):
    """Exposes a function of named tensors as a positional `forward`, with `model`'s weights."""

    def __init__(
        self, model: nn.Module | None, input_names: Iterable[str], function: TensorFunction
    ) -> None:
        super().__init__()
        self.model, self.input_names, self.function = model, list(input_names), function

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(dict(zip(self.input_names, inputs, strict=True))))


def trace_template(
    module: nn.Module,
    function: TensorFunction,
    inputs: Mapping[str, Tensor],
    output_names: Sequence[str],
    dynamic_axes: Mapping[str, Axes] | None = None,
    symbolic_sizes: Collection[int] = (),
    opset: int = OPSET,
) -> onnx.ModelProto:
    """Trace `function`, which calls `module`, into a graph of `inputs` and then of the weights.

    Besides `dynamic_axes`, every axis whose size is in `symbolic_sizes` is dynamic, and so is every
    attribute of a submodule, or field of its config, that has such a value.
    """
    caller, weights = _FlatModule(module.eval(), inputs, function), get_weights(module)

    def call_with_weights(tensors: Mapping[str, Tensor]) -> Iterable[Tensor]:
        arguments = tuple(tensors[name] for name in inputs)
        symbols = {
            size: symbol
            for name, weight in weights.items()
            for size, symbol in zip(weight.shape, tensors[name].shape, strict=True)
            if size in symbolic_sizes
        }
        with _substitute_sizes(module, symbols):
            parameters = {name: tensors[name] for name in weights}
            return torch.func.functional_call(caller, parameters, arguments)  # type: ignore[no-any-return]

    examples = {**inputs, **weights}
    axes = {
        name: tuple(
            axis
            for axis, size in enumerate(tensor.shape)
            if size in symbolic_sizes or axis in (dynamic_axes or {}).get(name, ())
        )
        for name, tensor in examples.items()
    }
    flat_module = _FlatModule(None, examples, call_with_weights)
    return trace_module(flat_module, examples, output_names, axes, opset)


@contextlib.contextmanager
def _substitute_sizes(module: nn.Module, symbols: Mapping[int, int]) -> Iterator[None]:
    """In the block, each attribute or config field that is a key of `symbols` has its value."""

    def substitute(value: Any) -> Any:
        if is_dataclass(type(value)):
            return replace(value, **{key: substitute(field) for key, field in vars(value).items()})
        return symbols.get(value, value) if isinstance(value, int) else value

    with contextlib.ExitStack() as stack:
        for attributes in map(vars, module.modules()):
            stack.callback(attributes.update, dict(attributes))
            attributes.update({name: substitute(value) for name, value in attributes.items()})
        yield


def trace_module(
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    output_names: Sequence[str],
    dynamic_axes: Mapping[str, Axes] | None = None,
    opset: int = OPSET,
) -> onnx.ModelProto:
    """Export `module`. With `dynamic_axes` (by input name), its `forward` must take `*inputs`."""
    dynamic_shapes = tuple(
        dict.fromkeys(dynamic_axes[name] if dynamic_axes else (), torch.export.Dim.DYNAMIC)
        for name in inputs
    )
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), contextlib.ExitStack() as stack:
        # The exporter logs about its internals and about torchvision, which users cannot act on.
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=list(output_names),
            dynamic_shapes=(dynamic_shapes,) if any(dynamic_shapes) else None,
            opset_version=opset,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    # The metadata has stack traces, which would leak local paths into a shared model.
    graph = model.graph
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del proto.metadata_props[:]
    return model
