"""The cross-entropy objective: next-token prediction with teacher forcing."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cutline.errors import CutlineError
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.training.collator import CaptionCollator, TokenBatch
from cutline.training.config import Recipe
from cutline.training.distributed import ProcessGroup
from cutline.training.loop import Batch, MetricAccumulator, Metrics
from cutline.training.objectives.invariance import InvarianceObjective
from cutline.training.objectives.replayed_loss import ReplayedLoss
from cutline.training.training_module import DatasetSplit, TrainingModule
from cutline.utils.cuda_graphs import can_capture
from cutline.utils.torch_devices import create_autocast

_MAX_CAPTION_TOKENS = 2048
_VALIDATION_BATCH_TOKENS = 2048


def tokenize_split(
    split: DatasetSplit,
    tokenizer: CaptionTokenizer,
    weights: Iterable[float] | None = None,
    packs_captions: bool = True,
) -> CaptionCollator:
    """Tokenize and pack the captions of `split`. `weights` has a loss weight for each caption."""
    captions_by_image = []
    for sample, vocabulary in zip(
        split.samples, split.inputs.get_copy_vocabularies(tokenizer), strict=True
    ):
        captions = vocabulary.encode(sample.captions)
        if (length := max(map(len, captions))) > _MAX_CAPTION_TOKENS:
            raise CutlineError(
                f"{sample.source_location}: the caption has {length:,} tokens, and the limit is "
                f"{_MAX_CAPTION_TOKENS:,}. Cutline does not truncate captions: shorten it."
            )
        captions_by_image.append([[*caption, tokenizer.eos_token_id] for caption in captions])
    return CaptionCollator(
        split.inputs, captions_by_image, tokenizer.bos_token_id, weights, packs_captions
    )


@dataclass
class CrossEntropyObjective:
    module: TrainingModule
    train_collator: CaptionCollator
    validation_collator: CaptionCollator
    batch_size: int
    """In packed rows."""
    recipe: Recipe
    processes: ProcessGroup
    invariance: InvarianceObjective | None = None
    repeat_count: int = 1
    """The number of passes over the training rows in one epoch."""

    def create_batches(self, epoch: int) -> list[Batch]:
        return (
            self.train_collator.create_batches(self.batch_size, [self.recipe.training.seed, epoch])
            * self.repeat_count
        )

    def compute_loss(self, micro_batch: Batch, batch: Batch) -> tuple[Tensor, MetricAccumulator]:
        if len(micro_batch) == len(batch) and (replayed := self._replay_forward(batch)):
            return replayed
        loss_sum, metrics, encoded = self._run_forward(self.train_collator, micro_batch)
        loss = loss_sum / self.train_collator.count_targets(batch)
        if self.invariance:
            clustering_loss = self.invariance.compute_loss(
                encoded.visual_tokens, self.train_collator.image_indices[micro_batch]
            )
            loss = loss + clustering_loss / len(batch)
        return loss, metrics

    @torch.no_grad()
    def validate(self, image_offset: int = 0) -> Metrics:
        """Return per-token loss and accuracy. `image_offset` pairs captions with wrong images."""
        collator = self.validation_collator
        self.module.eval()
        if self.invariance and not image_offset:
            self.invariance.fit_eraser()
        row_budget = _VALIDATION_BATCH_TOKENS // int(collator.lengths.mean())
        batch_size = max(1, min(self.module.inference_batch_size, row_budget))
        accumulators = self.processes.map(
            lambda batch: self._run_forward(collator, batch, image_offset)[1].to_floats(),
            collator.create_batches(batch_size, [0]),
        )
        return sum(accumulators, MetricAccumulator()).compute_means()

    @functools.cached_property
    def _replayed_loss(self) -> ReplayedLoss:
        return ReplayedLoss(self.module)

    def _replay_forward(self, batch: Batch) -> tuple[Tensor, MetricAccumulator] | None:
        """Return `compute_loss` of a whole batch, if a CUDA graph can compute it."""
        module, collator = self.module, self.train_collator
        if self.invariance or self.processes.is_distributed or not can_capture(module.device):
            return None
        inputs = module.collate_inputs(collator.inputs.select(collator.image_indices[batch]))
        if inputs is None:
            return None

        def compute_sums(tensors: list[Any]) -> Tensor:
            with create_autocast(module.device):
                encoded = module.encode_tensors(tensors[0])
            return torch.stack(self._compute_sums(encoded, tensors[1]))

        tokens = collator.collate(batch, module.device, is_coarse=True)
        sums = self._replayed_loss.compute(compute_sums, [inputs, tokens])
        count, (_, nll, correct_count) = collator.count_targets(batch), sums.detach()
        return sums[0] / count, MetricAccumulator({"loss": nll, "accuracy": correct_count}, count)

    def _run_forward(
        self, collator: CaptionCollator, rows: Batch, image_offset: int = 0
    ) -> tuple[Tensor, MetricAccumulator, Any]:
        """Return the loss and the metrics, summed over the targets, and the encoded images."""
        module = self.module
        image_indices, tokens = collator.image_indices[rows], collator.collate(rows, module.device)
        inputs = collator.inputs.select((image_indices + image_offset) % len(collator.inputs))
        if image_offset:
            inputs = inputs.with_copy_targets(collator.inputs.select(image_indices))
        with create_autocast(module.device):
            encoded = module.encode_images(inputs)
        loss, nll, correct_count = self._compute_sums(encoded, tokens)
        metrics = MetricAccumulator({"loss": nll, "accuracy": correct_count}, len(tokens.labels))
        return loss, metrics, encoded

    def _compute_sums(self, encoded: Any, tokens: TokenBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Return `compute_weighted_loss`, with the bag-of-words loss added."""
        module, settings = self.module, self.recipe.regularisation
        with create_autocast(module.device):
            logits = module.compute_logits(encoded, tokens)
            bag_logits = (
                module.compute_bag_of_words_logits(encoded) if settings.gist_weight else None
            )
        loss, nll, correct_count = compute_weighted_loss(logits, tokens, settings.label_smoothing)
        if bag_logits is not None:
            # EOS is masked out, and so are copied OCR tokens, which lie beyond the vocabulary.
            eos_token_id = module.constraints.eos_token_id
            labels = tokens.labels.where(tokens.labels < bag_logits.shape[1], eos_token_id)
            row_indices = tokens.target_indices // tokens.token_ids.shape[1]
            log_probabilities = bag_logits.float().log_softmax(-1)[row_indices, labels]
            log_likelihood = _sum_targets(log_probabilities * (labels != eos_token_id), tokens)
            loss = loss - settings.gist_weight * log_likelihood
        return loss, nll, correct_count


