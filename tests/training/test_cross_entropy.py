import numpy as np
import pytest
import torch
from torch.nn import functional

from cutline.training.collator import CaptionCollator, TokenBatch
from cutline.training.objectives.cross_entropy import compute_weighted_loss


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_loss_and_gradient_match_torch(smoothing):
    torch.manual_seed(0)
    logits = (30 * torch.randn(3, 7, 11)).requires_grad_()
    indices, labels, weights = torch.randint(18, (60,)), torch.randint(11, (60,)), torch.randn(60)
    tokens = TokenBatch(None, None, None, indices, labels, weights)
    actual = compute_weighted_loss(logits, tokens, smoothing)[0]
    losses = functional.cross_entropy(
        logits.flatten(0, 1)[indices], labels, reduction="none", label_smoothing=smoothing
    )
    expected = (losses * weights).sum()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(2 * loss, logits) for loss in (actual, expected))
    )


def test_labels_are_shifted_once_and_eos_is_a_target():
    captions = [[[5, 6, 0], [5, 0], [7, 0]], [[8, 0]]]
    collator = CaptionCollator(None, captions, 9, [1, 2, 3, 4])
    tokens = collator.collate(np.arange(2), torch.device("cpu"))
    assert tokens.token_ids[0].tolist() == [9, 5, 6, 7]
    assert tokens.positions[0].tolist() == [0, 1, 2, 1]
    input_ids = tokens.token_ids.flatten()[tokens.target_indices].tolist()
    assert list(zip(input_ids, tokens.labels.tolist(), tokens.weights.tolist(), strict=True)) == [
        *[(9, 5, 2), (5, 0, 2)],
        *[(9, 5, 1), (5, 6, 1), (6, 0, 1)],
        *[(9, 7, 3), (7, 0, 3)],
        *[(9, 8, 4), (8, 0, 4)],
    ]
