"""The input and output names of the decoder graphs, which are part of the stored format.

This is the only module that maps the typed state of `models/decoder_state.py` to named arrays.
"""

from collections.abc import Mapping
from typing import Any

from cutline.models.decoder_state import (
    DecoderCache,
    DecoderContext,
    DecoderInputs,
    KeyValues,
    OcrContext,
    OcrInputs,
    PromptInputs,
)

CONTEXT_OUTPUT_PREFIX = "known_"
"""A prefill output has this prefix, followed by the name of the step input that it feeds."""
TOP_K_INPUT = "count"
TOP_K_OUTPUTS = ("scores", "best")

# ONNX names, by dataclass field.
_OCR_INPUTS = {
    "thumbnails": "sketch",
    "layout_features": "traits",
    "hashed_ids": "marks",
    "variant_token_ids": "forms",
}
_PROMPT_INPUTS = {"prefix_ids": "before", "suffix_ids": "after"}
_OCR_CONTEXT = {"embeddings": "printed", "variant_token_ids": "forms"}
_CACHE_INPUTS = {"key_values": "past", "ocr_matches": "said"}
_CACHE_OUTPUTS = {"key_values": "present", "ocr_matches": "now_said"}


def flatten_prefill_inputs[Array](inputs: DecoderInputs[Array]) -> dict[str, Array]:
    return (
        {"features": inputs.features}
        | _flatten_fields(inputs.ocr, _OCR_INPUTS)
        | _flatten_fields(inputs.prompt, _PROMPT_INPUTS)
        | _flatten_fields(inputs, {"column_hashes": "columns"})
    )


def unflatten_prefill_inputs[Array](arrays: Mapping[str, Array]) -> DecoderInputs[Array]:
    ocr, prompt = _select_fields(arrays, _OCR_INPUTS), _select_fields(arrays, _PROMPT_INPUTS)
    return DecoderInputs(
        arrays["features"],
        OcrInputs(**ocr) if ocr else None,
        PromptInputs(**prompt) if prompt else None,
        arrays.get("columns"),
    )


def flatten_context[Array](context: DecoderContext[Array]) -> dict[str, Array]:
    arrays = {
        f"{name}{index}": array
        for index, layer in enumerate(context.layers)
        for name, array in (("keys", layer.keys), ("values", layer.values))
    }
    return (
        arrays
        | _flatten_fields(context, {"prior_logits": "hints"})
        | _flatten_fields(context.ocr, _OCR_CONTEXT)
    )


def unflatten_context[Array](arrays: Mapping[str, Array]) -> DecoderContext[Array]:
    num_layers = sum(name.startswith("keys") for name in arrays)
    ocr = _select_fields(arrays, _OCR_CONTEXT)
    return DecoderContext(
        [KeyValues(arrays[f"keys{i}"], arrays[f"values{i}"]) for i in range(num_layers)],
        arrays.get("hints"),
        OcrContext(**ocr) if ocr else None,
    )


def flatten_step_inputs(
    token_ids: Any, position: Any, context: DecoderContext[Any], cache: DecoderCache[Any]
) -> dict[str, Any]:
    # `past` precedes the context and `said` follows it, in the order of released graphs.
    leading = {"ids": token_ids, "position": position, "past": cache.key_values}
    return leading | flatten_context(context) | _flatten_fields(cache, _CACHE_INPUTS)


def unflatten_step_inputs[Array](
    arrays: Mapping[str, Array],
) -> tuple[Array, Array, DecoderContext[Array], DecoderCache[Array]]:
    cache = DecoderCache(**_select_fields(arrays, _CACHE_INPUTS))
    return arrays["ids"], arrays["position"], unflatten_context(arrays), cache


def flatten_cache_outputs[Array](cache: DecoderCache[Array]) -> dict[str, Array]:
    """Return the step outputs that follow `TOP_K_OUTPUTS`, in the order of the cache's fields."""
    return _flatten_fields(cache, _CACHE_OUTPUTS)


def _flatten_fields(group: object, names: Mapping[str, str]) -> dict[str, Any]:
    """Return the arrays of `group` by ONNX name, omitting those that are None."""
    arrays = {name: getattr(group, field) for field, name in names.items()} if group else {}
    return {name: array for name, array in arrays.items() if array is not None}


def _select_fields[Array](
    arrays: Mapping[str, Array], names: Mapping[str, str]
) -> dict[str, Array]:
    return {field: arrays[name] for field, name in names.items() if name in arrays}
