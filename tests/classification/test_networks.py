import numpy as np
import pytest
import torch

from cutline.classification import networks
from cutline.classification.inputs import ClassifierInputs
from cutline.classification.network_training import PcaProjection, train_color_network, train_mlp


def create_tinted_images(count, size):
    labels = np.arange(count) % 3
    noise = np.random.default_rng(0).integers(150, size=(count, size, size, 3))
    pixels = (noise + 40 * np.eye(3)[labels][:, None, None]).astype(np.uint8)
    return pixels, labels, np.ones(count, np.float32)


def test_mlp_inputs_follow_their_settings():
    tall_red = ClassifierInputs(np.full((1, 64, 64, 3), (255, 0, 0), np.uint8), np.array([0.5]))
    resized, padded = (networks.resize_for_mlp(tall_red, fit) for fit in ("resized", "padded"))
    assert networks.flatten_pixels(resized, "colour", "whole").sum() == 32 * 32
    assert networks.flatten_pixels(padded, "colour", "top").sum() == 16 * 16
    expected_luma = np.full((1, 512), 0.299)
    assert networks.flatten_pixels(resized, "grey", "alternate") == pytest.approx(expected_luma)
    assert networks.flatten_pixels(resized, "packed", "whole")[0, 0] == 0xFF0000 / 2**24


def test_color_network_learns_and_numpy_matches_torch():
    pixels, labels, weights = create_tinted_images(640, networks.COLOR_IMAGE_SIZE)
    arrays = train_color_network(pixels, labels, weights, 3, 0)
    logits = networks.compute_color_logits(arrays, pixels[:100])
    assert (logits.argmax(1) == labels[:100]).mean() > 0.98

    *convolutions, (weight, bias) = (
        [torch.from_numpy(arrays[f"colour.{index}.{name}"]) for name in ("weight", "bias")]
        for index in range(5)
    )
    feature_maps = torch.from_numpy(pixels[:100]).permute(0, 3, 1, 2) / 64 - 2
    for parameters, stride in zip(convolutions, (2, 2, 2, 1), strict=True):
        feature_maps = torch.conv2d(feature_maps, *parameters, stride, 1).relu()
    assert logits == pytest.approx((feature_maps.mean((2, 3)) @ weight.T + bias).numpy(), abs=1e-4)


def test_mlp_learns_and_folding_the_projection_keeps_its_logits():
    pixels, labels, weights = create_tinted_images(1500, 16)
    projection = PcaProjection.from_features(features := pixels.reshape(1500, -1) / np.float32(255))
    projected = projection.project_features(features)
    arrays = train_mlp(projected, labels, weights, [20, 10, 3], 0.01, 0)
    logits = networks.compute_mlp_logits(projection.fold_into_mlp(arrays), features)
    assert logits == pytest.approx(networks.compute_mlp_logits(arrays, projected), abs=1e-3)
    assert (logits.argmax(1) == labels).all()
