"""SmolVLM's language model in training, on cached image tokens or cached keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cutline.inference.captioner_inputs import CaptionerInputs
from cutline.inference.generation import DecodingConstraints
from cutline.inference.torch_backend import TorchDecoderState, move_to_device
from cutline.models.adapted_llama import AdaptedLlama
from cutline.models.decoder_state import (
    DecoderContext,
    DecoderInputs,
    KeyValues,
    PromptInputs,
    map_arrays,
)
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.training.adapter.lora import LoraModule
from cutline.training.collator import TokenBatch

_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 32, 128


@dataclass(frozen=True)
class EncodedPrompts:
    context: DecoderContext[Tensor]

    def select(self, indices: Tensor) -> "EncodedPrompts":
        return EncodedPrompts(map_arrays(lambda rows: rows[indices], self.context))


def stack_key_values(context: DecoderContext[NDArray[Any]]) -> NDArray[Any]:
    """Return [images, layers, 2, heads, prompt length, head_size], as the module's inputs."""
    return np.stack([np.stack([layer.keys, layer.values], 1) for layer in context.layers], 1)


class SmolVlmModule(LoraModule):
    """A row of its inputs is an image's tokens, or else its result of `stack_key_values`."""

    def __init__(
        self,
        model: AdaptedLlama,
        tokenizer: CaptionTokenizer,
        prompt: PromptInputs[Sequence[int]],
        column_token_count: int = 0,
    ) -> None:
        boundary_ids = tokenizer.bos_token_id, tokenizer.eos_token_id
        super().__init__(tokenizer, DecodingConstraints(*boundary_ids, len(tokenizer), 0))
        self.model, self._prompt, self._column_token_count = model, prompt, column_token_count

    @property
    def lora_model(self) -> nn.Module:
        return self.model.adapted

    @property
    def inference_batch_size(self) -> int:
        return _CPU_BATCH_SIZE if self.device.type == "cpu" else _GPU_BATCH_SIZE

    def collate_inputs(self, inputs: CaptionerInputs) -> DecoderInputs[Tensor] | None:
        if inputs.features.rows[0].ndim != 2:
            return None
        batch = inputs.collate(self.tokenizer, self._prompt, self._column_token_count)
        return move_to_device(batch, self.device)

    @torch.no_grad()
    def encode_tensors(self, inputs: DecoderInputs[Tensor]) -> EncodedPrompts:
        return EncodedPrompts(self.model.prefill_cache(inputs))

    def encode_images(self, inputs: CaptionerInputs) -> EncodedPrompts:
        if batch := self.collate_inputs(inputs):
            return self.encode_tensors(batch)
        rows = inputs.features.stack(range(len(inputs)))
        layers = torch.from_numpy(rows).to(self.device, torch.float32).unbind(1)
        return EncodedPrompts(DecoderContext([KeyValues(*layer.unbind(1)) for layer in layers]))

    def compute_logits(self, encoded: EncodedPrompts, tokens: TokenBatch) -> Tensor:
        return self.model.adapted.forward(
            encoded.context, tokens.token_ids, tokens.positions, tokens.visible_until
        )

    def create_decoder_state(self, encoded: EncodedPrompts) -> TorchDecoderState:
        return TorchDecoderState(self.model.eval(), encoded.context)
