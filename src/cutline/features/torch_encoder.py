"""The torch `EncoderBackend`s, for float precision on a CPU and on a GPU."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cutline.models.vision_encoder import VisionEncoder
from cutline.utils.cuda_graphs import ReplayedCall
from cutline.utils.device_batches import (
    AdaptiveBatchSize,
    get_device_batch_size,
    round_down_to_power_of_two,
    round_up_to_power_of_two,
)
from cutline.utils.device_thread import DeviceThread
from cutline.utils.torch_devices import copy_to_host, get_matmul_dtype, stage_array

_MAX_TOKENS_PER_BATCH = 2**16  # enough to fill a GPU


def create_torch_encoder(encoder: VisionEncoder, device: str) -> "TorchEncoder | DeviceEncoder":
    """Return the backend for `device`. It takes ownership of `encoder`, which is on the CPU."""
    if batch_size := get_device_batch_size(device):
        return DeviceEncoder(encoder, device, batch_size)
    return TorchEncoder(encoder)


class TorchEncoder:
    """Encodes one image at a time, so that an image's features never depend on its batch."""

    def __init__(self, encoder: VisionEncoder) -> None:
        self._encoder = encoder
        self._lock = threading.Lock()

    @torch.inference_mode()
    def encode(self, pixels: NDArray[np.uint8], thread_count: int) -> NDArray[np.float16]:
        with self._lock:
            tokens = [self._encoder(image) for image in torch.tensor(pixels).split(1)]
        return torch.cat(tokens).half().numpy()


class DeviceEncoder:
    """A `DeviceBackend`. A batch is padded to a power of two, so that few graphs are captured."""

    def __init__(self, encoder: VisionEncoder, device: str, batch_size: int) -> None:
        self.device_batch_size = batch_size
        self._encoder, self._thread = encoder, DeviceThread.get_instance(device)
        self._dtype = get_matmul_dtype(self._thread.device)
        self._thread.load_module(encoder, self._dtype)
        max_images = round_down_to_power_of_two(_MAX_TOKENS_PER_BATCH // len(encoder.coverage))
        self._batch_size = AdaptiveBatchSize(min(batch_size, max_images))

    def encode(self, pixels: NDArray[np.uint8], thread_count: int) -> NDArray[np.float16]:
        def encode_rows(indices: Sequence[int]) -> NDArray[np.float16]:
            row_count = round_up_to_power_of_two(len(indices))
            batch = pixels[indices[0] : indices[-1] + 1]
            staged = stage_array(batch, self._thread.device, row_count)
            features = self._thread.run(lambda: self._run_encoder(staged), self._dtype)
            return features.numpy()[: len(indices)]

        return np.stack(self._batch_size.map(encode_rows, range(len(pixels))))

    def _run_encoder(self, staged: Tensor) -> Tensor:
        device = self._thread.device
        pixels, call = self._thread.get_workspace(
            self._encoder,
            staged.shape,
            lambda: (torch.empty_like(staged, device=device), ReplayedCall[Tensor](device)),
        )
        pixels.copy_(staged, non_blocking=pixels.is_cuda)
        return copy_to_host(call.run(lambda: self._encoder(pixels).half()))
