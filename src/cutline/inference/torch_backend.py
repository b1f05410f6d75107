"""The decoder backend that runs a torch module one step at a time."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from cutline.inference.generation import LogProbabilities, TokenIds
from cutline.models.decoder_state import (
    DecoderCache,
    DecoderContext,
    DecoderInputs,
    map_arrays,
)
from cutline.utils.torch_devices import copy_array_to_device


class StepwiseDecoder(Protocol):
    """What a torch module implements to be used for generation and exported to ONNX."""

    def prefill_cache(self, inputs: DecoderInputs[Tensor]) -> DecoderContext[Tensor]:
        """Compute everything that does not depend on the generated tokens."""

    def decode_step(
        self,
        token_ids: Tensor,
        position: Tensor,
        context: DecoderContext[Tensor],
        cache: DecoderCache[Tensor],
    ) -> tuple[Tensor, DecoderCache[Tensor]]:
        """Append `token_ids` [images, beams] at `position` [1], the length of `cache`.

        Returns next-token log-probabilities [images, beams, vocab_size] and the extended cache.
        """


class TorchDecoderState:
    """A `DecoderState` whose tensors stay on the decoder's device."""

    def __init__(self, decoder: StepwiseDecoder, context: DecoderContext[Tensor]) -> None:
        self._decoder, self._device = decoder, context.layers[0].keys.device
        self._context: DecoderContext[Tensor] = map_arrays(
            lambda tensor: tensor.detach().contiguous(), context
        )
        self._cache = DecoderCache.create_empty(context, context.layers[0].keys.new_zeros)

    @torch.no_grad()
    def compute_top_k(self, token_ids: TokenIds, k: int) -> tuple[LogProbabilities, TokenIds]:
        position = torch.tensor([self._cache.key_values.shape[-2]], device=self._device)
        log_probabilities, self._cache = self._decoder.decode_step(
            torch.tensor(token_ids, device=self._device), position, self._context, self._cache
        )
        top = log_probabilities.topk(k)
        return top.values.cpu().numpy(), top.indices.cpu().numpy()

    def reorder_cache(self, image_indices: TokenIds, beam_indices: TokenIds) -> None:
        images = torch.tensor(image_indices, device=self._device)
        beams = torch.tensor(beam_indices, device=self._device)
        if len(images) < len(self._context.layers[0].keys):
            self._context = map_arrays(lambda rows: rows[images], self._context)
        key_values, matches = self._cache.key_values, self._cache.ocr_matches
        self._cache = DecoderCache(
            key_values.transpose(3, 4)[:, :, images[:, None], beams].transpose(3, 4),
            None if matches is None else matches[images[:, None], beams],
        )


@dataclass(frozen=True)
class TorchDecoder:
    """A `DecoderBackend` for a `decoder` that is already on `device`."""

    decoder: StepwiseDecoder
    device: str

    def prefill(self, inputs: DecoderInputs[NDArray[Any]], thread_count: int) -> TorchDecoderState:
        context = self.decoder.prefill_cache(move_to_device(inputs, self.device))
        return TorchDecoderState(self.decoder, context)


def move_to_device(
    inputs: DecoderInputs[NDArray[Any]], device: torch.device | str
) -> DecoderInputs[Tensor]:
    tensors: DecoderInputs[Tensor] = map_arrays(
        lambda array: copy_array_to_device(array, device), inputs
    )
    return tensors
