"""The decoder's cross-attention and copy probabilities for each word of a generated caption."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from cutline.data.input_columns import select_input_values
from cutline.features.encoded_dataset import EncodedDataset
from cutline.inference.captioner_inputs import CaptionerInputs
from cutline.inference.generation import GenerationConfig, generate_tokens
from cutline.inference.torch_backend import TorchDecoderState, move_to_device
from cutline.inference.trained_model import (
    create_decoding_constraints,
    get_prompt,
    load_tokenizer,
    load_torch_decoder,
)
from cutline.inspection.embedder import Embedder
from cutline.inspection.results import AttentionMap
from cutline.models.adapted_llama import AdaptedLlama
from cutline.models.captioner import Captioner
from cutline.models.decoder_state import DecoderInputs
from cutline.tokenization.copy_vocabulary import CopyVocabulary
from cutline.tokenization.scripts import is_unspaced


@dataclass(frozen=True)
class AttentionWeights:
    """Cross-attention is averaged over layers and heads. The summary token's weight is omitted."""

    regions: Tensor
    """[tokens, encoder regions]"""
    ocr_words: Tensor
    """[tokens, OCR words]"""
    copy_fractions: Tensor
    """[tokens, OCR words]: the fraction of a token's probability due to copying each word."""


def compute_attention_maps(
    embedder: Embedder, encoded: EncodedDataset, indices: Sequence[int]
) -> list[AttentionMap]:
    """Caption the images at `indices` with `embedder`'s trained model, and record its attention."""
    assert embedder.model is not None
    reader, config, device = (
        embedder.ocr_reader,
        embedder.model.config,
        embedder.device_config.device,
    )
    captioner = load_torch_decoder(embedder.model).to(device)
    tokenizer, prompt = load_tokenizer(embedder.model), get_prompt(config)
    constraints, attention_maps = create_decoding_constraints(config, tokenizer), []
    for index in indices:
        sample = encoded.samples[index]
        ocr_result = reader.read_image(sample.path) if reader else None
        inputs = CaptionerInputs.from_rows([encoded.features.rows[index]], [ocr_result])
        row = select_input_values(sample.name, sample.columns, (), config.input_columns)
        inputs = replace(inputs, rows=[row], input_columns=config.input_columns)
        tensors = move_to_device(
            inputs.collate(tokenizer, prompt, config.column_token_count), device
        )
        state = TorchDecoderState(captioner, captioner.prefill_cache(tensors))
        token_ids = generate_tokens(state, [0], GenerationConfig(), constraints)[0].token_ids
        weights = (
            compute_attention_weights(captioner, tensors, constraints.bos_token_id, token_ids)
            if isinstance(captioner, Captioner)
            else compute_prompt_attention(captioner, tensors, constraints.bos_token_id, token_ids)
        )
        boxes = inputs.ocr_tokens[0].boxes.tolist() if inputs.ocr_tokens else []
        words = [
            (
                text,
                weights.regions[span].mean(0).tolist()
                + weights.ocr_words[span, : len(boxes)].mean(0).tolist(),
                weights.copy_fractions[span, : len(boxes)].amax(0).tolist(),
            )
            for text, span in _find_word_spans(
                inputs.get_copy_vocabularies(tokenizer)[0], token_ids
            )
        ]
        attention_maps.append(
            AttentionMap(sample, math.isqrt(weights.regions.shape[1]), boxes, words)
        )
    return attention_maps


