"""The decoder backend for a GPU."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cutline.inference.accelerator.beam_search import DeviceBeamSearch, list_hypotheses
from cutline.inference.generation import (
    DecodingConstraints,
    GenerationConfig,
    Hypothesis,
    LogProbabilities,
    TokenIds,
    run_beam_search,
)
from cutline.inference.torch_backend import TorchDecoder, TorchDecoderState
from cutline.models.adapted_llama import AdaptedLlama
from cutline.models.captioner import Captioner
from cutline.models.decoder_state import DecoderInputs, OcrInputs, list_arrays, map_arrays
from cutline.models.llama import Llama
from cutline.utils.device_batches import (
    get_device_batch_size,
    round_down_to_power_of_two,
    round_up_to_power_of_two,
)
from cutline.utils.device_thread import DeviceThread
from cutline.utils.torch_devices import copy_to_host, get_matmul_dtype, stage_array

type Decoder = Captioner | Llama | AdaptedLlama

_MAX_BEAMS_PER_BATCH = 1024
_MIN_OCR_WORDS = 32
_MIN_BFLOAT16_HIDDEN_SIZE = 512  # a narrower decoder is bound by kernel launches


def create_torch_decoder(decoder: Decoder, device: str) -> "TorchDecoder | DeviceDecoder":
    """Return the backend for `device`. It takes ownership of `decoder`, which is on the CPU."""
    if get_device_batch_size(device):
        return DeviceDecoder(decoder, device)
    return TorchDecoder(decoder, device)


class DeviceDecoder:
    """A thread-safe `DecoderBackend` whose work runs on the `DeviceThread`."""

    def __init__(self, decoder: Decoder, device: str) -> None:
        self.module, self.thread = decoder, DeviceThread.get_instance(device)
        self.dtype = get_matmul_dtype(self.thread.device)
        if isinstance(decoder, Captioner) and self.dtype != torch.float32:
            config = decoder.config
            # The pointer-generator compares logits with copy scores, so they cannot be centered.
            if config.hidden_size < _MIN_BFLOAT16_HIDDEN_SIZE or config.num_ocr_layers:
                self.dtype = torch.float32
            else:
                decoder.decoder.center_output_embeddings(self.dtype)
        self.thread.load_module(decoder, self.dtype)

    def prefill(
        self, inputs: DecoderInputs[NDArray[Any]], thread_count: int
    ) -> "DeviceDecoderState":
        """The work is deferred until the kind of search is known."""
        return DeviceDecoderState(self, inputs)

    def search_batch(
        self,
        inputs: DecoderInputs[NDArray[Any]],
        config: GenerationConfig,
        constraints: DecodingConstraints,
    ) -> list[list[Hypothesis]]:
        """Run beam search on the device, without `constraints.is_repetitive`."""
        device, image_count = self.thread.device, len(inputs.features)
        if inputs.ocr:
            inputs = replace(inputs, ocr=_pad_ocr_words(inputs.ocr))
        row_count = round_up_to_power_of_two(image_count)
        staged = map_arrays(lambda rows: stage_array(rows, device, row_count), inputs)
        config = GenerationConfig(config.beams, config.length_penalty)
        key = config, constraints, *((array.shape, array.dtype) for array in list_arrays(staged))

        def run_search() -> list[Tensor]:
            is_cuda = device.type == "cuda"
            tensors = map_arrays(lambda rows: rows.to(device, non_blocking=is_cuda), staged)
            search = self.thread.get_workspace(
                self.module,
                key,
                lambda: DeviceBeamSearch(self.module, tensors, config, constraints),
            )
            return list(map(copy_to_host, search.run(self.module, tensors)))

        links, scores = (
            steps[:, :, :image_count] for steps in self.thread.run(run_search, self.dtype)
        )
        return list_hypotheses(links, scores, config.length_penalty)


@dataclass
class _SteppedState:
    """A `DecoderState` for a search on the host, such as sampling. Each call waits for the GPU."""

    decoder: DeviceDecoder
    inputs: DecoderInputs[NDArray[Any]]

    def compute_top_k(self, token_ids: TokenIds, k: int) -> tuple[LogProbabilities, TokenIds]:
        return self.decoder.thread.run(
            lambda: self._state.compute_top_k(token_ids, k), self.decoder.dtype
        )

    def reorder_cache(self, image_indices: TokenIds, beam_indices: TokenIds) -> None:
        self.decoder.thread.run(lambda: self._state.reorder_cache(image_indices, beam_indices))

    @functools.cached_property
    def _state(self) -> TorchDecoderState:
        device = str(self.decoder.thread.device)
        return TorchDecoder(self.decoder.module, device).prefill(self.inputs, 1)


class DeviceDecoderState(_SteppedState):
    """A `SearchingState`."""

    def run_beam_search(
        self, config: GenerationConfig, constraints: DecodingConstraints
    ) -> list[list[Hypothesis]]:
        """Search on the device, and again on the host for each image whose best caption repeats."""
        batch_size = round_down_to_power_of_two(_MAX_BEAMS_PER_BATCH // config.beams)
        results: list[list[Hypothesis]] = []
        for start in range(0, len(self.inputs.features), batch_size):
            batch = _select_images(self.inputs, slice(start, start + batch_size))
            results += self.decoder.search_batch(batch, config, constraints)
        if not (is_repetitive := constraints.is_repetitive):
            return results
        indices = []
        for index, (best, *others) in enumerate(results):
            if is_repetitive(best.token_ids):
                indices.append(index)
            else:
                results[index][1:] = [
                    other
                    for other in others
                    if not (other.is_finished and is_repetitive(other.token_ids))
                ]
        if indices:
            state = _SteppedState(self.decoder, _select_images(self.inputs, indices))
            repeated = run_beam_search(state, len(indices), config, constraints)
            for index, hypotheses in zip(indices, repeated, strict=True):
                results[index] = hypotheses
        return results


def _select_images(
    inputs: DecoderInputs[NDArray[Any]], indices: slice | list[int]
) -> DecoderInputs[NDArray[Any]]:
    selected: DecoderInputs[NDArray[Any]] = map_arrays(lambda rows: rows[indices], inputs)
    return selected


def _pad_ocr_words(ocr: OcrInputs[NDArray[Any]]) -> OcrInputs[NDArray[Any]]:
    """Pad the word count to a power of two, so that batches share a few workspaces."""
    word_count = ocr.hashed_ids.shape[1]
    padded_count = round_up_to_power_of_two(max(_MIN_OCR_WORDS, word_count))
    widths = (0, 0), (0, padded_count - word_count), (0, 0)
    return replace(
        ocr,
        layout_features=np.pad(ocr.layout_features, widths),
        hashed_ids=np.pad(ocr.hashed_ids, widths),
        variant_token_ids=np.pad(ocr.variant_token_ids, widths, constant_values=-1),
    )
