"""Conversion of ViT, SigLIP and DINOv2 weights from transformers, and of ViT weights back."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional

from cutline.errors import CutlineError
from cutline.models.config import VisionConfig
from cutline.models.vision_encoder import VisionEncoder
from cutline.utils.hub import list_weight_files, read_processor_config
from cutline.utils.parsing import parse_json

_FAMILIES = {
    "vit": "vit",
    "siglip": "siglip",
    "siglip_vision_model": "siglip",
    "dinov2": "dinov2",
    "dinov2_with_registers": "dinov2",
}
_DECODER_PREFIXES = ("decoder.", "model.text_model.", "lm_head.")
ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}

# config.json omits the values that equal transformers' defaults.
_HF_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {"layer_norm_eps": 1e-12, "hidden_act": "gelu"},
    "siglip": {"layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh"},
    "dinov2": {"layer_norm_eps": 1e-6, "hidden_act": "gelu"},
}

# Regex substitutions, applied in order, from transformers' names to the stored names.
_RENAMES = [
    (r"^model\.connector\.modality_projection\.proj\.", "projection."),
    (r"^model\.(?=vision_model)", ""),
    (r"^encoder\.(?=embeddings|encoder|layernorm|pooler|head|vision_model)", ""),
    (r"^(vision_model|text_model|vit|dinov2|dinov2_with_registers)\.", ""),
    (r"^encoder\.layers?\.", "blocks."),
    (r"^embeddings\.(patch_embeddings\.projection|patch_embedding)\.", "embed."),
    (r"^embeddings\.position_embedding(s|\.weight)$", "positions"),
    (r"^((post_)?layernorm|final_layer_norm)\.", "norm."),
    (r"^head\.", "pool."),
    (r"\.(layernorm_before|layer_norm1|norm1)\.", ".attention_norm."),
    (r"\.(layernorm_after|layer_norm2|norm2|layernorm)\.", ".mlp_norm."),
    (r"\.(attention\.attention|self_attn)\.([qkv])(uery|ey|alue|_proj)\.", r".\2."),
    (r"\.attention\.in_proj_", ".qkv."),
    (r"\.(attention\.output\.dense|(self_attn|attention)\.out_proj)\.", ".out."),
    (r"\.(intermediate\.dense|mlp\.fc1|mlp\.weights_in)\.", ".mlp.up."),
    (r"\.(output\.dense|mlp\.fc2|mlp\.weights_out)\.", ".mlp.down."),
]
# The reverse direction, for ViT only.
_VIT_BLOCK_NAMES = {
    "attention_norm": "layernorm_before",
    "out": "attention.output.dense",
    "mlp_norm": "layernorm_after",
    "mlp.up": "intermediate.dense",
    "mlp.down": "output.dense",
}


def load_pretrained_encoder(
    directory: Path,
    grid_size: int,
    image_size: int | None = None,
    merges: tuple[int, ...] = (),
    create_tower: Callable[[VisionConfig], VisionEncoder] | None = None,
) -> VisionEncoder:
    """Load the vision encoder for square images of `image_size` pixels (None: its native size).

    `grid_size=0` keeps every patch. `create_tower` builds a vision-language model's SigLIP tower.
    """
    try:
        hf_config = parse_json((directory / "config.json").read_bytes())
        hf_config = hf_config.get("encoder", hf_config)  # nested in a VisionEncoderDecoderModel
        processor = read_processor_config(directory)
        family = "siglip" if create_tower else _FAMILIES.get(hf_config.get("model_type"))
        if family is None:
            raise CutlineError(
                f"{directory} holds a '{hf_config.get('model_type')}' model. "
                "The encoder must be a ViT, SigLIP or DINOv2 checkpoint."
            )
        hf_config = _HF_DEFAULTS[family] | hf_config.get("vision_config", hf_config)
        weights = read_tower_weights(directory)
        config = _infer_config(
            hf_config, weights, image_size or _get_native_image_size(hf_config, processor)
        )
        with torch.device("meta"):
            encoder = (
                create_tower(config)
                if create_tower
                else VisionEncoder(config, grid_size or config.patches_per_side, merges)
            )
        _convert_layout(weights, config, antialias="embeddings.register_tokens" in weights)
        if not processor.get("do_normalize", True):
            processor |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
        weights["pixel_mean"] = torch.tensor(processor.get("image_mean", [0.5] * 3)) * 255
        weights["pixel_std"] = torch.tensor(processor.get("image_std", [0.5] * 3)) * 255
        encoder.load_state_dict({name: weights[name] for name in encoder.state_dict()}, assign=True)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise CutlineError(f"{directory} is not a complete encoder checkpoint: {error}") from error
    return encoder.eval().requires_grad_(False)


def read_tower_weights(
    directory: Path, is_text: bool = False, excluded_prefixes: tuple[str, ...] = _DECODER_PREFIXES
) -> dict[str, Tensor]:
    """Read the vision or text tower's weights, under `VisionEncoder`'s stored names."""

    def is_included(name: str) -> bool:
        return name.startswith("text_model.") == is_text and not name.startswith(excluded_prefixes)

    weights = {}
    for name, tensor in read_tensors(directory, is_included).items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    return weights


def read_tensors(directory: Path, is_included: Callable[[str], bool]) -> dict[str, Tensor]:
    """Read the tensors whose names pass `is_included` from all shards, as float32."""
    weights: dict[str, Tensor] = {}
    for path in list_weight_files(directory):
        with safe_open(path, "pt") as file:
            weights |= {
                name: file.get_tensor(name).float() for name in filter(is_included, file.keys())
            }
    return weights


def _get_native_image_size(hf_config: dict[str, Any], processor: dict[str, Any]) -> int:
    image_size = processor.get("crop_size" if processor.get("do_center_crop") else "size")
    if isinstance(image_size, dict):
        image_size = image_size.get("height", image_size.get("shortest_edge"))
    return int(image_size or hf_config.get("image_size", 224))


def _infer_config(
    hf_config: dict[str, Any], weights: dict[str, Tensor], image_size: int
) -> VisionConfig:
    hidden_size, _, patch_size, _ = weights["embed.weight"].shape
    prefix = [weights.get(f"embeddings.{name}") for name in ("cls_token", "register_tokens")]
    return VisionConfig(
        hidden_size=hidden_size,
        num_layers=hf_config.get("num_hidden_layers", 12),
        num_heads=hf_config.get("num_attention_heads", 12),
        intermediate_size=weights["blocks.0.mlp.down.weight"].shape[1],
        patch_size=patch_size,
        image_size=max(image_size // patch_size, 1) * patch_size,
        layer_norm_eps=hf_config["layer_norm_eps"],
        activation="swiglu"
        if hf_config.get("use_swiglu_ffn")
        else ACTIVATIONS[hf_config["hidden_act"]],
        num_prefix_tokens=sum(tokens.shape[1] for tokens in prefix if tokens is not None),
    )


def _convert_layout(weights: dict[str, Tensor], config: VisionConfig, antialias: bool) -> None:
    """Convert `weights` to `VisionEncoder`'s layout in place, interpolating the positions."""
    weights["embed.weight"] = weights["embed.weight"].permute(0, 2, 3, 1).flatten(1)
    positions = weights["positions"].reshape(1, -1, config.hidden_size)
    weights["prefix"] = positions[:, :0]
    if config.num_prefix_tokens:
        registers = weights.get("embeddings.register_tokens", positions[:, :0])
        weights["prefix"] = torch.cat(
            [weights["embeddings.cls_token"] + positions[:, :1], registers], dim=1
        )
        positions = positions[:, 1:]
    position_grid = positions.mT.unflatten(2, (math.isqrt(positions.shape[1]), -1))
    if position_grid.shape[-1] != config.patches_per_side:
        position_grid = functional.interpolate(
            position_grid, config.patches_per_side, mode="bicubic", antialias=antialias
        )
    weights["positions"] = position_grid.flatten(2).mT.contiguous()
    fuse_attention(weights, config)


