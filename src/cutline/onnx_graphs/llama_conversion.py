"""Export of a Llama's prefill and step graphs, in float or in calibrated int8."""

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from cutline.models.decoder_state import DecoderContext, DecoderInputs, KeyValues, PromptInputs
from cutline.models.layers import create_module_list
from cutline.models.llama import Llama, LlamaBlock
from cutline.models.model_directory import PREFILL_GRAPH, STEP_GRAPH
from cutline.onnx_graphs.calibration import MAX_RELATIVE_ERROR, calibrate_matmul
from cutline.onnx_graphs.conversion import (
    BEAMS,
    IMAGES,
    LENGTH,
    save_graph,
    trace_prefill,
    trace_step,
)
from cutline.onnx_graphs.quantization import Floats, find_matmul_nodes, quantize_graph
from cutline.onnx_graphs.repeated_blocks import (
    LlamaBlockPlaceholder,
    expand_placeholders,
    get_linear_names,
)
from cutline.onnx_graphs.templates import bind_weights, get_or_trace_templates, get_weights
from cutline.onnx_graphs.tracing import Axes, trace_template

type LinearInputs = Mapping[str, list[Floats]]
"""The input rows of each call of a linear module, by the module's name."""

_PREFIX_LENGTH, _SUFFIX_LENGTH, _PROMPT_LENGTH = 4, 9, 13


@contextlib.contextmanager
def record_linear_inputs(llama: Llama) -> Iterator[LinearInputs]:
    recorded: dict[str, list[Floats]] = defaultdict(list)

    def record_input(name: str, _: nn.Module, arguments: tuple[Tensor]) -> None:
        recorded[name].append(arguments[0].flatten(0, -2).numpy())

    with contextlib.ExitStack() as hooks:
        for name, module in llama.named_modules():
            if isinstance(module, nn.Linear):
                hook = functools.partial(record_input, name)
                hooks.enter_context(module.register_forward_pre_hook(hook))
        yield recorded


def write_int8_llama(
    llama: Llama,
    num_image_tokens: int,
    prefill_inputs: LinearInputs,
    step_inputs: LinearInputs,
    directory: Path,
) -> None:
    graphs = trace_llama(llama, num_image_tokens)
    for name, recorded in ((PREFILL_GRAPH, prefill_inputs), (STEP_GRAPH, step_inputs)):
        graph, module_names = next(graphs), {get_linear_names(key)[1]: key for key in recorded}
        calibrations = {
            # The output layer is the only product outside the blocks.
            output: calibrate_matmul(
                node, np.concatenate(recorded[module_names.get(output, "lm_head")])
            )
            for output, node in find_matmul_nodes(graph.graph).items()
        }
        float_names = {key for key in calibrations if calibrations[key].error > MAX_RELATIVE_ERROR}
        quantize_graph(graph, calibrations, float_names)
        save_graph(graph, directory / name)


def trace_llama(llama: Llama, num_image_tokens: int) -> Iterator[onnx.ModelProto]:
    """Yield the float prefill graph and then the step graph, which each hold all the weights."""
    outline = copy.copy(llama)
    outline._modules = dict(llama._modules)
    outline.blocks = create_module_list(
        LlamaBlockPlaceholder(llama.config.num_kv_heads, llama.config.head_size)  # type: ignore[misc]
        for _ in llama.blocks
    )
    weights = get_weights(outline)
    templates = get_or_trace_templates(
        (llama.config, num_image_tokens, list(weights)),
        lambda: _trace_templates(outline, llama.blocks[0], num_image_tokens),
    )
    while templates:
        graph, block_template = templates.pop(0), templates.pop(0)
        bind_weights(graph, weights)
        expand_placeholders(graph, block_template.graph, llama.blocks)
        yield graph


def _trace_templates(
    llama: Llama, block: LlamaBlock, num_image_tokens: int
) -> Iterator[onnx.ModelProto]:
    """For prefill and then for a step, yield `llama` with placeholder blocks, and `block`."""
    features = torch.zeros(IMAGES, num_image_tokens, llama.token_embeddings.embedding_dim)
    prompt = PromptInputs(
        torch.zeros(IMAGES, _PREFIX_LENGTH, dtype=torch.int64),
        torch.zeros(IMAGES, _SUFFIX_LENGTH, dtype=torch.int64),
    )
    config, example = llama.config, DecoderInputs(features, prompt=prompt)
    key_shape = IMAGES, config.num_kv_heads, _PROMPT_LENGTH, config.head_size
    context = DecoderContext(
        [KeyValues(torch.zeros(key_shape), torch.zeros(key_shape)) for _ in llama.blocks]
    )
    hidden_size, head_size = config.hidden_size, config.head_size
    cache_shape = IMAGES, config.num_kv_heads, BEAMS, LENGTH, head_size
    prefill_inputs = [
        ((1, LENGTH, hidden_size), (1,)),
        *[((LENGTH, 1, head_size), (0,))] * 2,
        ((LENGTH, 1, LENGTH), (0, 2)),
    ]
    step_inputs = [
        ((IMAGES, BEAMS, hidden_size), (0, 1)),
        *[((1, 1, head_size), ())] * 2,
        *[(key_shape, (0, 2))] * 2,
        *[(cache_shape, (0, 2, 3))] * 2,
    ]
    yield trace_prefill(llama, example, context)
    yield _trace_block(block, "forward", prefill_inputs)
    yield trace_step(llama, context, is_context_dynamic=True)
    yield _trace_block(block, "decode_step", step_inputs)


def _trace_block(
    block: LlamaBlock, method: str, inputs: Sequence[tuple[tuple[int, ...], Axes]]
) -> onnx.ModelProto:
    """Trace a template of `method` for `inputs`, each a shape and its dynamic axes."""
    arguments = {f"input{index}": torch.zeros(shape) for index, (shape, _) in enumerate(inputs)}
    return trace_template(
        block,
        lambda tensors: getattr(block, method)(*tensors.values()),
        arguments,
        ["hidden_states", "keys", "values"],
        dict(zip(arguments, (axes for _, axes in inputs), strict=True)),
    )
