"""What the tuned and the general adapter trainers share: PEFT, the base model and decoding."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cutline.errors import create_corrupt_file_error
from cutline.inference.pretrained_model import NO_REPEAT_NGRAM_SIZE
from cutline.models.model_directory import BASE_DIRECTORY, CAPTIONER_WEIGHTS, ModelDirectory
from cutline.models.weights import load_weights
from cutline.training.collator import CaptionCollator
from cutline.training.config import Recipe
from cutline.training.gradient_trainer import GradientTrainer, get_max_length
from cutline.training.training_module import TrainingModule, can_block_repetition
from cutline.utils.hub import parse_model_id

_WEIGHT_SUFFIXES = (".lora_A.default.weight", ".lora_B.default.weight")
_CHECKPOINT_SUFFIXES = (".safetensors", ".json", ".txt", ".jinja", ".model")


def inject_lora(model: nn.Module, recipe: Recipe, target_modules: Sequence[str]) -> None:
    """Add trainable LoRA weights to the linear `target_modules` of the frozen `model`."""
    import peft  # takes seconds, as it imports transformers

    settings = recipe.adapter
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.rank * settings.scale,  # type: ignore[arg-type]
        lora_dropout=recipe.regularisation.dropout,
        target_modules=list(target_modules),
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(recipe.training.seed)
        peft.inject_adapter_in_model(config, model)


class LoraModule(TrainingModule):
    """A module whose state dict has only its LoRA weights, under the keys that PEFT saves."""

    @property
    def lora_model(self) -> nn.Module:
        """The module that `inject_lora` was called on."""
        raise NotImplementedError

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:  # type: ignore[override]
        return {key: weight.detach() for key, weight in self._get_lora_weights().items()}

    @torch.no_grad()
    def load_state_dict(self, state_dict: Any, *_: Any, **__: Any) -> Any:
        for key, weight in self._get_lora_weights().items():
            weight.copy_(state_dict[key])

    def _get_lora_weights(self) -> dict[str, nn.Parameter]:
        return {
            name.replace(".default.", "."): weight
            for name, weight in self.lora_model.named_parameters()
            if name.endswith(_WEIGHT_SUFFIXES)
        }


class LoraTrainer(GradientTrainer):
    @property
    def base_name(self) -> str:
        """The hub ID or the directory of the pretrained model."""
        return get_base_name(self.recipe, self.parent)

    def initialize_module(self, module: LoraModule, *collators: CaptionCollator) -> None:
        """Load the parent's weights, set the decoding constraints, and move to the device."""
        max_length = get_max_length(*collators)
        if self.parent:
            max_length = max(max_length, self.parent.config.max_length or 0)
            path = self.parent.get_file(CAPTIONER_WEIGHTS)
            try:
                module.load_state_dict(load_weights(path))
            except (KeyError, RuntimeError) as error:
                raise create_corrupt_file_error(path, error) from None
        module.constraints = replace(module.constraints, max_length=max_length)
        can_block = can_block_repetition(self.train_split)
        module.set_repetition_limits(NO_REPEAT_NGRAM_SIZE * can_block, can_block)
        module.to(self.processes.device)

    def store_base(self, checkpoint: Path, directory: Path) -> str:
        """Return `AdapterConfig.base`. A local base is copied, as its path may not last."""
        if not Path(self.base_name).expanduser().is_dir():
            return f"{parse_model_id(self.base_name)[0]}@{checkpoint.name}"
        (directory / BASE_DIRECTORY).mkdir()
        for path in checkpoint.iterdir():
            if path.is_file() and path.suffix in _CHECKPOINT_SUFFIXES:
                shutil.copyfile(path, directory / BASE_DIRECTORY / path.name)
        return ""


def get_base_name(recipe: Recipe, parent: ModelDirectory | None) -> str:
    return parent.base_name if parent else recipe.adapter.name
