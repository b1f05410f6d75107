"""What the estimates of a run's duration share: the device's measured throughput, and the log."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from cutline.models.config import EncoderConfig
from cutline.utils.progress import format_duration, logger
from cutline.utils.torch_devices import create_autocast

_BYTES_PER_TOKEN = 4.2


@dataclass
class EstimateLogger:
    """Logs the remaining seconds of each encoding step. The first log adds `training_seconds`."""

    training_seconds: float | None = None
    use_ocr: bool = False

    def __call__(self, encoding_seconds: float) -> None:
        encoding_duration = format_duration(encoding_seconds)
        if self.training_seconds is not None:
            logger.info(
                "%s will take about %s%s.",
                "Excluding OCR, this" if self.use_ocr else "This",
                format_duration(encoding_seconds + self.training_seconds),
                f": {encoding_duration} to encode and "
                f"{format_duration(self.training_seconds)} to train"
                if encoding_seconds
                else "",
            )
            self.training_seconds = None
        elif encoding_seconds:
            logger.info("This step adds about %s.", encoding_duration)


def estimate_token_count(captions: Sequence[str]) -> float:
    return sum(len(caption.encode()) for caption in captions) / _BYTES_PER_TOKEN


def estimate_encoder_flops(config: EncoderConfig) -> float:
    """Count the operations of a forward pass on one image, without token merging."""
    vision, token_count = config.vision, config.vision.patches_per_side**2
    token_flops = 24 * vision.hidden_size**2 + 4 * token_count * vision.hidden_size
    return vision.num_layers * token_count * token_flops


def measure_flops_per_second(device_name: str) -> float:
    device = torch.device(device_name)
    size = 512 if device.type == "cpu" else 4096
    matrix, durations = torch.ones(size, size, device=device), []
    for _ in range(8):
        start_time = time.perf_counter()
        with create_autocast(device):
            float((matrix @ matrix)[0, 0])  # reading a value waits for the device
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations)
