"""Export to a transformers VisionEncoderDecoderModel, without importing transformers."""

import json
from pathlib import Path

from cutline.data.images import RESIZE_FILTERS
from cutline.errors import CutlineError
from cutline.models import model_directory as files
from cutline.models.convert_hf.gpt2 import build_gpt2_config, convert_to_gpt2_weights
from cutline.models.convert_hf.vision import build_vit_config, convert_to_vit_weights
from cutline.models.model_directory import ModelDirectory
from cutline.models.weights import load_captioner, load_encoder, save_weights
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.utils.parameter_names import format_parameter


def write_transformers_checkpoint(model: ModelDirectory, directory: Path) -> None:
    model_config, config = model.config, model.config.captioner
    _check_architecture(model)
    encoder = load_encoder(model_config.encoder, model.get_file(files.ENCODER_WEIGHTS))
    captioner = load_captioner(config, model.get_file(files.CAPTIONER_WEIGHTS))
    weights = {
        f"encoder.{name}": tensor for name, tensor in convert_to_vit_weights(encoder).items()
    }
    save_weights(
        weights | convert_to_gpt2_weights(config, captioner.state_dict()),
        directory / "model.safetensors",
    )

    tokenizer = CaptionTokenizer.load(
        model.get_file(files.TOKENIZER_FILE), model_config.boundary_token_ids
    )
    (directory / "tokenizer.json").write_text(tokenizer.to_json(), "utf-8")
    token_ids = {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.eos_token_id,
    }
    start_id = {"decoder_start_token_id": tokenizer.bos_token_id}
    image_size = encoder.config.image_size
    config_files = {
        "config": {
            "model_type": "vision-encoder-decoder",
            "architectures": ["VisionEncoderDecoderModel"],
            "is_encoder_decoder": True,
            "encoder": build_vit_config(encoder.config),
            "decoder": build_gpt2_config(config) | token_ids,
            **token_ids | start_id,
        },
        "generation_config": {
            "num_beams": 3,
            "max_length": min(
                (model_config.max_length or config.max_positions) + 1, config.max_positions
            ),
            "no_repeat_ngram_size": model_config.no_repeat_ngram_size,
            **token_ids | start_id,
        },
        "preprocessor_config": {
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": image_size, "width": image_size},
            "resample": RESIZE_FILTERS[model_config.encoder.resize].value,
            "image_mean": (encoder.pixel_mean / 255).tolist(),
            "image_std": (encoder.pixel_std / 255).tolist(),
        },
        "tokenizer_config": {
            "tokenizer_class": "GPT2Tokenizer",
            "model_max_length": config.max_positions,
            **{
                name.removesuffix("_id"): tokenizer.get_token(index)
                for name, index in token_ids.items()
            },
        },
    }
    for name, values in config_files.items():
        (directory / f"{name}.json").write_text(json.dumps(values, indent=2) + "\n")


def _check_architecture(model: ModelDirectory) -> None:
    encoder, captioner = model.config.encoder, model.config.captioner
    config = encoder.vision
    is_missing = {
        "a GPT-2 decoder": captioner.use_word_priors,
        "a linear projector (bridge.kind=linear)": captioner.projector_type != "linear",
        "no concept erasure": captioner.use_concept_erasure,
        "a ViT encoder": config.num_prefix_tokens != 1 or config.activation == "swiglu",
        "every patch, unmerged": any(encoder.merges)
        or encoder.grid_size != config.patches_per_side,
    }
    if missing := [requirement for requirement in is_missing if is_missing[requirement]]:
        raise CutlineError(
            f"transformers has no class for this model. It requires {'; '.join(missing)}. "
            f"Train with {format_parameter('recipe', 'vit-gpt2')}."
        )
