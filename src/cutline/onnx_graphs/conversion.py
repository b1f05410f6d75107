"""Export of the vision encoder and of a decoder's prefill and step to ONNX graphs."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor

from cutline.models.captioner import Captioner
from cutline.models.config import (
    HASHES_PER_WORD,
    LAYOUT_FEATURE_COUNT,
    THUMBNAIL_SIZE,
    CaptionerConfig,
)
from cutline.models.decoder_state import (
    DecoderCache,
    DecoderContext,
    DecoderInputs,
    KeyValues,
    OcrContext,
    OcrInputs,
    PromptInputs,
    map_arrays,
)
from cutline.models.llama import Llama
from cutline.models.vision_encoder import VisionEncoder, VisionTower
from cutline.onnx_graphs import signatures
from cutline.onnx_graphs.quantization import quantize_graph
from cutline.onnx_graphs.templates import bind_weights, get_or_trace_templates, get_weights
from cutline.onnx_graphs.tracing import FUSED_OPSET, OPSET, Axes, trace_template
from cutline.tokenization.column_inputs import HASHES_PER_CELL
from cutline.tokenization.copy_vocabulary import VARIANT_COUNT

# Protobuf limits a file to 2 GB. Larger weights are stored as external data.
MAX_INLINE_BYTES = 1_900_000_000

# Sizes of example inputs. They differ, so that tracing cannot infer that two axes are equal.
IMAGES, BEAMS, LENGTH, _OCR_WORDS = 5, 3, 7, 11
_FULL_SCORES = "all_scores"

_PLACEHOLDER_SIZES: dict[str, Any] = {"vocab_size": 4001, "max_positions": 1009}
"""The fields of `CaptionerConfig` that differ between datasets, and are symbolic in a template.
The values are primes, so that no other axis has one of these sizes."""


def trace_encoder(encoder: VisionEncoder) -> onnx.ModelProto:
    """Return the float graph of `encoder` for a batch of one image."""

    def trace() -> Iterator[onnx.ModelProto]:
        size = encoder.config.image_size
        yield trace_template(
            encoder,
            lambda tensors: [encoder(tensors["pixels"])],
            {"pixels": torch.zeros(1, size, size, 3, dtype=torch.uint8)},
            ["tokens"],
            opset=FUSED_OPSET if isinstance(encoder, VisionTower) else OPSET,
        )

    weights = get_weights(encoder)
    shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    merge_counts = [block.merge_count for block in encoder.blocks]
    [graph] = get_or_trace_templates((encoder.config, merge_counts, shapes), trace)
    bind_weights(graph, weights)
    return graph


def export_encoder(encoder: VisionEncoder, path: Path) -> None:
    """Write the int8 graph of `encoder`."""
    quantize_graph(graph := trace_encoder(encoder))
    save_graph(graph, path)


def export_captioner(captioner: Captioner, prefill_path: Path, step_path: Path) -> None:
    config = replace(captioner.config, **_PLACEHOLDER_SIZES)
    graphs = get_or_trace_templates(config, lambda: _trace_captioner(config))
    for graph, path in zip(graphs, (prefill_path, step_path), strict=True):
        bind_weights(graph, get_weights(captioner))
        save_graph(graph, path)


def _trace_captioner(config: CaptionerConfig) -> Iterator[onnx.ModelProto]:
    """Yield the templates of the prefill graph and of the step graph."""
    with torch.random.fork_rng(devices=[]):  # a cache miss must not change later random numbers
        captioner = Captioner(config).eval()
    features = torch.zeros(IMAGES, config.num_image_tokens, config.feature_size)
    ocr = OcrInputs(
        torch.zeros(IMAGES, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3, dtype=torch.uint8),
        torch.zeros(IMAGES, _OCR_WORDS, LAYOUT_FEATURE_COUNT),
        torch.zeros(IMAGES, _OCR_WORDS, HASHES_PER_WORD, dtype=torch.int64),
        torch.zeros(IMAGES, _OCR_WORDS, VARIANT_COUNT, dtype=torch.int64),
    )
    example = DecoderInputs(features, ocr if config.num_ocr_layers else None)
    if config.num_columns:
        hashes = torch.zeros(IMAGES, config.num_columns, HASHES_PER_CELL, dtype=torch.int64)
        example = replace(example, column_hashes=hashes)
    with torch.no_grad():
        context = map_arrays(Tensor.contiguous, captioner.prefill_cache(example))
    sizes = _PLACEHOLDER_SIZES.values()
    yield trace_prefill(captioner, example, context, sizes)
    yield trace_step(captioner, context, bool(example.ocr), sizes)


def save_graph(model: onnx.ModelProto, path: Path) -> None:
    byte_count = sum(
        math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in model.graph.initializer
    )
    data_path = path.with_name(f"{path.name}.data")
    data_path.unlink(missing_ok=True)  # onnx would append to it
    onnx.save(
        model, path, save_as_external_data=byte_count > MAX_INLINE_BYTES, location=data_path.name
    )


def trace_prefill(
    decoder: Captioner | Llama,
    example: DecoderInputs[Tensor],
    context: DecoderContext[Tensor],
    symbolic_sizes: Collection[int] = (),
) -> onnx.ModelProto:
    """Trace a template for one image. The numbers of OCR words and prompt tokens are dynamic."""

    def run_prefill(tensors: Mapping[str, Tensor]) -> Iterable[Tensor]:
        inputs = signatures.unflatten_prefill_inputs(tensors)
        return signatures.flatten_context(decoder.prefill_cache(inputs)).values()

    inputs = signatures.flatten_prefill_inputs(map_arrays(lambda rows: rows[:1], example))
    axes = DecoderInputs[Axes]((), OcrInputs((), (1,), (1,), (1,)), PromptInputs((1,), (1,)), ())
    return trace_template(
        decoder,
        run_prefill,
        inputs,
        [signatures.CONTEXT_OUTPUT_PREFIX + name for name in signatures.flatten_context(context)],
        signatures.flatten_prefill_inputs(axes),
        symbolic_sizes,
    )


def trace_step(
    decoder: Captioner | Llama,
    context: DecoderContext[Tensor],
    is_context_dynamic: bool,
    symbolic_sizes: Collection[int] = (),
) -> onnx.ModelProto:
    """Trace a template for any number of images, beams and cached positions."""

    def run_step(tensors: Mapping[str, Tensor]) -> Iterable[Tensor]:
        scores, extended = decoder.decode_step(*signatures.unflatten_step_inputs(tensors))
        return scores, *signatures.flatten_cache_outputs(extended).values()

    _, num_heads, _, head_size = context.layers[0].keys.shape
    cache = DecoderCache(
        torch.zeros(len(context.layers), 2, IMAGES, num_heads, BEAMS, LENGTH, head_size),
        torch.zeros(IMAGES, BEAMS, LENGTH, _OCR_WORDS) if context.ocr else None,
    )
    token_ids = torch.zeros(IMAGES, BEAMS, dtype=torch.int64)
    inputs = signatures.flatten_step_inputs(token_ids, torch.tensor([LENGTH]), context, cache)
    layer_axes = (0, 2) if is_context_dynamic else (0,)
    context_axes = DecoderContext[Axes](
        [KeyValues[Axes](layer_axes, layer_axes)] * len(context.layers),
        prior_logits=(0,),
        ocr=OcrContext((0, 1), (0, 1)),
    )
    cache_axes = DecoderCache[Axes](key_values=(2, 4, 5), ocr_matches=(0, 1, 2, 3))
    model = trace_template(
        decoder,
        run_step,
        inputs,
        [_FULL_SCORES, *signatures.flatten_cache_outputs(cache)],
        signatures.flatten_step_inputs((0, 1), (), context_axes, cache_axes),
        symbolic_sizes,
    )
    _append_top_k(model.graph)
    return model


def _append_top_k(graph: onnx.GraphProto) -> None:
    """Replace the full-vocabulary output with the top-k scores and token ids."""
    k_name, (scores_name, ids_name) = signatures.TOP_K_INPUT, signatures.TOP_K_OUTPUTS
    graph.input.append(helper.make_tensor_value_info(k_name, TensorProto.INT64, [1]))
    graph.node.append(helper.make_node("TopK", [_FULL_SCORES, k_name], [scores_name, ids_name]))
    del graph.output[0]
    for name, dtype in ((ids_name, TensorProto.INT64), (scores_name, TensorProto.FLOAT)):
        graph.output.insert(0, helper.make_tensor_value_info(name, dtype, [None] * 3))
