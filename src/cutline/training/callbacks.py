"""Callbacks of the training loop, and the TensorBoard and Weights & Biases loggers."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cutline.errors import CutlineError
from cutline.training.config import Recipe
from cutline.utils.parameter_names import format_parameter

if TYPE_CHECKING:
    from torch import nn

    from cutline.training.loop import LoopConfig, Metrics, TrainingState

type _LogFunction = Callable[[Metrics, int], None]

_TRACKER_NAMES = ("tensorboard", "wandb")


class Callback:
    """Hooks that the loop calls in the main process. Raising from one stops training."""

    def on_steps_end(self, config: "LoopConfig", step: int, metrics: "Metrics") -> None:
        """Called every few steps, with the mean training metrics since the previous call."""

    def on_epoch_end(
        self, config: "LoopConfig", state: "TrainingState", module: "nn.Module"
    ) -> None:
        """Called after each epoch's validation."""


class _TrackerCallback(Callback):
    def __init__(self, log_metrics: _LogFunction) -> None:
        self._log_metrics = log_metrics
        self._phase, self._step_offset, self._global_step = "", 0, 0

    def on_steps_end(self, config: "LoopConfig", step: int, metrics: "Metrics") -> None:
        if config.phase != self._phase:  # a tracker's step must not decrease between phases
            self._phase, self._step_offset = config.phase, self._global_step
        self._global_step = self._step_offset + step
        self._log_group(f"{config.phase}/train", metrics)

    def on_epoch_end(
        self, config: "LoopConfig", state: "TrainingState", module: "nn.Module"
    ) -> None:
        self._log_group(f"{config.phase}/validation", state.history[-1]["validation"])

    def _log_group(self, group: str, metrics: "Metrics") -> None:
        self._log_metrics({f"{group} {name}": metrics[name] for name in metrics}, self._global_step)


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        if name not in _TRACKER_NAMES:
            choices = " or ".join(_TRACKER_NAMES)
            raise CutlineError(f"{format_parameter('log_to')} takes {choices}, not '{name}'.")
        if importlib.util.find_spec(name) is None:
            raise CutlineError(
                f"{format_parameter('log_to', name)} needs an extra: pip install 'cutline[{name}]'."
            )


@contextlib.contextmanager
def open_trackers(names: Sequence[str], output: Path, recipe: Recipe) -> Iterator[list[Callback]]:
    """Yield a callback for each tracker. They log metrics, never captions, to `{output}-logs`."""
    with contextlib.ExitStack() as stack:
        yield [
            _TrackerCallback(_start_tracker(name, output.resolve(), recipe, stack))
            for name in dict.fromkeys(names)
        ]


def _start_tracker(
    name: str, output: Path, recipe: Recipe, stack: contextlib.ExitStack
) -> _LogFunction:
    """Return the tracker's logging function. `stack` closes the tracker."""
    directory = output.with_name(f"{output.name}-logs")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        if name == "wandb":
            import wandb

            run = wandb.init(
                project="cutline", name=output.name, dir=directory, config=recipe.model_dump()
            )
            stack.callback(run.finish)
            return run.log
        from torch.utils.tensorboard import SummaryWriter

        writer = stack.enter_context(SummaryWriter(directory / name))
    except Exception as error:  # each library has its own exception types
        raise CutlineError(f"Cannot log to {name}: {error}") from error

    def log_scalars(metrics: "Metrics", step: int) -> None:
        for tag, value in metrics.items():
            writer.add_scalar(tag, value, step)
        writer.flush()

    return log_scalars
