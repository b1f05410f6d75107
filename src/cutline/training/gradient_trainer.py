"""The `Trainer` of a model that generates tokens: cross-entropy, then self-critical training."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from cutline.errors import CutlineError
from cutline.inference.caption_search import create_caption
from cutline.inference.generation import GenerationConfig
from cutline.inference.model import Caption
from cutline.models.model_directory import ModelDirectory
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.training.callbacks import Callback
from cutline.training.checkpoint import CheckpointManager
from cutline.training.collator import CaptionCollator
from cutline.training.config import Recipe
from cutline.training.distributed import ProcessGroup
from cutline.training.loop import LoopConfig, TrainingState, compute_warmup_cosine, fit_module
from cutline.training.objectives.consensus import compute_consensus_weights
from cutline.training.objectives.cross_entropy import CrossEntropyObjective, tokenize_split
from cutline.training.objectives.self_critical import SelfCriticalObjective, train_scst
from cutline.training.results import SelfCriticalResult
from cutline.training.trainer import FitSummary, Trainer
from cutline.training.training_data import TrainingData
from cutline.training.training_module import DatasetSplit, TrainingModule
from cutline.utils.parameter_names import format_parameter

# Stored: they name the checkpoint files and the logged metrics.
_CROSS_ENTROPY_PHASE, _REFIT_PHASE = "next word", "refit"
_MIN_BATCH_TOKEN_BUDGET, _TOKEN_BUDGET_PER_CAPTION = 4096, 25


class GradientTrainer(Trainer):
    """All that is specific to an architecture is in the abstract methods and in `module`."""

    packs_captions = True
    """Whether a row of `TokenBatch` may hold several captions. If not, it is a plain sequence."""

    # Set by `create_model`:
    module: TrainingModule
    objective: CrossEntropyObjective

    def __init__(
        self,
        recipe: Recipe,
        data: TrainingData,
        processes: ProcessGroup,
        parent: ModelDirectory | None = None,
    ) -> None:
        _check_phases(recipe, data, parent)
        super().__init__(recipe, data, processes, parent)
        self.state = TrainingState()
        self._self_critical_result: SelfCriticalResult | None = None
        self._looping_fraction: float | None = None

    @abstractmethod
    def create_tokenizer(self) -> CaptionTokenizer: ...

    @abstractmethod
    def create_module(
        self, tokenizer: CaptionTokenizer, train: CaptionCollator, validation: CaptionCollator
    ) -> TrainingModule:
        """Return the initialized module, on the device."""

    def augment_train_split(self) -> DatasetSplit:
        """Return what the cross-entropy phase trains on."""
        return self.train_split

    def prepare_cross_entropy(self) -> None:
        """Add terms to `objective`."""

    def select_constraints(self) -> None:
        """Set `module.constraints` after the cross-entropy phase."""

    def create_model(self) -> None:
        """Create the tokenizer, the initialized module and its cross-entropy objective."""
        recipe, tokenizer = self.recipe, self.create_tokenizer()
        captions = [sample.captions for sample in self.train_split.samples]
        consensus = recipe.regularisation.consensus if recipe.training.epochs else 0
        weights = compute_consensus_weights(captions, consensus) if consensus else None
        train = tokenize_split(self.augment_train_split(), tokenizer, weights, self.packs_captions)
        validation = tokenize_split(self.validation_split, tokenizer, None, self.packs_captions)
        self.module = self.create_module(tokenizer, train, validation)

        batch_captions = recipe.training.batch_captions
        row_count = batch_captions * len(train.rows) / sum(map(len, captions))
        token_budget = max(_MIN_BATCH_TOKEN_BUDGET, _TOKEN_BUDGET_PER_CAPTION * batch_captions)
        batch_size = max(1, round(min(row_count, token_budget / train.lengths.mean())))
        self.objective = CrossEntropyObjective(
            self.module, train, validation, batch_size, recipe, self.processes
        )

    def create_loop_config(self) -> LoopConfig:
        """Return the loop settings of the cross-entropy phase."""
        settings = self.recipe.training
        epochs = settings.count_epochs(len(self.objective.create_batches(0)))
        return LoopConfig(
            _CROSS_ENTROPY_PHASE,
            epochs,
            lambda step, total: (
                settings.rate * compute_warmup_cosine(step, total, settings.warm_up)
            ),
            settings.weight_decay,
            patience=max(settings.patience, epochs // 3),
            seed=settings.seed,
            accumulation_steps=settings.accumulation,
            # The loss on human captions rises as a student grows confident of its teacher's.
            keeps_last_epoch=self.data.is_distilled or settings.saved_epoch == "last",
            lr_multipliers={"encoder": self.recipe.encoder.rate_share},
        )

    def fit(
        self, checkpoints: CheckpointManager | None = None, callbacks: Sequence[Callback] = ()
    ) -> None:
        """Run the cross-entropy phase and then the self-critical phase, if they have epochs."""
        recipe, module, processes = self.recipe, self.module, self.processes
        if recipe.training.epochs:
            self.prepare_cross_entropy()
            self.state = fit_module(
                module, self.objective, self.create_loop_config(), processes, checkpoints, callbacks
            )
            self.select_constraints()
        if recipe.self_critical.epochs:
            splits = self.train_split, self.validation_split
            objective = SelfCriticalObjective(
                module, *splits, self.data.dataset, recipe, processes, self.packs_captions
            )
            self._self_critical_result = train_scst(objective, checkpoints, callbacks)

    def refit(self, checkpoints: CheckpointManager | None, callbacks: Sequence[Callback]) -> None:
        """The learning-rate schedule now ends at the epoch that `fit` found best."""
        constraints, epochs = self.module.constraints, self.state.best_epoch
        self.train_split = self.both_splits
        self.create_model()
        self.prepare_cross_entropy()
        config = replace(
            self.create_loop_config(), phase=_REFIT_PHASE, epochs=epochs, keeps_last_epoch=True
        )
        fit_module(self.module, self.objective, config, self.processes, checkpoints, callbacks)
        self.module.set_repetition_limits(
            constraints.no_repeat_ngram_size, constraints.is_repetitive is not None
        )

    def caption_validation_images(self, config: GenerationConfig) -> list[Caption]:
        module = self.module
        inputs = self.validation_split.select_first(module.check_image_count).inputs
        hypotheses = module.generate_tokens(inputs, config, self.processes)
        vocabularies = inputs.get_copy_vocabularies(module.tokenizer)
        return list(
            map(create_caption, hypotheses, (vocabulary.decode for vocabulary in vocabularies))
        )

    def summarize_fit(self) -> FitSummary:
        state, image_offset = self.state, len(self.validation_split.samples) // 2
        metrics = (
            self.objective.validate()
            if self._self_critical_result
            else state.history[state.best_epoch - 1]["validation"]
        )
        return FitSummary(
            state.history,
            state.best_epoch,
            metrics["loss"],
            self.objective.validate(image_offset)["loss"] if image_offset else None,
            self._self_critical_result,
            self._looping_fraction,
        )


def get_max_length(*collators: CaptionCollator) -> int:
    """Return the limit on a generated caption's tokens: a margin above the longest caption's."""
    longest = max(collator.max_length for collator in collators)
    return longest + longest // 4 + 8


def _check_phases(recipe: Recipe, data: TrainingData, parent: ModelDirectory | None) -> None:
    if recipe.model.refit == "always" and recipe.self_critical.epochs:
        raise CutlineError(
            "model.refit='always' leaves no validation images for self-critical training."
        )
    if recipe.training.epochs:
        return
    if not recipe.self_critical.epochs:
        raise CutlineError("training.epochs and self_critical.epochs are both 0. Set one of them.")
    if not parent:
        raise CutlineError(
            "Self-critical training needs a trained model, but training.epochs=0. "
            f"Pass {format_parameter('from_model')}, or set training.epochs."
        )
    if data.input_columns and not parent.config.input_columns:
        raise CutlineError("New input columns need cross-entropy training, but training.epochs=0.")
    if (nuisance := recipe.invariance.nuisance) and not parent.config.captioner.use_concept_erasure:
        raise CutlineError(
            f"invariance.nuisance='{nuisance}' requires cross-entropy training, "
            "but training.epochs=0."
        )
