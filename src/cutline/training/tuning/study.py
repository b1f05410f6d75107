"""A persistent Optuna study with pruning, a trial budget and a timeout."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from cutline.errors import CutlineError
from cutline.training.results import TrialResult
from cutline.training.tuning.search_space import SearchSpace
from cutline.utils.progress import format_duration, logger
from cutline.utils.resume import Fingerprint, create_corrupt_checkpoint_error

_PRUNER_STARTUP_TRIALS, _PRUNER_WARMUP_STAGES = 3, 2
_SAMPLER_STARTUP_TRIALS = 6
_MAX_CONSECUTIVE_FAILURES = 20
_MAX_GRID_SIZE = 64  # sampling a space this small would mostly repeat trials
_STATE_NAMES = {TrialState.COMPLETE: "finished", TrialState.PRUNED: "pruned"}


class _TrialTimeoutError(Exception):
    pass


@dataclass(frozen=True)
class Trial:
    """A running trial. Its methods raise to stop it, and `Study` catches the exception."""

    settings: dict[str, Any]
    optuna_trial: optuna.Trial
    deadline: float

    def check_deadline(self) -> None:
        if time.monotonic() > self.deadline:
            raise _TrialTimeoutError

    def report_value(self, value: float, stage: int) -> None:
        self.optuna_trial.report(value, stage)
        if self.optuna_trial.should_prune():
            raise optuna.TrialPruned


def _log_trial(result: TrialResult) -> None:
    outcome = result.cause or f"{result.state} at {result.value:.3f}"
    logger.info("Trial %d, %s: %s", result.number, format_duration(result.seconds), outcome)


@contextlib.contextmanager
def _silence_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class Study:
    """Maximizes an objective over `space`. Only one process may have `journal_path` open."""

    @_silence_optuna()
    def __init__(
        self, journal_path: Path, space: SearchSpace, fingerprint: Fingerprint, seed: int
    ) -> None:
        # A killed process can leave a stale lock file and a partial last line.
        Path(f"{journal_path}.lock").unlink(missing_ok=True)
        if journal_path.exists():
            with journal_path.open("rb+") as file:
                file.truncate(file.read().rfind(b"\n") + 1)
        try:
            storage = JournalStorage(
                JournalFileBackend(str(journal_path), JournalFileOpenLock(str(journal_path)))
            )
        except (ValueError, KeyError, TypeError) as error:
            raise create_corrupt_checkpoint_error(journal_path, error) from None
        self._study = study = optuna.create_study(
            storage=storage,
            pruner=optuna.pruners.MedianPruner(_PRUNER_STARTUP_TRIALS, _PRUNER_WARMUP_STAGES),
            study_name="cutline",
            direction="maximize",
            load_if_exists=True,
        )
        fingerprint.check(study.user_attrs.get("identity", fingerprint.hashes))
        study.set_user_attr("identity", fingerprint.serialize())
        for interrupted_trial in study.get_trials(states=[TrialState.RUNNING]):
            study.tell(interrupted_trial.number, state=TrialState.FAIL)
        self._space, self._seed = space, seed
        self.results: list[TrialResult] = []
        """Every trial so far, except those that were interrupted or timed out."""
        for trial in study.get_trials(deepcopy=False):
            self._record_result(trial)

    def rank_finished_trials(self) -> list[TrialResult]:
        """Return the finished trials, best first. Raises CutlineError if there is none."""
        if not (finished := [result for result in self.results if result.state == "finished"]):
            raise CutlineError(f"No trial finished. The first error: {self.results[0].cause}")
        return sorted(finished, key=lambda result: -(result.value or 0))

    @_silence_optuna()
    def optimize(
        self,
        objective: Callable[[Trial], float],
        initial_settings: dict[str, Any],
        trial_count: float,
        timeout: float = math.inf,
        on_result: Callable[[TrialResult], object] = _log_trial,
    ) -> None:
        """Run trials until there are `trial_count` in total, or for `timeout` seconds.

        The first trial uses `initial_settings`. `timeout` applies only once a trial has finished.
        """
        deadline, study, results = time.monotonic() + timeout, self._study, self.results
        is_grid_search = (size := self._space.size) <= min(trial_count, _MAX_GRID_SIZE)
        while len(results) < (size if is_grid_search else trial_count):
            states = [result.state for result in results]
            trial_deadline = deadline if "finished" in states else math.inf
            failure_count = states[-_MAX_CONSECUTIVE_FAILURES:].count("failed")
            if time.monotonic() > trial_deadline or failure_count == _MAX_CONSECUTIVE_FAILURES:
                return
            if not study.get_trials(states=[TrialState.WAITING]):
                if not results:
                    study.enqueue_trial(initial_settings)
                elif is_grid_search:
                    study.enqueue_trial(self._find_untried_parameters())
            # Seeding by trial number makes a resumed study sample like an uninterrupted one.
            study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=_SAMPLER_STARTUP_TRIALS,
                seed=hash((self._seed, len(results))) % 2**32,
            )
            optuna_trial = study.ask(self._space.distributions)
            self._run_trial(
                objective,
                Trial(
                    self._space.decode_settings(optuna_trial.params), optuna_trial, trial_deadline
                ),
            )
            if self._record_result(study.get_trials(deepcopy=False)[optuna_trial.number]):
                on_result(results[-1])

    def _find_untried_parameters(self) -> dict[str, Any]:
        tried_settings = [result.settings for result in self.results]
        return next(
            parameters
            for parameters in self._space.iterate_combinations()
            if self._space.decode_settings(parameters) not in tried_settings
        )

    def _run_trial(self, objective: Callable[[Trial], float], trial: Trial) -> None:
        try:
            self._study.tell(trial.optuna_trial, objective(trial))
        except optuna.TrialPruned:
            self._study.tell(trial.optuna_trial, state=TrialState.PRUNED)
        except _TrialTimeoutError:
            self._study.tell(trial.optuna_trial, state=TrialState.FAIL)
        except CutlineError as error:
            trial.optuna_trial.set_user_attr("cause", str(error))
            self._study.tell(trial.optuna_trial, state=TrialState.FAIL)

    def _record_result(self, trial: optuna.trial.FrozenTrial) -> bool:
        """Append `trial` to `results`, unless it was interrupted or timed out."""
        cause = trial.user_attrs.get("cause", "")
        if trial.state not in _STATE_NAMES and not cause:
            return False
        self.results.append(
            TrialResult(
                number=len(self.results) + 1,
                state=_STATE_NAMES.get(trial.state, "failed"),
                value=trial.value,
                settings=self._space.decode_settings(trial.params),
                seconds=trial.duration.total_seconds() if trial.duration else 0.0,
                cause=cause,
            )
        )
        return True
