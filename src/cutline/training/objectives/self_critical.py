"""Self-critical sequence training (Rennie et al., 2017): REINFORCE on caption metrics."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cutline.data.dataset import Dataset, Sample
from cutline.errors import CutlineError
from cutline.evaluation.bootstrap import compute_corpus_scores
from cutline.evaluation.metrics.hash_index import Floats
from cutline.evaluation.metrics.health import has_dangling_ending
from cutline.evaluation.metrics.ngrams import MAX_NGRAM_ORDER, DocumentFrequencies
from cutline.evaluation.metrics.ptb_tokenizer import tokenize
from cutline.evaluation.metrics.references import (
    METRICS,
    NO_CIDER_MESSAGE,
    References,
    compute_scores,
)
from cutline.inference.generation import GenerationConfig, sample_tokens
from cutline.tokenization.facts import FactChecker
from cutline.training.callbacks import Callback
from cutline.training.checkpoint import CheckpointManager
from cutline.training.collator import CaptionCollator
from cutline.training.config import Recipe, SelfCriticalSettings
from cutline.training.distributed import ProcessGroup
from cutline.training.loop import (
    Batch,
    LoopConfig,
    MetricAccumulator,
    Metrics,
    compute_step_decay,
    fit_module,
)
from cutline.training.objectives.cross_entropy import compute_weighted_loss
from cutline.training.results import SelfCriticalResult
from cutline.training.training_module import DatasetSplit, TrainingModule
from cutline.utils.torch_devices import create_autocast

_MAX_VALIDATION_IMAGES = 1000
_SAMPLING_TOP_K = 20
_CPU_BUCKET_ROWS = 8
_REPORTED_METRICS = ("cider", "meteor", "bleu_4", "rouge_l")
_GREEDY, _BEAM = GenerationConfig(1), GenerationConfig()
# EOS is scored as a word. Otherwise "sitting on a" is rewarded for the n-grams that it begins.
_EOS_WORD = " endofcaption"
# Add-one smoothing for n > 1 (Lin and Och, 2004). Without it, most single captions score 0.
_BLEU_SMOOTHING = np.array([0, *[1] * (MAX_NGRAM_ORDER - 1)] * 2 + [0])


class RewardFunction:
    """A weighted sum of caption metrics, against the references of `samples`."""

    def __init__(
        self,
        settings: SelfCriticalSettings,
        dataset: Dataset,
        samples: Sequence[Sample],
        frequencies: DocumentFrequencies | None = None,
    ) -> None:
        self._weights, self._samples = settings.reward_weights, samples
        captions = [[caption + _EOS_WORD for caption in sample.captions] for sample in samples]
        self.references = References(captions, frequencies)
        if "cider" in self._weights and not self.references.has_cider:
            raise CutlineError(f"{NO_CIDER_MESSAGE} Choose another self_critical.reward.")
        self.fact_columns = [
            (FactChecker(dataset.get_column(column)), dataset.get_column(column, samples))
            for column in settings.facts
        ]

    def __call__(
        self, captions: Sequence[str], is_finished: Sequence[bool], image_indices: Sequence[int]
    ) -> Floats:
        """Return the reward of each caption. `is_finished` says which of them reached EOS."""
        scores: dict[str, Floats] = {}
        if metrics := [name for name in self._weights if name in METRICS]:
            texts = [
                caption + _EOS_WORD * has_eos
                for caption, has_eos in zip(captions, is_finished, strict=True)
            ]
            statistics = self.references.compute_statistics(texts, image_indices, metrics)
            if "bleu" in statistics:
                statistics["bleu"] += _BLEU_SMOOTHING
            scores = compute_scores(statistics)
        if "facts" in self._weights:
            scores["facts"] = self.compute_fact_accuracy(captions, image_indices) * is_finished
        terms = (
            weight * scores[name.replace("bleu", "bleu_4")]
            for name, weight in self._weights.items()
        )
        return sum(terms, np.zeros(len(captions)))

    def compute_fact_accuracy(
        self, captions: Sequence[str], image_indices: Sequence[int]
    ) -> Floats:
        """Return the fraction of its image's facts that each caption states."""
        outcomes = (
            [
                checker.is_correct(caption, values[index], self._samples[index].captions)
                for checker, values in self.fact_columns
            ]
            for caption, index in zip(captions, image_indices, strict=True)
        )
        return np.array([row.count(True) / max(1, len(row) - row.count(None)) for row in outcomes])


