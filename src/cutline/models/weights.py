"""Loading and saving of torch weights as safetensors."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from cutline.errors import create_corrupt_file_error
from cutline.models.captioner import Captioner
from cutline.models.config import CaptionerConfig, EncoderConfig
from cutline.models.vision_encoder import VisionEncoder, VisionTower

_MAX_INITIALIZED_SIZE = 1024


def load_encoder(config: EncoderConfig, path: Path) -> VisionEncoder:
    """Return a frozen float32 encoder in eval mode."""
    with torch.device("meta"):
        if output_size := config.connector_size:
            scale_factor = config.vision.patches_per_side // config.grid_size
            encoder: VisionEncoder = VisionTower(config.vision, scale_factor, output_size)
        else:
            encoder = VisionEncoder(config.vision, config.grid_size, config.merges)
    return _assign_weights(encoder, path)


def load_captioner(config: CaptionerConfig, path: Path) -> Captioner:
    """Return a frozen float32 captioner in eval mode."""
    # The first random tensor on the meta device imports SymPy, which outlasts a small model's init.
    is_large = config.hidden_size * config.num_layers > _MAX_INITIALIZED_SIZE
    with torch.random.fork_rng([]), torch.device("meta" if is_large else "cpu"):
        captioner = Captioner(config)
    return _assign_weights(captioner, path)


def load_weights(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise create_corrupt_file_error(path, error) from None


def save_weights(weights: dict[str, Tensor], path: Path) -> None:
    contiguous = {name: tensor.contiguous() for name, tensor in weights.items()}
    path.write_bytes(save(contiguous, {"format": "pt"}))


def _assign_weights[Module: nn.Module](module: Module, path: Path) -> Module:
    try:
        module.load_state_dict(load_weights(path), assign=True)
    except RuntimeError as error:
        raise create_corrupt_file_error(path, error) from None
    return module.float().eval().requires_grad_(False)
