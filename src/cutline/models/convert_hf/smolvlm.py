"""Loading of a SmolVLM checkpoint as a SigLIP vision tower and a Llama decoder."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from cutline.errors import CutlineError
from cutline.models.adapted_llama import pair_lora_weights
from cutline.models.convert_hf.vision import load_pretrained_encoder, read_tensors
from cutline.models.llama import Llama, LlamaConfig
from cutline.models.vision_encoder import VisionTower

# Each `LlamaBlock` weight, and the transformers weights that are concatenated to form it.
_BLOCK_NAMES = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp.up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
}


def load_tower(directory: Path, hf_config: dict[str, Any]) -> VisionTower:
    create_tower = functools.partial(
        VisionTower,
        scale_factor=hf_config.get("scale_factor", 2),
        output_size=hf_config["text_config"].get("hidden_size", 4096),
    )
    image_size = hf_config["vision_config"]["image_size"]
    tower = load_pretrained_encoder(directory, 0, image_size, create_tower=create_tower)
    assert isinstance(tower, VisionTower)
    return tower


def load_llama(directory: Path, hf_config: dict[str, Any]) -> Llama:
    try:
        return _load_llama(directory, hf_config["text_config"])
    except (KeyError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:200]
        raise CutlineError(f"{directory} is not a complete SmolVLM checkpoint: {cause}") from None


def convert_lora_weights(weights: Mapping[str, Tensor], config: LlamaConfig) -> dict[str, Tensor]:
    """Return the weights under transformers' module names. Fused projections share their A."""
    query_size = config.num_heads * config.head_size
    key_size = config.num_kv_heads * config.head_size
    converted = {}
    for name, (down, up) in pair_lora_weights(weights).items():
        _, layer, target = name.split(".", 2)
        hf_names = _BLOCK_NAMES[target]
        parts = (
            up.split([query_size, key_size, key_size])
            if target == "qkv"
            else up.chunk(len(hf_names))
        )
        for hf_name, part in zip(hf_names, parts, strict=True):
            module = f"model.text_model.layers.{layer}.{hf_name}"
            converted[f"{module}.lora_A.weight"] = down.clone()
            converted[f"{module}.lora_B.weight"] = part.clone()
    return converted


def _load_llama(directory: Path, hf_config: dict[str, Any]) -> Llama:
    tensors = read_tensors(
        directory, lambda name: name.startswith(("model.text_model.", "lm_head."))
    )
    hf_weights = {
        name.removeprefix("model.text_model.").removesuffix(".weight"): tensor
        for name, tensor in tensors.items()
    }
    rope = hf_config.get("rope_parameters") or hf_config.get("rope_scaling") or {}
    if (rope_type := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise CutlineError(f"{directory} has rope_type='{rope_type}'. Only 'default' is supported.")
    # config.json omits the values that equal transformers' defaults.
    num_heads, embeddings = hf_config.get("num_attention_heads", 32), hf_weights["embed_tokens"]
    head_size = len(hf_weights["layers.0.self_attn.q_proj"]) // num_heads
    config = LlamaConfig(
        vocab_size=embeddings.shape[0],
        hidden_size=embeddings.shape[1],
        num_layers=hf_config.get("num_hidden_layers", 32),
        num_heads=num_heads,
        num_kv_heads=len(hf_weights["layers.0.self_attn.k_proj"]) // head_size,
        head_size=head_size,
        intermediate_size=len(hf_weights["layers.0.mlp.up_proj"]),
        rms_norm_eps=hf_config.get("rms_norm_eps", 1e-6),
        rope_theta=rope.get("rope_theta", hf_config.get("rope_theta", 10_000)),
    )
    weights = {
        "token_embeddings.weight": embeddings,
        "norm.weight": hf_weights["norm"],
        "lm_head.weight": hf_weights.get("lm_head", embeddings),
    }
    for layer in range(config.num_layers):
        for name, hf_names in _BLOCK_NAMES.items():
            weights[f"blocks.{layer}.{name}.weight"] = torch.cat(
                [hf_weights.pop(f"layers.{layer}.{hf_name}") for hf_name in hf_names]
            )
    with torch.device("meta"):
        llama = Llama(config)
    llama.load_state_dict(weights, assign=True)
    return llama.eval().requires_grad_(False)
