import torch

from cutline.training.compact.module import augment_images


def test_augmentation_preserves_orientation_and_hue():
    torch.manual_seed(0)
    pixels = torch.zeros(50, 32, 32, 3, dtype=torch.uint8)
    pixels[:, :, :16, 0] = pixels[:, :, 16:, 2] = 200
    augmented = augment_images(pixels, 1.0)
    assert (augmented[:, :, :8].argmax(-1) == 0).all()
    assert (augmented[:, :, -8:].argmax(-1) == 2).all()
    assert len(augmented.unique(dim=0)) == 50