@torch.no_grad()
def compute_attention_weights(
    captioner: Captioner, inputs: DecoderInputs[Tensor], bos_token_id: int, token_ids: list[int]
) -> AttentionWeights:
    """Run one image and its caption `token_ids` through the decoder with teacher forcing.

    Fused attention does not return its weights, so they are recomputed from hooked activations.
    """
    calls: dict[nn.Module, tuple[tuple[Any, ...], Tensor]] = {}  # arguments and output
    blocks, encoded = captioner.decoder.blocks, captioner.encode_images(inputs)
    ocr, modules = encoded.context.ocr, [*blocks, *(block.cross_query for block in blocks)]
    sequence = torch.tensor([[bos_token_id, *token_ids]], device=inputs.features.device)
    positions = torch.arange(len(token_ids), device=sequence.device)[None]
    with contextlib.ExitStack() as hooks:
        for module in modules + ([captioner.pointer_generator] if ocr else []):
            hooks.enter_context(
                module.register_forward_hook(lambda hooked, *call: calls.update({hooked: call}))
            )
        scores = captioner(
            encoded, sequence[:, :-1], positions, torch.full_like(positions, len(token_ids))
        )

    layer_weights = []
    for block in blocks:
        *_, cross_cache, bias = calls[block][0]
        # [1, tokens, hidden_size] -> [1, heads, tokens, head_size]
        queries = calls[block.cross_query][1].unflatten(-1, (block.num_heads, -1)).transpose(1, 2)
        logits = queries @ cross_cache.keys.mT * queries.shape[-1] ** -0.5
        layer_weights.append((logits if bias is None else logits + bias).softmax(-1)[0].mean(0))
    weights = torch.stack(layer_weights).mean(0)  # [tokens, visual tokens + columns + OCR words]
    visual_count = encoded.visual_tokens.shape[1]
    regions = weights[:, 1:visual_count] @ captioner.projector.get_region_weights(inputs.features)
    ocr_words = weights[:, visual_count + (captioner.config.num_columns or 0) :]
    if ocr is None:
        return AttentionWeights(regions, ocr_words, ocr_words)  # both are [tokens, 0]
    pointer, targets = captioner.pointer_generator, sequence[:, 1:, None]
    _, copy_probabilities = pointer.compute_probabilities(*calls[pointer][0])
    # [1, tokens, OCR words, variants] -> [1, tokens, OCR words]
    copied = (copy_probabilities * (ocr.variant_token_ids[:, None] == targets[..., None])).sum(-1)
    return AttentionWeights(regions, ocr_words, (copied / scores.gather(2, targets).exp())[0])


@torch.no_grad()
def compute_prompt_attention(
    model: AdaptedLlama, inputs: DecoderInputs[Tensor], bos_token_id: int, token_ids: list[int]
) -> AttentionWeights:
    """Return a language model's self-attention from the caption `token_ids` to the image tokens."""
    assert inputs.prompt is not None
    sequence = torch.tensor([[bos_token_id, *token_ids[:-1]]], device=inputs.features.device)
    positions, layer_weights = torch.arange(len(token_ids), device=sequence.device)[None], []

    def record_weights(block: Any, arguments: tuple[Tensor, ...]) -> None:
        layer_weights.append(block.compute_attention(*arguments)[0][0].mean((0, 2)))

    context = model.prefill_cache(inputs)
    with contextlib.ExitStack() as hooks:
        for block in model.adapted.blocks:
            hooks.enter_context(block.register_forward_pre_hook(record_weights))
        model.adapted(context, sequence, positions, torch.full_like(positions, len(token_ids)))
    weights = torch.stack(layer_weights).mean(0)[:, inputs.prompt.prefix_ids.shape[1] :]
    return AttentionWeights(weights[:, : inputs.features.shape[1]], weights[:, :0], weights[:, :0])


def _find_word_spans(vocabulary: CopyVocabulary, token_ids: list[int]) -> list[tuple[str, slice]]:
    """Return each word of the caption, with its leading space, and its slice of `token_ids`."""
    caption = vocabulary.decode(token_ids)
    token_index_by_offset = {0: 0}
    for token_index in range(1, len(token_ids)):
        prefix = vocabulary.decode(token_ids[:token_index])
        next_character = caption[len(prefix) :][:1]
        is_boundary = next_character and (next_character == " " or is_unspaced(next_character))
        if is_boundary and caption.startswith(prefix):
            token_index_by_offset.setdefault(len(prefix), token_index)
    boundaries = [*token_index_by_offset.items(), (len(caption), len(token_ids))]
    return [
        (caption[start:end], slice(token_start, token_end))
        for (start, token_start), (end, token_end) in itertools.pairwise(boundaries)
    ]
