"""Loads a transformers checkpoint and its processor, from safetensors and with no remote code."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from cutline.errors import CutlineError, create_corrupt_file_error, format_truncated_list
from cutline.models.weights import load_weights
from cutline.utils.hub import list_weight_files, read_checkpoint_json
from cutline.utils.torch_devices import has_fast_bfloat16
from cutline.utils.transformers_logging import silence_transformers

_LOCAL_OPTIONS: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


def load_network(directory: Path, device: str) -> Any:
    """Return the frozen `PreTrainedModel`, in bfloat16 on a CUDA GPU that has it, or float32."""
    config = read_checkpoint_json(directory / "config.json")
    if (model_type := config.get("model_type")) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        advice = " Cutline never runs a checkpoint's own code." if "auto_map" in config else ""
        raise CutlineError(
            f"{directory} holds a '{model_type}' model, which is not an image-text-to-text "
            f"architecture of transformers {transformers.__version__}.{advice}"
        )
    list_weight_files(directory)  # raises if the weights are pickled
    if str(config.get("transformers_weights", "")).endswith(".bin"):
        raise CutlineError(f"'transformers_weights' in {directory} must name a safetensors file.")
    torch_device = torch.device(device)
    use_bfloat16 = torch_device.type == "cuda" and has_fast_bfloat16(torch_device)
    auto_class: Any = transformers.AutoModelForImageTextToText
    with translate_loading_errors(directory):
        network, report = auto_class.from_pretrained(
            directory,
            use_safetensors=True,
            dtype=torch.bfloat16 if use_bfloat16 else torch.float32,
            attn_implementation=None,  # config.json could name a kernel to download
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are reported below
            **_LOCAL_OPTIONS,
        )
    # transformers randomizes a missing weight. Generation never uses an encoder's pooler.
    unloaded_names = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    if missing_names := sorted(name for name in unloaded_names if ".pooler." not in name):
        raise CutlineError(
            f"{directory} is not a complete {type(network).__name__}: it has no weights for "
            f"{format_truncated_list(missing_names, 3)}."
        )
    return network.requires_grad_(False).eval().to(torch_device)


def load_processor(directory: Path, network: Any) -> Any:
    """Load the processor without its video processor, which would require torchvision."""
    with translate_loading_errors(directory):
        base_class: Any = transformers.PROCESSOR_MAPPING.get(type(network.config), None)
        attributes = base_class.get_attributes() if hasattr(base_class, "get_attributes") else []
        if "video_processor" in attributes:
            attributes = [name for name in attributes if name != "video_processor"]
            overrides = {"get_attributes": staticmethod(attributes.copy)}
            image_class: Any = type(base_class.__name__, (base_class,), overrides)
            processor = image_class.from_pretrained(
                directory, video_processor=None, **_LOCAL_OPTIONS
            )
        else:
            auto_class: Any = transformers.AutoProcessor
            processor = auto_class.from_pretrained(directory, **_LOCAL_OPTIONS)
    if not hasattr(processor, "image_processor") or not hasattr(processor, "tokenizer"):
        raise CutlineError(
            f"{directory} has no processor for images and text. Save one there with "
            "save_pretrained."
        )
    return processor


def merge_adapter(network: Any, adapter_directory: Path) -> Any:
    """Return `network` with a PEFT adapter added to its weights."""
    from peft import PeftModel

    with translate_loading_errors(adapter_directory):
        adapted: Any = PeftModel.from_pretrained(network, adapter_directory, torch_device="cpu")
        return adapted.merge_and_unload().eval()


def merge_lora_weights(network: Any, weights_path: Path, scale: float) -> None:
    """Add the LoRA weights of a Cutline model to `network`, without importing PEFT."""
    weights = load_weights(weights_path)
    try:
        for name in {key.rpartition(".lora_")[0] for key in weights}:
            update = weights[f"{name}.lora_B.weight"] @ weights[f"{name}.lora_A.weight"]
            weight = network.get_submodule(name).weight
            weight.add_(update.to(weight.device), alpha=scale)
    except (AttributeError, KeyError, RuntimeError) as error:
        raise create_corrupt_file_error(weights_path, error) from None


@contextlib.contextmanager
def translate_loading_errors(directory: Path) -> Iterator[None]:
    """Raise CutlineError if the block fails, and hide transformers' progress bars and warnings."""
    try:
        with silence_transformers():
            yield
    except (CutlineError, MemoryError):
        raise
    except Exception as error:  # Each architecture has its own errors for an invalid file.
        cause = " ".join(str(error).split())[:400]
        raise CutlineError(
            f"transformers cannot load {directory} ({type(error).__name__}: {cause})."
        ) from error