def fuse_attention(weights: dict[str, Tensor], config: VisionConfig) -> None:
    """In place, concatenate the Q, K and V projections and fold in DINOv2's layer scales."""
    zero_bias = torch.zeros(config.hidden_size)
    for block in (f"blocks.{layer}" for layer in range(config.num_layers)):
        weights[f"{block}.qkv.weight"] = torch.cat(
            [weights.pop(f"{block}.{projection}.weight") for projection in "qkv"]
        )
        weights[f"{block}.qkv.bias"] = torch.cat(
            [weights.pop(f"{block}.{projection}.bias", zero_bias) for projection in "qkv"]
        )
        for layer_scale, linear in (("layer_scale1", "out"), ("layer_scale2", "mlp.down")):
            if (scale := weights.get(f"{block}.{layer_scale}.lambda1")) is not None:
                weights[f"{block}.{linear}.weight"] *= scale[:, None]
                weights[f"{block}.{linear}.bias"] *= scale


def build_vit_config(config: VisionConfig) -> dict[str, Any]:
    """Return the transformers config of a ViT encoder."""
    return {
        "model_type": "vit",
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "intermediate_size": config.intermediate_size,
        "hidden_act": "gelu" if config.activation == "gelu" else "gelu_pytorch_tanh",
        "layer_norm_eps": config.layer_norm_eps,
        "image_size": config.image_size,
        "patch_size": config.patch_size,
    }


def convert_to_vit_weights(encoder: VisionEncoder) -> dict[str, Tensor]:
    """Return the weights of `encoder` in the names and layout of transformers' ViTModel."""
    stored, hidden_size, patch_size = (
        encoder.state_dict(),
        encoder.config.hidden_size,
        encoder.config.patch_size,
    )
    kernel = stored["embed.weight"].view(hidden_size, patch_size, patch_size, 3).permute(0, 3, 1, 2)
    # The class token already includes its position embedding.
    positions = torch.cat([torch.zeros(1, 1, hidden_size), stored["positions"]], dim=1)
    weights = {
        "embeddings.cls_token": stored["prefix"],
        "embeddings.position_embeddings": positions,
        "embeddings.patch_embeddings.projection.weight": kernel,
        "embeddings.patch_embeddings.projection.bias": stored["embed.bias"],
        # Captioning never uses the pooler, but transformers warns if it is missing.
        "pooler.dense.weight": torch.eye(hidden_size),
        "pooler.dense.bias": torch.zeros(hidden_size),
    }
    for suffix in ("weight", "bias"):
        weights[f"layernorm.{suffix}"] = stored[f"norm.{suffix}"]
        for layer in range(encoder.config.num_layers):
            block, hf_block = f"blocks.{layer}", f"encoder.layer.{layer}"
            for name, hf_name in _VIT_BLOCK_NAMES.items():
                weights[f"{hf_block}.{hf_name}.{suffix}"] = stored[f"{block}.{name}.{suffix}"]
            projections = stored[f"{block}.qkv.{suffix}"].chunk(3)
            for name, tensor in zip(("query", "key", "value"), projections, strict=True):
                weights[f"{hf_block}.attention.attention.{name}.{suffix}"] = tensor.clone()
    return weights
