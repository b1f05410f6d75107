"""Export of an adapter in PEFT's format, without importing PEFT."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from cutline.inference.trained_model import open_base_checkpoint
from cutline.inference.transformers_model import TransformersCheckpoint
from cutline.models.convert_hf.smolvlm import convert_lora_weights
from cutline.models.model_directory import BASE_DIRECTORY, CAPTIONER_WEIGHTS, ModelDirectory
from cutline.models.weights import load_weights, save_weights
from cutline.utils.hub import find_processor_file, parse_model_id, read_checkpoint_json

_ACTIVATED_DIRECTORY = "activated"
_PROCESSOR_PATTERNS = ("*processor_config.json", "token*.json", "chat_template.*")


def write_peft_adapter(model: ModelDirectory, directory: Path) -> None:
    adapter, weights = model.config.adapter, load_weights(model.get_file(CAPTIONER_WEIGHTS))
    assert adapter is not None
    if adapter.base:
        base, revision = parse_model_id(adapter.base)
    else:
        base, revision = BASE_DIRECTORY, None
        shutil.copytree(model.path / BASE_DIRECTORY, directory / BASE_DIRECTORY)
    config: dict[str, Any] = {"base_model_name_or_path": base, "revision": revision}
    if model.config.stored_encoder:
        weights = convert_lora_weights(weights, open_base_checkpoint(model).load_llama().config)
        _write_smolvlm_processor(model, directory)
        # The adapter trained only from the prompt's last token on: PEFT's activated LoRA. That is
        # not the main export, because it has no effect outside `PeftModel` and has no beam search.
        assert model.config.boundary_token_ids is not None
        activation = {
            "task_type": "CAUSAL_LM",
            "alora_invocation_tokens": model.config.boundary_token_ids[:1],
        }
        _write_lora(weights, adapter.scale, config | activation, directory / _ACTIVATED_DIRECTORY)
    _write_lora(weights, adapter.scale, config, directory)


def _write_lora(
    weights: Mapping[str, Tensor], scale: float, config: dict[str, Any], directory: Path
) -> None:
    rank = next(len(weight) for key, weight in weights.items() if ".lora_A." in key)
    lora_config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": rank * scale,
        "target_modules": sorted({key.rpartition(".lora_")[0] for key in weights}),
    }
    directory.mkdir(exist_ok=True)
    (directory / "adapter_config.json").write_text(json.dumps(config | lora_config, indent=2))
    save_weights(
        {f"base_model.model.{key}": weight for key, weight in weights.items()},
        directory / "adapter_model.safetensors",
    )


def _write_smolvlm_processor(model: ModelDirectory, directory: Path) -> None:
    """Copy the base model's processor, set to one tile for each image, as in training."""
    base = TransformersCheckpoint.from_name(model.base_name).directory
    for path in (path for pattern in _PROCESSOR_PATTERNS for path in base.glob(pattern)):
        shutil.copyfile(path, directory / path.name)
    config = read_checkpoint_json(path := find_processor_file(directory))
    size = {"longest_edge": model.config.encoder.vision.image_size}
    config.get("image_processor", config).update(do_image_splitting=False, size=size)
    path.write_text(json.dumps(config, indent=2))
