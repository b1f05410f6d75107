"""The pixel MLP and the color network: their inputs, their architectures and NumPy inference.

Each `forward_*` function defines an architecture over callable layers. Training passes torch
modules, and inference passes the NumPy layers below, so that prediction does not import torch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cutline.classification.inputs import (
    Arrays,
    ClassifierInputs,
    resize_pixels,
    restore_aspect_ratio,
)

type Layer = Callable[[Any], Any]
"""A function of a torch tensor, or of a NumPy array."""

MLP_PREFIX, COLOR_PREFIX = "dense", "colour"  # of the stored array names
COLOR_IMAGE_SIZE, COLOR_KERNEL_SIZE, COLOR_PADDING = 48, 3, 1
COLOR_CHANNELS, COLOR_STRIDES = (3, 24, 48, 64, 64), (2, 2, 2, 1)

_MLP_IMAGE_SIZE = 32
_CHANNEL_WEIGHTS = {
    "grey": np.array([0.299, 0.587, 0.114], np.float32) / 255,
    "packed": np.array([2**16, 2**8, 1], np.float32) / 2**24,
}


def forward_mlp(layers: Sequence[Layer], relu: Layer, features: Any) -> Any:
    """Map [images, features] to logits [images, classes]. All `layers` are linear."""
    for linear in layers[:-1]:
        features = relu(linear(features))
    return layers[-1](features)


def forward_color_network(layers: Sequence[Layer], relu: Layer, pixels: Any) -> Any:
    """Map uint8 [images, height, width, 3] to logits. `layers` are convolutions, then a linear."""
    feature_maps = pixels.swapaxes(2, 3).swapaxes(1, 2) / np.float32(64) - 2  # channels first
    for convolution in layers[:-1]:
        feature_maps = relu(convolution(feature_maps))
    return layers[-1](feature_maps.mean((2, 3)))


def resize_for_mlp(inputs: ClassifierInputs, fit: str) -> np.ndarray:
    """Return [images, 32, 32, 3], stretched or, if `fit` is "padded", zero-padded."""
    images = np.zeros((len(inputs), _MLP_IMAGE_SIZE, _MLP_IMAGE_SIZE, 3), np.uint8)
    aspect_ratios = inputs.aspect_ratios.tolist() if fit == "padded" else [1.0] * len(inputs)
    for image, thumbnail, ratio in zip(images, inputs.thumbnails, aspect_ratios, strict=True):
        resized = restore_aspect_ratio(thumbnail, ratio, _MLP_IMAGE_SIZE)
        image[: resized.shape[0], : resized.shape[1]] = resized
    return images


def flatten_pixels(images: np.ndarray, color: str, part: str) -> np.ndarray:
    """Return the MLP's inputs [images, features], from 0 to 1. `PixelSettings` has the choices."""
    if part == "top":
        images = images[:, : _MLP_IMAGE_SIZE // 2]
    elif part == "alternate":
        images = images[:, np.indices(images.shape[1:3]).sum(0) % 2 == 0]
    values = images / np.float32(255) if color == "colour" else images @ _CHANNEL_WEIGHTS[color]
    return np.asarray(values).reshape(len(images), math.prod(values.shape[1:]))


def compute_mlp_logits(arrays: Arrays, features: np.ndarray) -> np.ndarray:
    return np.asarray(forward_mlp(_load_layers(arrays, MLP_PREFIX), _apply_relu, features))


def compute_color_logits(arrays: Arrays, thumbnails: np.ndarray) -> np.ndarray:
    pixels = np.stack([resize_pixels(image, *[COLOR_IMAGE_SIZE] * 2) for image in thumbnails])
    return run_color_network(arrays, COLOR_PREFIX, pixels)


def run_color_network(arrays: Arrays, prefix: str, pixels: np.ndarray) -> np.ndarray:
    return np.asarray(forward_color_network(_load_layers(arrays, prefix), _apply_relu, pixels))


def _load_layers(arrays: Arrays, prefix: str) -> list[Layer]:
    layer_count = sum(name.startswith(f"{prefix}.") for name in arrays) // 2
    return [
        partial(
            _apply_layer,
            arrays[f"{prefix}.{index}.weight"],
            arrays[f"{prefix}.{index}.bias"],
            index,
        )
        for index in range(layer_count)
    ]


def _apply_layer(
    weight: np.ndarray, bias: np.ndarray, index: int, inputs: np.ndarray
) -> np.ndarray:
    """Apply a linear layer or, with a 4-D `weight`, the color network's convolution `index`."""
    if weight.ndim == 2:
        return np.asarray(inputs @ weight.T + bias)
    padding, stride = (COLOR_PADDING, COLOR_PADDING), COLOR_STRIDES[index]
    padded = np.pad(np.moveaxis(inputs, 1, -1), [(0, 0), padding, padding, (0, 0)])
    # [images, height, width, channels, kernel height, kernel width]
    windows = np.lib.stride_tricks.sliding_window_view(padded, weight.shape[2:], (1, 2))
    outputs = np.tensordot(windows[:, ::stride, ::stride], weight, ((3, 4, 5), (1, 2, 3)))
    return np.asarray(np.moveaxis(outputs + bias, -1, 1))


def _apply_relu(values: np.ndarray) -> np.ndarray:
    return values.clip(0)
