"""Selection of the `Trainer` for a recipe's kind of model."""

from cutline.errors import CutlineError
from cutline.inference.pretrained_model import SmolVlmCheckpoint
from cutline.models.model_directory import ModelDirectory
from cutline.training.adapter.lora import get_base_name
from cutline.training.adapter.smolvlm_trainer import SmolVlmTrainer
from cutline.training.compact.trainer import CompactTrainer
from cutline.training.config import Recipe
from cutline.training.distributed import ProcessGroup
from cutline.training.gradient_trainer import GradientTrainer
from cutline.training.retrieval_trainer import RetrievalTrainer
from cutline.training.trainer import Trainer
from cutline.training.training_data import TrainingData


def create_trainer(
    recipe: Recipe, data: TrainingData, processes: ProcessGroup, parent: ModelDirectory | None
) -> Trainer:
    if recipe.model.kind == "retrieval" and not (parent or recipe.self_critical.epochs):
        return RetrievalTrainer(recipe, data, processes)
    return create_gradient_trainer(recipe, data, processes, parent)


def create_gradient_trainer(
    recipe: Recipe, data: TrainingData, processes: ProcessGroup, parent: ModelDirectory | None
) -> GradientTrainer:
    if recipe.model.kind == "compact":
        return CompactTrainer(recipe, data, processes, parent)
    if recipe.model.kind == "retrieval":
        raise CutlineError(
            "A retrieval model has no weights to train further, tune or overfit. "
            "Train a new one on all the captions, or use the compact or the adapter recipe."
        )
    if checkpoint := SmolVlmCheckpoint.from_name(get_base_name(recipe, parent)):
        return SmolVlmTrainer(recipe, data, processes, parent, checkpoint)
    from cutline.training.adapter.transformers_trainer import TransformersTrainer

    return TransformersTrainer(recipe, data, processes, parent)
