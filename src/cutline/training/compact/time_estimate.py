"""Estimation of a compact model's training time, from operation counts."""

import math
from collections.abc import Sequence

import torch

from cutline.training.compact.model_factory import ModelFactory
from cutline.training.time_estimate import estimate_token_count, measure_flops_per_second
from cutline.utils.torch_devices import has_fast_bfloat16

# The fraction of a step spent in matrix multiplications, which is lower where they are faster.
_FLOAT32_MATMUL_FRACTION, _BFLOAT16_MATMUL_FRACTION = 0.55, 0.3
_STEP_OVERHEAD_SECONDS, _SAMPLING_SECONDS_PER_TOKEN = 0.008, 0.004
_FLOPS_PER_PRIOR_WORD, _PRIOR_MATMUL_FRACTION = 3.1e9, 0.75
_PRIOR_SETUP_WORDS = 150  # loading the text tower and sampling its padding cost as much
# Validation images are captioned before training, for the repetition limits and for the verdict,
# and are sampled for reranking. Decoding multiplies small matrices, far below the peak rate.
_DECODING_PASSES, _DECODED_CAPTIONS_PER_IMAGE, _DECODING_MATMUL_FRACTION = 6, 35, 0.2
_MAX_DECODED_IMAGES, _DECODING_BATCH_SIZE = 500, 32
_BASE_OCR_TOKENS, _OCR_TOKENS_PER_CAPTION_TOKEN = 40, 0.6
_EXPORT_SECONDS = 10


def estimate_training_seconds(
    factory: ModelFactory,
    captions_by_image: Sequence[Sequence[str]],
    device_name: str,
    fit_count: int,
    validation_image_count: int = 0,
) -> float:
    """Estimate everything after encoding: the lexical prior, fitting, assessment and saving."""
    recipe, encoder_config, device = (
        factory.recipe,
        factory.extractor.config,
        torch.device(device_name),
    )
    captions = [caption for image_captions in captions_by_image for caption in image_captions]
    image_count, tokenizer = len(captions_by_image), factory.pretrained_tokenizer
    hidden_size, layer_count = recipe.decoder.width, recipe.decoder.layers
    word_count = len({word for caption in captions[:20_000] for word in caption.split()})
    vocab_size = len(tokenizer) if tokenizer else min(word_count, recipe.vocabulary.size)
    mean_length = estimate_token_count(captions) / len(captions)
    caption_flops = 6 * mean_length * (14 * layer_count * hidden_size**2 + vocab_size * hidden_size)
    visual_token_count = encoder_config.feature_shape[0] * (
        1 - recipe.regularisation.region_dropout
    )
    image_flops = 8 * visual_token_count * layer_count * hidden_size**2
    if recipe.text.read == "always":
        ocr_length = _BASE_OCR_TOKENS + _OCR_TOKENS_PER_CAPTION_TOKEN * mean_length
        image_flops += (
            6 * ocr_length * (2 * layer_count + 8 * recipe.text.layers + 4) * hidden_size**2
        )
    if unfreeze := recipe.encoder.unfreeze:
        vision, depth = encoder_config.vision, encoder_config.vision.num_layers
        backward_layer_count = min(unfreeze, depth) if isinstance(unfreeze, int) else depth
        layer_flops = 24 * vision.hidden_size**2 * (vision.image_size // vision.patch_size) ** 2
        image_flops += layer_flops * ((factory.top_layer_count or depth) + 2 * backward_layer_count)

    steps_per_epoch = math.ceil(len(captions) / recipe.training.batch_captions)
    epochs, scst = fit_count * recipe.training.count_epochs(steps_per_epoch), recipe.self_critical
    epoch_flops = len(captions) * caption_flops + image_count * image_flops
    # Validation is a forward pass, which is a third of a training step.
    flops = epochs * epoch_flops * (1 + validation_image_count / image_count / 3)
    flops += scst.epochs * image_count * (1.5 * scst.samples * caption_flops + image_flops)
    flops /= _BFLOAT16_MATMUL_FRACTION if has_fast_bfloat16(device) else _FLOAT32_MATMUL_FRACTION
    if not tokenizer:
        prior_word_count = min(word_count, recipe.vocabulary.hints)
        prior_word_count += _PRIOR_SETUP_WORDS * bool(prior_word_count)
        flops += prior_word_count * _FLOPS_PER_PRIOR_WORD / _PRIOR_MATMUL_FRACTION
    decoded_image_count = min(validation_image_count, _MAX_DECODED_IMAGES)
    decoding_flops = decoded_image_count * _DECODED_CAPTIONS_PER_IMAGE * caption_flops / 3
    flops += decoding_flops / _DECODING_MATMUL_FRACTION
    sampling_steps = scst.epochs * image_count / scst.batch_pictures * mean_length
    decoding_batch_count = _DECODING_PASSES * math.ceil(decoded_image_count / _DECODING_BATCH_SIZE)
    sampling_steps += decoding_batch_count * 2 * mean_length  # until a batch's longest caption ends
    return float(
        flops / measure_flops_per_second(device_name)
        + steps_per_epoch * epochs * _STEP_OVERHEAD_SECONDS
        + sampling_steps * _SAMPLING_SECONDS_PER_TOKEN
        + _EXPORT_SECONDS
    )
