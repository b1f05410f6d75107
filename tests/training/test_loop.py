import numpy as np
import pytest
import torch

from cutline.errors import CutlineError
from cutline.inference.torch_backend import move_to_device
from cutline.models.captioner import Captioner
from cutline.models.config import CaptionerConfig, NoiseConfig
from cutline.models.decoder_state import DecoderInputs
from cutline.training.collator import CaptionCollator
from cutline.training.loop import (
    LoopConfig,
    MetricAccumulator,
    compute_step_decay,
    compute_warmup_cosine,
    fit_module,
)
from cutline.training.objectives.cross_entropy import compute_weighted_loss


class RegressionObjective:
    """Runs out of memory in the backward pass of a micro-batch above `max_rows`."""

    def __init__(self, max_rows):
        torch.manual_seed(0)
        self.module, self.rows = torch.nn.Linear(3, 1), torch.randn(8, 4)
        self.max_rows, self.failed_sizes = max_rows, []

    def create_batches(self, epoch):
        return [np.arange(8), np.arange(1, 7)]

    def compute_loss(self, micro_batch, batch):
        def check_memory(gradient):
            if len(micro_batch) > self.max_rows:
                self.failed_sizes.append(len(micro_batch))
                raise torch.OutOfMemoryError("CUDA out of memory.")

        rows = self.rows[micro_batch]
        inputs = rows[:, :3].requires_grad_() * 1
        inputs.register_hook(check_memory)  # runs after some gradients have accumulated
        loss = (self.module(inputs) - rows[:, 3:]).square().sum()
        return loss / len(batch), MetricAccumulator({"loss": loss.detach()}, len(rows))

    def validate(self):
        return {"loss": 1.0}

    def fit(self):
        config = LoopConfig("test", 2, lambda *_: 0.1, 0.0, 9, 0, keeps_last_epoch=True)
        history = fit_module(self.module, self, config).history
        return [history[-1]["train"]["loss"], *self.module.weight[0].tolist()]


def test_out_of_memory_halves_the_micro_batches_and_keeps_the_result():
    limited = RegressionObjective(max_rows=2)
    assert limited.fit() == pytest.approx(RegressionObjective(max_rows=8).fit(), abs=1e-5)
    assert limited.failed_sizes == [8, 4]
    with pytest.raises(CutlineError, match="out of memory"):
        RegressionObjective(max_rows=0).fit()


def test_forward_and_backward_read_no_value_from_the_device():
    """A meta tensor has no values, so every operator that would wait for a GPU raises."""
    noise = NoiseConfig(dropout=0.1, feature_noise=0.1, region_dropout=0.5)
    captioner = Captioner(CaptionerConfig(5, 8, 12, 20, 16, 1, 2, 32), noise).to("meta")
    inputs = move_to_device(DecoderInputs(np.zeros((2, 5, 8), np.float16)), "meta")
    collator = CaptionCollator(None, [[[3, 4, 0], [3, 5, 0]], [[6, 0]]], 0)
    tokens = collator.collate(np.arange(2), torch.device("meta"))
    logits = captioner(
        captioner.encode_images(inputs), tokens.token_ids, tokens.positions, tokens.visible_until
    )
    compute_weighted_loss(logits, tokens, 0.1)[0].backward()
    assert captioner.output_bias.grad.shape == (12,)


def test_linear_warmup_then_cosine_decay():
    multipliers = [compute_warmup_cosine(step, 109, 0.09) for step in range(109)]
    assert multipliers[:10] == pytest.approx(np.arange(1, 11) / 10)
    assert (multipliers[59], multipliers[-1]) == pytest.approx((0.5, 0), abs=1e-3)


def test_step_decay_halves_at_even_intervals():
    assert [compute_step_decay(step, 6, 2) for step in range(6)] == [1, 1, 0.5, 0.5, 0.25, 0.25]
