"""Conversion of GPT-2 and ViT + GPT-2 checkpoints from transformers, and of GPT-2 weights back."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from torch import Tensor

from cutline.data.images import get_resize_method
from cutline.errors import CutlineError
from cutline.models import model_directory as files
from cutline.models.captioner import Captioner
from cutline.models.config import CaptionerConfig, EncoderConfig, ModelConfig
from cutline.models.convert_hf.vision import ACTIVATIONS, load_pretrained_encoder, read_tensors
from cutline.models.weights import save_weights
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.utils.hub import read_checkpoint_json, read_processor_config
from cutline.utils.parsing import parse_json

# config.json omits the values that equal transformers' defaults.
_HF_DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_inner": None,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
_BLOCK_NAMES = {
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "out": "attn.c_proj",
    "cross_norm": "ln_cross_attn",
    "cross_query": "crossattention.q_attn",
    "cross_key_value": "crossattention.c_attn",
    "cross_out": "crossattention.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}


# Many checkpoints have transformers' default max_length of 20, which truncates captions.
_MIN_MAX_LENGTH = 64
_GPT2_EOS_TOKEN_ID = 50256


@dataclass(frozen=True)
class Gpt2Checkpoint:
    """A GPT-2 checkpoint, or the decoder within a VisionEncoderDecoderModel checkpoint."""

    directory: Path
    config: dict[str, Any]

    @classmethod
    def open(cls, directory: Path) -> Self:
        try:
            hf_config = parse_json((directory / "config.json").read_bytes())
            hf_config = _HF_DEFAULTS | hf_config.get("decoder", hf_config)
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise CutlineError(f"{directory} is not a complete checkpoint: {error}") from error
        if (model_type := hf_config.get("model_type")) != "gpt2":
            raise CutlineError(
                f"{directory} holds a '{model_type}' model. The decoder must be a GPT-2."
            )
        has_default_scaling = (
            hf_config["scale_attn_weights"] and not hf_config["scale_attn_by_inverse_layer_idx"]
        )
        if not has_default_scaling or hf_config["activation_function"] not in ACTIVATIONS:
            raise CutlineError(
                f"{directory} has an unsupported activation_function or attention scaling."
            )
        return cls(directory, hf_config)

    def read_weights(
        self, num_image_tokens: int, feature_size: int
    ) -> tuple[CaptionerConfig, dict[str, Tensor]]:
        """Return the config and the weights, which may lack cross-attention and the projector."""
        try:
            tensors = read_tensors(self.directory, lambda name: not name.startswith("encoder."))
        except SafetensorError as error:
            raise CutlineError(f"{self.directory} has corrupt weights ({error}).") from None
        hf_weights = {
            name.removeprefix("decoder.").removeprefix("transformer."): tensor
            for name, tensor in tensors.items()
        }
        # With tied embeddings, a checkpoint may store either table or both.
        embeddings = hf_weights.get("wte.weight", hf_weights.get("lm_head.weight", torch.empty(0)))
        hf_weights = {"wte.weight": embeddings, "lm_head.weight": embeddings} | hf_weights
        config = CaptionerConfig(
            num_image_tokens,
            feature_size,
            vocab_size=len(embeddings),
            max_positions=self.config["n_positions"],
            hidden_size=self.config["n_embd"],
            num_layers=self.config["n_layer"],
            num_heads=self.config["n_head"],
            intermediate_size=self.config["n_inner"] or 4 * self.config["n_embd"],
            activation=ACTIVATIONS[self.config["activation_function"]],
            layer_norm_eps=self.config["layer_norm_epsilon"],
            projector_type="linear",
            use_lexical_prior=False,
            use_word_priors=False,
            tie_embeddings=torch.equal(embeddings, hf_weights["lm_head.weight"]),
        )
        weights = {}
        for name, hf_name in _list_weight_names(config):
            if hf_name in hf_weights:
                weights[name] = _transpose_block_weight(name, hf_weights[hf_name])
            elif "cross" not in name and "bridge" not in name:
                raise CutlineError(
                    f"{self.directory} is not a complete GPT-2: {hf_name} is missing."
                )
        return config, weights


def build_gpt2_config(config: CaptionerConfig) -> dict[str, Any]:
    """Return the transformers config of a captioner's decoder."""
    return _HF_DEFAULTS | {
        "model_type": "gpt2",
        "is_decoder": True,
        "add_cross_attention": True,
        "vocab_size": config.vocab_size,
        "n_positions": config.max_positions,
        "n_embd": config.hidden_size,
        "n_layer": config.num_layers,
        "n_head": config.num_heads,
        "n_inner": config.intermediate_size,
        "activation_function": "gelu" if config.activation == "gelu" else "gelu_new",
        "layer_norm_epsilon": config.layer_norm_eps,
        "tie_word_embeddings": config.tie_embeddings,
    }