class SelfCriticalObjective:
    def __init__(
        self,
        module: TrainingModule,
        train_split: DatasetSplit,
        validation_split: DatasetSplit,
        dataset: Dataset,
        recipe: Recipe,
        processes: ProcessGroup,
        packs_captions: bool = True,
    ) -> None:
        self._packs_captions = packs_captions
        self.module, self.recipe, self.processes = module, recipe, processes
        self.train_split = train_split
        self.reward = RewardFunction(recipe.self_critical, dataset, train_split.samples)
        self._validation_split = validation_split.select_first(_MAX_VALIDATION_IMAGES)
        samples, frequencies = self._validation_split.samples, self.reward.references.frequencies
        self._validation_reward = RewardFunction(
            recipe.self_critical, dataset, samples, frequencies
        )
        self._validation_references = References([sample.captions for sample in samples])

    def create_batches(self, epoch: int) -> list[Batch]:
        order = np.random.default_rng([self.recipe.training.seed, epoch]).permutation(
            len(self.train_split.samples)
        )
        batch_size = self.recipe.self_critical.batch_pictures
        return np.split(order, range(batch_size, len(order), batch_size))

    def compute_loss(self, micro_batch: Batch, batch: Batch) -> tuple[Tensor, MetricAccumulator]:
        module, settings, inputs = self.module, self.recipe.self_critical, self.train_split.inputs
        sample_count, device = settings.samples, module.device
        # Sampling and the gradient share one encoding, so both see the same feature noise.
        with create_autocast(device):
            encoded = module.encode_images(inputs.select(micro_batch))
        temperatures = [settings.temperature] * sample_count + [0.0] * (
            settings.baseline == "greedy"
        )
        # Seeding from the whole batch makes an image's samples independent of the sharding.
        seeds = [
            (self.recipe.training.seed, zlib.crc32(batch.tobytes()), index)
            for index in micro_batch.tolist()
        ]
        # Autocast caches its weight casts until its block ends, and these casts have no gradient.
        with create_autocast(device):
            state = module.create_decoder_state(encoded)
            groups = sample_tokens(state, seeds, temperatures, _SAMPLING_TOP_K, module.constraints)
        hypotheses = [hypothesis for group in groups for hypothesis in group]
        image_indices = micro_batch.repeat(len(temperatures)).tolist()
        # [images, samples], with one more column for a greedy baseline
        rewards = self.reward(
            module.decode_texts(hypotheses, inputs.select(image_indices)),
            [hypothesis.is_finished for hypothesis in hypotheses],
            image_indices,
        ).reshape(len(micro_batch), -1)

        weights = compute_advantages(rewards, sample_count) / (len(batch) * sample_count)
        bos_token_id, eos = module.constraints.bos_token_id, [module.constraints.eos_token_id]
        captions = [
            [
                hypothesis.token_ids + eos * hypothesis.is_finished
                for hypothesis in group[:sample_count]
            ]
            for group in groups
        ]
        collator = CaptionCollator(
            inputs, captions, bos_token_id, weights.flatten().tolist(), self._packs_captions
        )
        loss = torch.zeros((), device=device)
        # Sample lengths vary widely, and on a CPU padding costs as much as tokens do.
        bucket_count = max(1, len(micro_batch) // _CPU_BUCKET_ROWS) if loss.is_cpu else 1
        for rows in np.array_split(np.argsort(collator.lengths, kind="stable"), bucket_count):
            tokens = collator.collate(rows, device)
            row_images = encoded.select(torch.from_numpy(collator.image_indices[rows]).to(device))
            with create_autocast(device):
                logits = module.compute_logits(row_images, tokens)
            # The policy gradient must be that of the distribution which was sampled.
            loss = loss + compute_weighted_loss(logits / settings.temperature, tokens)[0]
        return loss, MetricAccumulator(
            {"reward": rewards[:, :sample_count].mean(1).sum()}, len(micro_batch)
        )

    def validate(self, config: GenerationConfig = _BEAM) -> Metrics:
        inputs, reward = self._validation_split.inputs, self._validation_reward
        hypotheses = self.module.generate_tokens(inputs, config, self.processes)
        texts, indices = self.module.decode_texts(hypotheses, inputs), range(len(hypotheses))
        rewards = reward(texts, [hypothesis.is_finished for hypothesis in hypotheses], indices)
        scores = compute_corpus_scores(self._validation_references.compute_statistics(texts))
        metrics = {"reward": float(rewards.mean())} | {
            name: scores[name] for name in _REPORTED_METRICS if name in scores
        }
        if reward.fact_columns:
            metrics["facts"] = float(reward.compute_fact_accuracy(texts, indices).mean())
        word_lists = [tokenize(text).split() for text in texts]
        return metrics | {
            "words": sum(map(len, word_lists)) / len(texts),
            "dangling": sum(map(has_dangling_ending, word_lists)) / len(texts),
        }


def train_scst(
    objective: SelfCriticalObjective,
    checkpoints: CheckpointManager | None,
    callbacks: Sequence[Callback],
) -> SelfCriticalResult:
    """Train `objective.module`, and restore it unless an epoch raises the validation reward."""
    module, recipe, settings = objective.module, objective.recipe, objective.recipe.self_critical
    module.prepare_self_critical()
    before = {"greedy": objective.validate(_GREEDY), "beam": objective.validate()}
    initial_weights = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    config = LoopConfig(
        "self-critical",
        settings.epochs,
        lambda step, total: settings.rate * compute_step_decay(step, total, settings.halvings),
        weight_decay=0.0,
        patience=recipe.training.patience,
        seed=recipe.training.seed,
        accumulation_steps=recipe.training.accumulation,
        selection_metric="reward",
        lr_multipliers={"encoder": recipe.encoder.rate_share},
    )
    state = fit_module(module, objective, config, objective.processes, checkpoints, callbacks)
    best_metrics = state.history[state.best_epoch - 1]["validation"]
    if best_metrics["reward"] <= before["beam"]["reward"]:
        module.load_state_dict(initial_weights)
        return SelfCriticalResult(settings.reward_weights, state.history, 0, before, before)
    after = {"greedy": objective.validate(_GREEDY), "beam": best_metrics}
    return SelfCriticalResult(
        settings.reward_weights, state.history, state.best_epoch, before, after
    )


def compute_advantages(rewards: Floats, sample_count: int) -> Floats:
    """Subtract the greedy reward, if it is an extra last column, or the leave-one-out mean."""
    if rewards.shape[1] > sample_count:
        return rewards[:, :sample_count] - rewards[:, sample_count:]
    return np.asarray(rewards - (rewards.sum(1, keepdims=True) - rewards) / (sample_count - 1))
