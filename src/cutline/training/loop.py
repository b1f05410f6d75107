"""The training loop shared by every model, with its state, metrics and learning-rate schedules."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cutline.errors import CutlineError
from cutline.training.distributed import ProcessGroup
from cutline.utils.device_batches import DeviceMemoryError
from cutline.utils.progress import create_progress_bar, logger
from cutline.utils.torch_devices import is_out_of_memory

if TYPE_CHECKING:
    from cutline.training.callbacks import Callback
    from cutline.training.checkpoint import CheckpointManager

type Batch = NDArray[np.int64]
"""Indices into the objective's training examples."""
type Metrics = dict[str, float]

_MIN_CHECKPOINT_INTERVAL_SECONDS = 20.0
_PARAMETERS_PER_INTERVAL_SECOND = 500_000
_LOG_INTERVAL_STEPS = 10
_MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class MetricAccumulator:
    """Metric sums over `count` tokens or examples. Tensor sums stay on the device until read."""

    sums: dict[str, Any] = field(default_factory=dict)
    count: Any = 0

    def __add__(self, other: "MetricAccumulator") -> "MetricAccumulator":
        sums = {name: self.sums.get(name, 0) + value for name, value in other.sums.items()}
        return MetricAccumulator(self.sums | sums, self.count + other.count)

    def to_floats(self) -> "MetricAccumulator":
        return MetricAccumulator(
            {name: float(value) for name, value in self.sums.items()}, int(self.count)
        )

    def compute_means(self) -> Metrics:
        return {name: float(value / self.count) for name, value in self.sums.items()}


@dataclass
class TrainingState:
    step: int = 0
    best_epoch: int = 0
    """1-based."""
    history: list[dict[str, Metrics]] = field(default_factory=list)
    """The `train` and `validation` metrics of each completed epoch."""
    accumulator: MetricAccumulator = field(default_factory=MetricAccumulator)
    """The training metrics of the current epoch."""
    best_weights: dict[str, Tensor] = field(default_factory=dict)


class Objective(Protocol):
    """What to optimize: the batches, the loss and the validation metrics."""

    def create_batches(self, epoch: int) -> Sequence[Batch]: ...

    def compute_loss(self, micro_batch: Batch, batch: Batch, /) -> tuple[Tensor, MetricAccumulator]:
        """Return the part of `batch`'s loss that its subset `micro_batch` contributes."""

    def validate(self) -> Metrics: ...


@dataclass(frozen=True)
class LoopConfig:
    phase: str
    """Names the checkpoint file, the progress bar and the logged metrics."""
    epochs: int
    get_learning_rate: Callable[[int, int], float]
    """Maps (step, total_steps) to the learning rate."""
    weight_decay: float
    patience: int
    """Early stopping: the number of epochs without a better `selection_metric`."""
    seed: int
    accumulation_steps: int = 1
    selection_metric: str = "loss"
    """The validation metric that selects the best epoch. `loss` is minimized, others maximized."""
    keeps_last_epoch: bool = False
    """Select no epoch, for a run in which `selection_metric` would mislead."""
    lr_multipliers: dict[str, float] = field(default_factory=dict)
    """Learning-rate multipliers, by the name of a direct child of the module."""
    is_converged: Callable[[Metrics], bool] = lambda metrics: False
    """If true of an epoch's validation metrics, training stops and keeps that epoch's weights."""


def compute_warmup_cosine(step: int, total_steps: int, warmup_fraction: float) -> float:
    """Return the learning-rate multiplier: linear warmup to 1, then cosine decay to 0."""
    warmup_steps = max(1, round(total_steps * warmup_fraction))
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    angle = math.pi * (step + 1 - warmup_steps) / (total_steps + 1 - warmup_steps)
    return (1 + math.cos(angle)) / 2