def convert_to_gpt2_weights(
    config: CaptionerConfig, weights: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Rename a captioner's state dict to that of a VisionEncoderDecoderModel's decoder."""
    prefixes = {"enc_to_dec_proj": "", "lm_head": "decoder."}
    return {
        prefixes.get(hf_name.partition(".")[0], "decoder.transformer.")
        + hf_name: _transpose_block_weight(name, weights[name])
        for name, hf_name in _list_weight_names(config)
    }


def _list_weight_names(config: CaptionerConfig) -> Iterator[tuple[str, str]]:
    """Yield each weight's stored name and its name in transformers."""
    yield "decoder.words.weight", "wte.weight"
    yield "decoder.positions.weight", "wpe.weight"
    if not config.tie_embeddings:
        yield "decoder.head.weight", "lm_head.weight"
    for suffix in ("weight", "bias"):
        yield f"decoder.norm.{suffix}", f"ln_f.{suffix}"
        if config.feature_size != config.hidden_size:
            yield f"bridge.projection.{suffix}", f"enc_to_dec_proj.{suffix}"
        for layer in range(config.num_layers):
            for name, hf_name in _BLOCK_NAMES.items():
                yield f"decoder.blocks.{layer}.{name}.{suffix}", f"h.{layer}.{hf_name}.{suffix}"


def _transpose_block_weight(name: str, tensor: Tensor) -> Tensor:
    """GPT-2's `Conv1D` layers store the transpose of an `nn.Linear` weight."""
    return tensor.t().contiguous() if ".blocks." in name else tensor


def convert_checkpoint(source: Path, name: str, revision: str, output_directory: Path) -> None:
    """Write a model directory that has torch weights, but no ONNX graphs and no recipe."""
    hf_config = read_checkpoint_json(source / "config.json")
    if (model_type := hf_config.get("model_type")) != "vision-encoder-decoder":
        raise CutlineError(
            f"{source} holds a '{model_type}' model. Expected a Cutline model, a transformers "
            "VisionEncoderDecoderModel or, to caption with or to name in adapter.name, a "
            "vision-language model."
        )
    gpt2, encoder = Gpt2Checkpoint.open(source), load_pretrained_encoder(source, grid_size=0)
    resize = get_resize_method(read_processor_config(source))
    encoder_config = EncoderConfig(name, revision, encoder.config, encoder.grid_size, (), resize)
    if (prefix_count := encoder.config.num_prefix_tokens) != 1:
        raise CutlineError(
            f"The encoder in {source} must have one class token, as ViT has, not {prefix_count}."
        )
    captioner_config, weights = gpt2.read_weights(*encoder_config.feature_shape)
    try:
        with torch.device("meta"):
            captioner = Captioner(captioner_config)
        captioner.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise CutlineError(
            f"The weights in {source} do not match its config.json: {cause}"
        ) from None

    configs = [read_checkpoint_json(source / "generation_config.json"), hf_config, gpt2.config]

    def get_setting(*keys: str, default: int) -> int:
        candidates = (config.get(key) for key in keys for config in configs)
        value = next((candidate for candidate in candidates if candidate is not None), default)
        return int(value[0] if isinstance(value, list) else value)

    boundary_ids = (
        get_setting("decoder_start_token_id", "bos_token_id", default=_GPT2_EOS_TOKEN_ID),
        get_setting("eos_token_id", default=_GPT2_EOS_TOKEN_ID),
    )
    if not 0 <= min(boundary_ids) <= max(boundary_ids) < captioner_config.vocab_size:
        raise CutlineError(
            f"The BOS and EOS token ids of {source}, {boundary_ids}, are not in its vocabulary."
        )
    max_length = max(get_setting("max_new_tokens", "max_length", default=0), _MIN_MAX_LENGTH)
    model_config = ModelConfig(
        encoder_config,
        "float",
        captioner_config,
        no_repeat_ngram_size=get_setting("no_repeat_ngram_size", default=0),
        max_length=min(max_length, captioner_config.max_positions),
        boundary_token_ids=boundary_ids,
        has_onnx_graphs=False,
    )
    tokenizer = CaptionTokenizer.from_pretrained(source, boundary_ids)
    (output_directory / files.TOKENIZER_FILE).write_text(tokenizer.to_json(), "utf-8")
    save_weights(encoder.state_dict(), output_directory / files.ENCODER_WEIGHTS)
    save_weights(weights, output_directory / files.CAPTIONER_WEIGHTS)
    files.write_model_config(output_directory, model_config, [])
