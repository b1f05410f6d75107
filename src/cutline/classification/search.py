"""Hyperparameter search on the validation split, whose best trials become the ensemble."""

from pathlib import Path

import numpy as np

from cutline.classification.member_training import MemberSettings, MemberTrainer
from cutline.data.splits import SPLIT_VERSION
from cutline.errors import CutlineError
from cutline.training.results import TrialResult
from cutline.training.settings import Settings
from cutline.training.tuning.search_space import SearchSpace
from cutline.training.tuning.study import Study, Trial
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import create_progress_bar
from cutline.utils.resume import Fingerprint

_STUDY_FILE, _SPLIT_VERSION_FILE = "study.jsonl", "split-version"


def is_v1_search(directory: Path) -> bool:
    """Whether `directory` has an interrupted search whose dataset hash uses split version 1."""
    return (directory / _STUDY_FILE).exists() and not (directory / _SPLIT_VERSION_FILE).exists()


def search_settings(
    trainer: MemberTrainer,
    settings_type: type[Settings],
    fixed_settings: MemberSettings,
    trial_count: int,
    checkpoint_directory: Path,
    fingerprint: Fingerprint,
    seed: int,
) -> list[TrialResult]:
    """Search the settings that are not fixed, and return the finished trials, best first."""
    if not len(labels := trainer.validation.labels):
        raise CutlineError(
            f"{format_parameter('trials', trial_count)} needs a validation split, "
            "but the dataset has too few images for one."
        )
    space = SearchSpace.from_settings(settings_type, fixed_settings)
    checkpoint_directory.mkdir(parents=True, exist_ok=True)
    if not is_v1_search(checkpoint_directory):
        (checkpoint_directory / _SPLIT_VERSION_FILE).write_text(str(SPLIT_VERSION))
    study = Study(checkpoint_directory / _STUDY_FILE, space, fingerprint, seed)

    def run_trial(trial: Trial) -> float:
        _, probabilities = trainer.fit_member({**fixed_settings, **trial.settings})
        return compute_trial_score(probabilities, labels)

    defaults = settings_type().model_dump(exclude=set(fixed_settings))
    with create_progress_bar("Searching", trial_count, "trial", len(study.results)) as bar:
        study.optimize(run_trial, defaults, trial_count, on_result=lambda _: bar.update())
    return study.rank_finished_trials()


def compute_trial_score(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Average accuracy and balanced accuracy. The true class's probability breaks ties."""
    is_correct = probabilities.argmax(1) == labels
    recalls = [is_correct[labels == label].mean() for label in np.unique(labels)]
    true_probability = probabilities[np.arange(len(labels)), labels].mean()
    return float((is_correct.mean() + np.mean(recalls)) / 2 - 1e-4 * (1 - true_probability))
