"""The metric that `tune` maximizes on validation images, and the trial that measures it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import nn

from cutline.data.dataset import Dataset
from cutline.errors import CutlineError
from cutline.evaluation.bootstrap import compute_corpus_scores
from cutline.evaluation.metrics.references import NO_CIDER_MESSAGE, References
from cutline.evaluation.results import FACT_PREFIX
from cutline.features.embedding_types import (
    ENCODER_TYPES,
    PROJECTOR_TYPES,
    parse_embedding_type,
    pool_tokens,
)
from cutline.inference.generation import GenerationConfig
from cutline.tokenization.facts import FactChecker
from cutline.training.callbacks import Callback
from cutline.training.compact.module import CompactModule
from cutline.training.gradient_trainer import GradientTrainer
from cutline.training.loop import LoopConfig, Metrics, TrainingState
from cutline.training.training_module import DatasetSplit
from cutline.training.tuning.study import Trial
from cutline.utils.parameter_names import format_parameter

_CAPTION_METRICS = ("cider", "meteor", "rouge_l", "bleu_1", "bleu_2", "bleu_3", "bleu_4")
_SILHOUETTE, _DEFAULT_EMBEDDING_TYPE = "silhouette", "bridge-mean"
_MAX_VALIDATION_IMAGES = 1000
_PRUNING_STAGES = 5


@dataclass(frozen=True)
class TuningObjective:
    """A validation metric for which higher is better."""

    name: str
    dataset: Dataset
    column: str | None
    """The fact's column, or the column of the silhouette's groups."""
    cluster_count: int
    embedding_type: str | None = None
    """None is `_DEFAULT_EMBEDDING_TYPE`."""

    @classmethod
    def from_name(
        cls,
        name: str,
        dataset: Dataset,
        column: str | None,
        cluster_count: int,
        embedding: str | None = None,
    ) -> Self:
        if name.lower().startswith(FACT_PREFIX):
            name, column = FACT_PREFIX, name[len(FACT_PREFIX) :] or "COLUMN"
        elif (name := name.lower().replace("-", "_")) not in (*_CAPTION_METRICS, _SILHOUETTE):
            choices = ", ".join((*_CAPTION_METRICS, f"{FACT_PREFIX}COLUMN", _SILHOUETTE))
            raise CutlineError(f"{format_parameter('objective', name)} is not one of: {choices}.")
        elif column and name != _SILHOUETTE:
            raise CutlineError(
                f"{format_parameter('by', column)} requires "
                f"{format_parameter('objective', _SILHOUETTE)}."
            )
        if column:
            dataset.get_column(column)  # raises if it is missing
        if embedding and name != _SILHOUETTE:
            raise CutlineError(
                f"{format_parameter('embedding', embedding)} requires "
                f"{format_parameter('objective', _SILHOUETTE)}."
            )
        if embedding:
            embedding = parse_embedding_type(embedding, ENCODER_TYPES + PROJECTOR_TYPES, "A search")
        return cls(name, dataset, column, cluster_count, embedding)

    @property
    def label(self) -> str:
        separator = " by " if self.column and self.name != FACT_PREFIX else ""
        return f"{self.name}{separator}{self.column or ''}"

    def select_samples(self, split: DatasetSplit) -> DatasetSplit:
        """Return the part of the validation `split` that the metric is computed on."""
        if self.column:
            split = split.select(
                [index for index, value in enumerate(self._get_values(split)) if value]
            )
            if not split.samples:
                raise CutlineError(f"No validation image has a value for '{self.column}'.")
        split = split.select_first(_MAX_VALIDATION_IMAGES)
        if (
            self.name == "cider"
            and not References([sample.captions for sample in split.samples]).has_cider
        ):
            raise CutlineError(
                f"{NO_CIDER_MESSAGE} Choose another {format_parameter('objective')}."
            )
        group_count = len(set(self._get_values(split))) if self.column else self.cluster_count
        if self.name == _SILHOUETTE and not 1 < group_count < len(split.samples):
            raise CutlineError(
                "A silhouette needs two or more groups, and more images than groups. "
                f"There are {group_count:,} groups and {len(split.samples):,} validation images."
            )
        return split

    def run_trial(self, trainer: GradientTrainer, trial: Trial) -> float:
        """Train a model on data that is already split, and return its metric."""
        trainer.encode_data()
        split = self.select_samples(trainer.validation_split)
        trainer.create_model()
        trainer.fit(
            callbacks=[_PruningCallback(trial, lambda: self._compute_metric(trainer, split))]
        )
        return self._compute_metric(trainer, split)

    def _compute_metric(self, trainer: GradientTrainer, split: DatasetSplit) -> float:
        module = trainer.module
        if self.name == _SILHOUETTE:
            from cutline.evaluation.clustering import compute_mean_silhouette

            if not isinstance(module, CompactModule):
                raise CutlineError("An adapter does not change the image embeddings to cluster.")
            embedding_type = self.embedding_type or _DEFAULT_EMBEDDING_TYPE
            batches = module.compute_visual_tokens(split.inputs, embedding_type in PROJECTOR_TYPES)
            embeddings = [pool_tokens(tokens.numpy(), embedding_type) for tokens in batches]
            groups = self._get_values(split) if self.column else self.cluster_count
            return compute_mean_silhouette(np.concatenate(embeddings), groups)
        hypotheses = module.generate_tokens(split.inputs, GenerationConfig(), trainer.processes)
        texts = module.decode_texts(hypotheses, split.inputs)
        references = [sample.captions for sample in split.samples]
        if self.name == FACT_PREFIX:
            checker = FactChecker(self.dataset.get_column(str(self.column)))
            outcomes = list(map(checker.is_correct, texts, self._get_values(split), references))
            return outcomes.count(True) / max(1, len(outcomes) - outcomes.count(None))
        metric = "bleu" if self.name.startswith("bleu") else self.name
        return compute_corpus_scores(
            References(references).compute_statistics(texts, None, [metric])
        )[self.name]

    def _get_values(self, split: DatasetSplit) -> list[str]:
        return self.dataset.get_column(str(self.column), split.samples)


@dataclass(frozen=True)
class _PruningCallback(Callback):
    """Reports at fixed fractions of the epochs, so that trials of any length are comparable."""

    trial: Trial
    compute_metric: Callable[[], float]

    def on_steps_end(self, config: LoopConfig, step: int, metrics: Metrics) -> None:
        self.trial.check_deadline()

    def on_epoch_end(self, config: LoopConfig, state: TrainingState, module: nn.Module) -> None:
        epoch = len(state.history)
        stage = epoch * _PRUNING_STAGES // config.epochs
        if (epoch - 1) * _PRUNING_STAGES // config.epochs < stage < _PRUNING_STAGES:
            phase_offset = _PRUNING_STAGES if config.selection_metric == "reward" else 0
            self.trial.report_value(self.compute_metric(), phase_offset + stage)
