"""The results of `train`, `overfit` and `tune`. Field names are also the JSON keys."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cutline.data.dataset import TRAIN, VALIDATION, SkippedSample
from cutline.utils.tabular_result import TabularResult

History = list[dict[str, dict[str, float]]]

METRIC_LABELS = {"cider": "CIDEr", "rouge_l": "ROUGE-L"}


@dataclass(frozen=True)
class SelfCriticalResult:
    """The outcome of the self-critical phase."""

    reward: dict[str, float]
    """The weight of each metric in the reward."""
    history: History
    """The `train` and `validation` metrics of each epoch."""
    best_epoch: int
    """The selected epoch, from 1. It is 0 if none beat the starting weights, which were kept."""
    before: dict[str, dict[str, float]]
    """The validation metrics of the starting weights, for `greedy` and `beam` decoding."""
    after: dict[str, dict[str, float]]
    """The same metrics for the saved weights."""


@dataclass(frozen=True)
class VerdictSample:
    """A held-out image, and the model's caption of it."""

    file_name: str
    """The image's name in the dataset."""
    caption: str
    """The model's caption."""
    reference: str
    """The dataset's first caption of the image."""


@dataclass(frozen=True)
class Verdict:
    """Whether a model is fit to use, from validation images that it had not trained on."""

    usable: bool
    """False if the model loops, ignores the image or scores clearly below a baseline."""
    reasons: list[str]
    """Why, in sentences. For a model that is not usable, they also say what would help."""
    metric: str
    """`cider`, or `rouge_l` if the images' captions are too alike for CIDEr."""
    score: float
    """The model's score."""
    nearest_score: float
    """The score of giving each image the caption of the most similar training image."""
    untrained_score: float
    """The score of the model before this run."""
    pictures: int
    """The number of images scored."""
    repeating: float
    """The fraction of the captions that have a doubled word or a repeated trigram."""
    samples: list[VerdictSample]
    """Three of the captions."""

    @property
    def metric_label(self) -> str:
        return METRIC_LABELS[self.metric]


@dataclass(frozen=True)
class TrainingResult(TabularResult):
    """The outcome of `train`."""

    _rows_field = "history"

    model: Path
    """The model directory."""
    pictures: dict[str, int]
    """The number of images in each split."""
    captions: int
    """The number of captions that the saved model trained on."""
    history: History
    """The `train` and `validation` per-token `loss` and `accuracy` of each cross-entropy epoch."""
    best_epoch: int
    """The selected cross-entropy epoch, from 1. It is 0 if that phase was skipped."""
    validation_loss: float | None
    """The per-token cross-entropy on the validation split. None for a retrieval model."""
    shuffled_loss: float | None
    """The validation loss with mismatched images. It is higher if the model uses the image."""
    warnings: list[str]
    """Signs of leakage, or that the model ignores the image."""
    skipped: list[SkippedSample]
    """The samples that were not used, each with the reason."""
    verdict: Verdict
    """Whether the model is fit to use, with its held-out score and sample captions."""
    kind: str
    """`compact`, `adapter` or `retrieval`."""
    choice: str = ""
    """Why that kind was chosen. Empty if the recipe, the settings or the parent model set it."""
    refitted: bool = False
    """Whether the saved model was trained again with the validation images, after the verdict."""
    input_columns: list[str] = field(default_factory=list)
    """The columns that the model takes as input. Its scores are with their values given."""
    reads_text: bool = False
    """Whether the model uses OCR."""
    self_critical: SelfCriticalResult | None = None
    """The outcome of the self-critical phase, if there was one."""
    sampled: int = 0
    """The number of validation images captioned to count `distinct_captions`."""
    distinct_captions: int = 0
    """The number of distinct captions generated for those images."""
    seconds: float = 0.0
    """The wall-clock duration of the run."""

    @property
    def fitted_image_count(self) -> int:
        return self.pictures[TRAIN] + self.pictures[VALIDATION] * self.refitted


@dataclass(frozen=True)
class OverfitCaption:
    """One image of an `overfit` check."""

    file_name: str
    """The image's name in the dataset."""
    given: str
    """The reference caption."""
    caption: str
    """The caption from greedy decoding."""
    right: bool
    """Whether the two have the same tokens."""


@dataclass(frozen=True)
class OverfitResult(TabularResult):
    """The outcome of `overfit`."""

    _rows_field = "captions"

    passed: bool
    """Whether every caption was reproduced token for token."""
    steps: int
    """The number of training steps taken."""
    loss: float
    """The final per-token cross-entropy."""
    captions: list[OverfitCaption]
    """The reference and the generated caption of each image."""
    seconds: float
    """The wall-clock duration of the check."""


@dataclass(frozen=True)
class TrialResult:
    """One trial of a hyperparameter search."""

    number: int
    """The trial's position in the search, from 1."""
    state: str
    """`finished`, `pruned` or `failed`."""
    value: float | None
    """The objective's value. For a pruned trial, the last intermediate value."""
    settings: dict[str, Any]
    """The sampled value of each searched key."""
    seconds: float
    """The wall-clock duration of the trial."""
    cause: str
    """The error message of a failed trial. Otherwise empty."""


@dataclass(frozen=True)
class TuningResult(TabularResult):
    """The outcome of `tune`."""

    _rows_field = "trials"

    folder: Path
    """The output directory."""
    objective: str
    """The metric that was maximized."""
    pictures: dict[str, int]
    """The number of `train` images, and of `validation` images that were scored."""
    search: dict[str, str]
    """The range or the choices of each searched key."""
    best: TrialResult
    """The finished trial with the highest value."""
    untuned: float | None
    """The value of the unmodified recipe, if the search space contains it."""
    trials: list[TrialResult]
    """Every trial, in order."""