def compute_step_decay(step: int, total_steps: int, halving_count: int) -> float:
    """Return the learning-rate multiplier, halved `halving_count` times at even intervals."""
    return 0.5 ** (step * (halving_count + 1) // total_steps)


def fit_module(
    module: nn.Module,
    objective: Objective,
    config: LoopConfig,
    processes: ProcessGroup | None = None,
    checkpoints: "CheckpointManager | None" = None,
    callbacks: "Sequence[Callback]" = (),
) -> TrainingState:
    """Train `module` with AdamW, then load the weights of its best epoch.

    `module` must be on the device of `processes`, which defaults to one CPU process. The RNG is
    reseeded at every step, so a resumed run gives the same weights as an uninterrupted one.
    """
    processes = processes or ProcessGroup("cpu")
    steps_per_epoch = len(objective.create_batches(0))
    total_steps = config.epochs * steps_per_epoch
    optimizer = _create_optimizer(module, config)
    state = (checkpoints and checkpoints.load(config.phase, module, optimizer)) or TrainingState()
    if len(set(processes.gather(state.step))) > 1:
        raise CutlineError("To resume on several machines, the output must be on a shared disk.")
    if not processes.is_main_process:
        checkpoints, callbacks = None, ()
    loss_module = processes.wrap_module(_LossModule(module, objective))
    checkpoint_interval, last_checkpoint_time = _get_checkpoint_interval(module), time.monotonic()

    with (
        create_progress_bar(f"Training ({config.phase})", total_steps, "step", state.step) as bar,
        torch.random.fork_rng([processes.device] if processes.device.startswith("cuda") else []),
    ):
        for epoch in range(len(state.history), config.epochs):
            if epoch - state.best_epoch >= config.patience:
                break
            module.train()
            unlogged = MetricAccumulator()
            for batch in objective.create_batches(epoch)[state.step - epoch * steps_per_epoch :]:
                learning_rate = config.get_learning_rate(state.step, total_steps)
                config, metrics = _compute_gradients(
                    loss_module, batch, state.step, config, processes
                )
                unlogged += metrics
                _step_optimizer(optimizer, learning_rate)
                state.step += 1
                bar.update()
                if state.step % _LOG_INTERVAL_STEPS and state.step % steps_per_epoch:
                    continue
                logged = sum(processes.gather(unlogged.to_floats()), MetricAccumulator())
                state.accumulator, unlogged = state.accumulator + logged, MetricAccumulator()
                for callback in callbacks:
                    callback.on_steps_end(
                        config, state.step, logged.compute_means() | {"rate": learning_rate}
                    )
                if checkpoints and time.monotonic() - last_checkpoint_time > checkpoint_interval:
                    checkpoints.save(config.phase, module, optimizer, state)
                    last_checkpoint_time = time.monotonic()
            module.eval()
            validation_metrics, metric = objective.validate(), config.selection_metric
            _record_epoch(state, validation_metrics, config, module)
            bar.set_postfix_str(f"validation {metric} {validation_metrics[metric]:.3f}", False)
            for callback in callbacks:
                callback.on_epoch_end(config, state, module)
            if config.is_converged(validation_metrics):
                return state
    if checkpoints:
        checkpoints.save(config.phase, module, optimizer, state)
    module.load_state_dict(state.best_weights)
    module.eval()
    state.best_weights = {}
    return state


class _LossModule(nn.Module):
    """DistributedDataParallel requires the whole forward pass to be one module's `forward`."""

    def __init__(self, module: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.module, self.objective = module, objective

    def forward(self, micro_batch: Batch, batch: Batch) -> tuple[Tensor, MetricAccumulator]:
        return self.objective.compute_loss(micro_batch, batch)


def _compute_gradients(
    loss_module: Any, batch: Batch, step: int, config: LoopConfig, processes: ProcessGroup
) -> tuple[LoopConfig, MetricAccumulator]:
    """Halve the micro-batches until they fit in the GPU. Return the config that has their count."""
    while True:
        try:
            return config, _accumulate_gradients(loss_module, batch, step, config, processes)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        if processes.is_distributed:  # the other processes are already in the all-reduce
            raise CutlineError("The GPU is out of memory. Raise training.accumulation.")
        if config.accumulation_steps >= len(batch):
            raise DeviceMemoryError(processes.device)
        loss_module.zero_grad()
        config = replace(config, accumulation_steps=2 * config.accumulation_steps)
        logger.info(
            "The GPU is out of memory. Each batch is now %d micro-batches.",
            config.accumulation_steps,
        )


def _accumulate_gradients(
    loss_module: Any, batch: Batch, step: int, config: LoopConfig, processes: ProcessGroup
) -> MetricAccumulator:
    """Backpropagate this process's micro-batches of `batch`.

    The micro-batches depend only on world_size * accumulation_steps, so both are interchangeable.
    """
    accumulator = MetricAccumulator()
    for micro_step in range(config.accumulation_steps):
        index = processes.rank * config.accumulation_steps + micro_step
        micro_batch = batch[index :: processes.world_size * config.accumulation_steps]
        _set_seed(hash((config.seed, step)) + index, torch.device(processes.device))
        skip_sync = processes.is_distributed and micro_step + 1 < config.accumulation_steps
        with loss_module.no_sync() if skip_sync else contextlib.nullcontext():
            # A process with an empty micro-batch must still join the gradient all-reduce.
            loss, metrics = loss_module(micro_batch if len(micro_batch) else batch[:1], batch)
            (loss * (processes.world_size if len(micro_batch) else 0)).backward()
        if len(micro_batch):
            accumulator += metrics
    return accumulator


def _set_seed(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` seeds every device type, which takes longer than a small model's step."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def _get_checkpoint_interval(module: nn.Module) -> float:
    """Return the seconds between checkpoints. A large model is slow to save, so it waits longer."""
    parameter_count = sum(tensor.numel() for tensor in module.state_dict().values())
    return max(_MIN_CHECKPOINT_INTERVAL_SECONDS, parameter_count / _PARAMETERS_PER_INTERVAL_SECOND)


def _create_optimizer(module: nn.Module, config: LoopConfig) -> torch.optim.Optimizer:
    parameters_by_group: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            lr_multiplier = config.lr_multipliers.get(name.partition(".")[0], 1.0)
            weight_decay = config.weight_decay * (parameter.ndim > 1)
            parameters_by_group.setdefault((lr_multiplier, weight_decay), []).append(parameter)
    return torch.optim.AdamW(
        [
            {"params": parameters, "lr_multiplier": lr_multiplier, "weight_decay": weight_decay}
            for (lr_multiplier, weight_decay), parameters in parameters_by_group.items()
        ],
        betas=(0.9, 0.98),
        fused=True,
    )


def _step_optimizer(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group["lr_multiplier"]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM)
    optimizer.step()
    optimizer.zero_grad()


def _record_epoch(
    state: TrainingState, validation_metrics: Metrics, config: LoopConfig, module: nn.Module
) -> None:
    train_metrics, selection_metric = state.accumulator.compute_means(), config.selection_metric
    if not all(map(math.isfinite, (*train_metrics.values(), validation_metrics[selection_metric]))):
        raise CutlineError("Training diverged: the loss is not finite. Lower the learning rate.")
    state.history.append({"train": train_metrics, "validation": validation_metrics})
    state.accumulator = MetricAccumulator()
    values = [epoch["validation"][selection_metric] for epoch in state.history]
    best_value = (min if selection_metric == "loss" else max)(values)
    state.best_epoch = len(values) if config.keeps_last_epoch else values.index(best_value) + 1
    if state.best_epoch == len(values):
        state.best_weights = {name: value.clone() for name, value in module.state_dict().items()}
