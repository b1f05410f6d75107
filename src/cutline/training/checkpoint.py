"""Training checkpoints: the weights, the optimizer state and the progress of each phase."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from cutline.errors import CutlineError
from cutline.training.loop import MetricAccumulator, TrainingState
from cutline.utils.atomic_io import atomic_write_file
from cutline.utils.resume import Fingerprint, create_corrupt_checkpoint_error

SPLIT_VERSION_LABEL = "the split rule"
"""A label in a stored fingerprint. The checkpoints of release 0.1.0 lack it."""


@dataclass(frozen=True)
class CheckpointManager:
    """Keeps one safetensors file in `directory` for each phase."""

    directory: Path
    fingerprint: Fingerprint

    def save(
        self, phase: str, module: nn.Module, optimizer: torch.optim.Optimizer, state: TrainingState
    ) -> None:
        groups = {"weights": module.state_dict(), "best": state.best_weights}
        groups |= optimizer.state_dict()["state"]  # keyed by parameter index
        tensors = {
            f"{group}/{name}": tensor.contiguous()
            for group in groups
            for name, tensor in groups[group].items()
        }
        metadata = {
            "identity": json.dumps(self.fingerprint.serialize()),
            "progress": json.dumps(
                [
                    state.step,
                    state.best_epoch,
                    state.history,
                    {"sums": state.accumulator.sums, "count": state.accumulator.count},
                ]
            ),
        }
        with atomic_write_file(path := self._get_path(phase)) as temporary_path:
            try:
                save_file(tensors, temporary_path, metadata)
            except SafetensorError as error:  # safetensors reports a full disk this way
                raise CutlineError(f"Cannot write {path}: {error}.") from None

    def load(
        self, phase: str, module: nn.Module, optimizer: torch.optim.Optimizer
    ) -> TrainingState | None:
        """Restore `module` and `optimizer` in place. Return None if `phase` has no checkpoint."""
        if not (path := self._get_path(phase)).exists():
            return None
        step, best_epoch, history, stored = json.loads(_read_metadata(path)["progress"])
        groups: dict[str, dict[str, Tensor]] = {"best": {}}
        for key, tensor in load_file(path).items():
            group, name = key.split("/")
            # Cloning releases the memory map, as the next checkpoint replaces the file.
            groups.setdefault(group, {})[name] = tensor.clone()
        module.load_state_dict(groups["weights"])
        optimizer_state = {int(group): groups[group] for group in groups if group.isdigit()}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state})
        accumulator = MetricAccumulator(stored["sums"], stored["count"])
        return TrainingState(step, best_epoch, history, accumulator, groups["best"])

    def _get_path(self, phase: str) -> Path:
        return self.directory / f"{phase}.safetensors"


def read_stored_fingerprints(directory: Path) -> list[dict[str, Any]]:
    """Return the serialized fingerprint of each checkpoint in `directory`."""
    return [
        json.loads(_read_metadata(path)["identity"]) for path in directory.glob("[!.]*.safetensors")
    ]


def _read_metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            return dict(file.metadata())
    except SafetensorError as error:
        raise create_corrupt_checkpoint_error(path, error) from None
