"""Training the pixel MLP and the color network in torch, and exporting them as NumPy arrays."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cutline.classification import networks
from cutline.classification.inputs import Arrays
from cutline.training.loop import (
    Batch,
    LoopConfig,
    MetricAccumulator,
    Metrics,
    compute_warmup_cosine,
    fit_module,
)

_PCA_COMPONENT_COUNT, _MAX_PCA_EXAMPLES = 160, 3000
_MLP_STEP_COUNT, _MLP_BATCH_SIZE = 300, 256
_COLOR_EPOCHS, _COLOR_BATCH_SIZE, _COLOR_LEARNING_RATE = 4, 64, 6e-3
_WARMUP_FRACTION, _WEIGHT_DECAY, _LABEL_SMOOTHING = 0.15, 0.05, 0.05


@dataclass(frozen=True)
class PcaProjection:
    """A projection of pixels onto their principal components.

    The MLP's first layer trains on these at a twentieth of the cost. The projection is then folded
    into that layer, so the stored model reads pixels.
    """

    mean: np.ndarray
    components: np.ndarray
    """[features, components]"""

    @classmethod
    def from_features(cls, features: np.ndarray) -> Self:
        sample = torch.from_numpy(features[:: len(features) // _MAX_PCA_EXAMPLES + 1].copy())
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            rank = min(_PCA_COMPONENT_COUNT, *sample.shape)
            _, singular_values, components = torch.pca_lowrank(sample, rank)
        # Half whitening: the low-variance components are informative, but are the noisiest.
        stds = (singular_values / len(sample) ** 0.5).clamp(1e-3)
        return cls(sample.mean(0).numpy(), (components / (stds * stds.mean()).sqrt()).numpy())

    def project_features(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(features @ self.components - self.mean @ self.components)

    def fold_into_mlp(self, arrays: Arrays) -> Arrays:
        weight = arrays["dense.0.weight"] @ self.components.T
        bias = arrays["dense.0.bias"] - weight @ self.mean
        return arrays | {"dense.0.weight": weight, "dense.0.bias": bias}


def train_mlp(
    features: np.ndarray,
    labels: np.ndarray,
    example_weights: np.ndarray,
    layer_sizes: Sequence[int],
    learning_rate: float,
    seed: int,
) -> Arrays:
    """`layer_sizes` are the hidden sizes, followed by the number of classes."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        sizes = itertools.pairwise([features.shape[1], *layer_sizes])
        layers = list(itertools.starmap(nn.Linear, sizes))
    objective = _CrossEntropyObjective(
        networks.forward_mlp,
        layers,
        features,
        labels,
        example_weights,
        _MLP_BATCH_SIZE,
        _MLP_STEP_COUNT,
        seed,
    )
    objective.fit_layers("pixels", learning_rate)
    return _export_arrays(networks.MLP_PREFIX, layers)


def train_color_network(
    pixels: np.ndarray,
    labels: np.ndarray,
    example_weights: np.ndarray,
    class_count: int,
    seed: int,
    prefix: str = networks.COLOR_PREFIX,
    epochs: int = _COLOR_EPOCHS,
) -> Arrays:
    """Train a small CNN on raw color, which the encoder's features partly discard."""
    channel_pairs = itertools.pairwise(networks.COLOR_CHANNELS)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        blocks = [
            (
                nn.Conv2d(*channels, networks.COLOR_KERNEL_SIZE, stride, networks.COLOR_PADDING),
                nn.BatchNorm2d(channels[1]),
            )
            for channels, stride in zip(channel_pairs, networks.COLOR_STRIDES, strict=True)
        ]
        linear = nn.Linear(networks.COLOR_CHANNELS[-1], class_count)
    objective = _CrossEntropyObjective(
        networks.forward_color_network,
        [*itertools.starmap(nn.Sequential, blocks), linear],
        pixels,
        labels,
        example_weights,
        _COLOR_BATCH_SIZE,
        epochs * len(labels) // _COLOR_BATCH_SIZE,
        seed,
    )
    objective.fit_layers(f"{prefix} network", _COLOR_LEARNING_RATE)
    fused = itertools.starmap(nn.utils.fuse_conv_bn_eval, blocks)
    return _export_arrays(prefix, [*fused, linear])


@dataclass(frozen=True)
class _CrossEntropyObjective:
    """Weighted cross-entropy for a fixed number of steps, so the validation split stays unseen."""

    forward: Callable[[Sequence[networks.Layer], networks.Layer, Tensor], Tensor]
    layers: Sequence[nn.Module]
    inputs: np.ndarray
    labels: np.ndarray
    example_weights: np.ndarray
    batch_size: int
    step_count: int
    seed: int

    def create_batches(self, epoch: int) -> Sequence[Batch]:
        rng, row_count = np.random.default_rng(self.seed), len(self.labels)
        total = self.step_count * self.batch_size
        order = np.concatenate([rng.permutation(row_count) for _ in range(total // row_count + 1)])
        return list(order[:total].reshape(self.step_count, -1))

    def compute_loss(self, micro_batch: Batch, batch: Batch) -> tuple[Tensor, MetricAccumulator]:
        inputs, labels, weights = (
            torch.from_numpy(array[micro_batch])
            for array in (self.inputs, self.labels, self.example_weights)
        )
        logits = self.forward(self.layers, torch.relu, inputs)
        total = weights @ functional.cross_entropy(
            logits, labels, reduction="none", label_smoothing=_LABEL_SMOOTHING
        )
        return total / len(batch), MetricAccumulator({"loss": total.detach()}, len(micro_batch))

    def validate(self) -> Metrics:
        return {"loss": 0.0}

    def fit_layers(self, phase: str, learning_rate: float) -> None:
        config = LoopConfig(
            phase,
            1,
            lambda step, steps: (
                learning_rate * compute_warmup_cosine(step, steps, _WARMUP_FRACTION)
            ),
            weight_decay=_WEIGHT_DECAY,
            patience=1,
            seed=self.seed,
        )
        fit_module(nn.ModuleList(self.layers), self, config)


def _export_arrays(prefix: str, layers: Sequence[nn.Module]) -> Arrays:
    weights = nn.ModuleList(layers).state_dict(prefix=f"{prefix}.")
    return {name: tensor.numpy() for name, tensor in weights.items()}