def _sum_targets(values: Tensor, tokens: TokenBatch) -> Tensor:
    return (values if tokens.is_target is None else values * tokens.is_target).sum()


def compute_weighted_loss(
    logits: Tensor, tokens: TokenBatch, label_smoothing: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weighted loss, the negative log-likelihood and the top-1 hits, as sums.

    `logits` is [rows, length, vocab].
    """
    return _FusedCrossEntropy.apply(logits.flatten(0, 1), tokens, label_smoothing)  # type: ignore[no-any-return]


class _FusedCrossEntropy(torch.autograd.Function):
    """Label-smoothed cross-entropy in a third of `cross_entropy`'s passes over the logits.

    On a CPU, `functional.cross_entropy` makes a step of the default decoder 17% to 58% slower.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, tokens: TokenBatch, smoothing: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        indices, probabilities = tokens.target_indices, logits.softmax(-1)
        max_logits = logits.amax(-1).float()[indices]
        label_logits = logits[indices, tokens.labels].float()
        # The largest probability never underflows, so it gives the log-normalizer safely.
        losses = max_logits - probabilities.amax(-1).float().log()[indices] - label_logits
        nll = _sum_targets(losses, tokens)
        correct_count = _sum_targets(label_logits == max_logits, tokens)
        if smoothing:
            losses = losses + smoothing * (label_logits - logits.mean(-1).float()[indices])
        ctx.saved = probabilities, tokens, smoothing
        ctx.mark_non_differentiable(nll, correct_count)
        return (losses * tokens.weights).sum(), nll, correct_count

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor, None, None]:
        gradient, tokens, smoothing = ctx.saved
        del ctx.saved  # the probabilities are modified in place, so a second backward must fail
        indices, labels, vocab_size = tokens.target_indices, tokens.labels, gradient.shape[-1]
        weights = tokens.weights * output_gradients[0]
        position_weights = weights.new_zeros(len(gradient)).index_add_(0, indices, weights)
        if smoothing:
            gradient.sub_(smoothing / vocab_size)
        # The labels' entries are differences of near-equal numbers, so they use float32.
        entries = indices * vocab_size + labels
        inverse = torch.searchsorted(entries.sort().values, entries)  # `unique` would synchronize
        label_weights = weights.new_zeros(len(entries)).index_add_(0, inverse, weights)[inverse]
        label_gradients = (
            gradient[indices, labels].float() * position_weights[indices]
            - (1 - smoothing) * label_weights
        )
        gradient.mul_(position_weights[:, None].to(gradient))
        gradient[indices, labels] = label_gradients.to(gradient)
        return gradient, None, None
