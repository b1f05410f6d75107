"""`cutline.overfit`: a sanity check that a recipe can memorize a few captions."""

import math
import time
from dataclasses import replace

from cutline.data.dataset import TRAIN, VALIDATION, Reading, StrPath
from cutline.data.in_memory import DataSource
from cutline.errors import CutlineError
from cutline.inference.checkpoints import open_model_directory
from cutline.inference.generation import GenerationConfig
from cutline.training.auto_config import RecipeResolver
from cutline.training.distributed import ProcessGroup
from cutline.training.recipe_loader import RecipeLayers
from cutline.training.results import OverfitCaption, OverfitResult
from cutline.training.settings import Overrides
from cutline.training.training_data import TrainingData
from cutline.utils.cache_directory import trim_cache_on_exit
from cutline.utils.devices import DeviceConfig
from cutline.utils.parameter_names import format_parameter

_CHECK_INTERVAL_STEPS = 10


def overfit(
    data: DataSource,
    *,
    pictures: int = 8,
    steps: int = 300,
    recipe: StrPath | None = None,
    settings: Overrides = (),
    from_model: StrPath | None = None,
    device: str = "auto",
    reading: Reading | None = None,
) -> OverfitResult:
    """Train without regularization on a few images until their captions are reproduced exactly.

    Each image has only its first caption. Nothing is written.

    Args:
        data: A dataset of captioned images, or its path.
        pictures: The number of images to memorize.
        steps: The maximum number of training steps.
        recipe: A built-in recipe's name, or a TOML file.
        settings: Overrides of recipe keys, as in `train`.
        from_model: A Cutline model or a transformers checkpoint to start from.
        device: `auto`, `cpu`, `cuda` or `mps`.
        reading: How to read `data`.

    Returns:
        Whether the check passed, and each reference with its generated caption.

    Raises:
        CutlineError: The data, the recipe or a parameter is invalid, or training diverges.
    """
    start_time = time.monotonic()
    for name, value, minimum in (("pictures", pictures, 2), ("steps", steps, 1)):
        if value < minimum:
            raise CutlineError(f"{format_parameter(name, value)} must be {minimum} or more.")
    parent = None if from_model is None else open_model_directory(from_model)
    layers = RecipeLayers.load(recipe, settings, parent)
    training_data = TrainingData.load(data, reading, None, parent).select_columns((), False, parent)
    base_recipe = RecipeResolver(layers, training_data, parent).resolve()
    unregularized_recipe = base_recipe.with_updates(
        encoder={"augmentation": 0.0},
        regularisation=dict.fromkeys(base_recipe.regularisation.model_dump(), 0.0),
        training={"epochs": 1, "batch_captions": pictures},
    )
    processes = ProcessGroup(DeviceConfig.resolve(device).device)

    # torch takes seconds to import, so invalid input is rejected first.
    from cutline.training.loop import fit_module
    from cutline.training.trainer_factory import create_gradient_trainer

    trainer = create_gradient_trainer(
        unregularized_recipe, _select_images(training_data, pictures), processes, parent
    )
    with trim_cache_on_exit():
        trainer.encode_data()
        trainer.create_model()
        module, objective, split = trainer.module, trainer.objective, trainer.train_split
        objective.repeat_count = math.ceil(_CHECK_INTERVAL_STEPS / len(objective.create_batches(0)))
        epochs = math.ceil(steps / len(objective.create_batches(0)))
        config = replace(
            trainer.create_loop_config(),
            epochs=epochs,
            patience=epochs,
            weight_decay=0.0,
            is_converged=lambda metrics: metrics["accuracy"] == 1,
        )
        state = fit_module(module, objective, config, processes)
    captions = [
        OverfitCaption(
            sample.name,
            sample.captions[0],
            vocabulary.decode(hypothesis.token_ids),
            [hypothesis.token_ids] == vocabulary.encode(sample.captions),
        )
        for sample, hypothesis, vocabulary in zip(
            split.samples,
            module.generate_tokens(split.inputs, GenerationConfig(1), processes),
            split.inputs.get_copy_vocabularies(module.tokenizer),
            strict=True,
        )
    ]
    has_passed, loss = all(caption.right for caption in captions), objective.validate()["loss"]
    return OverfitResult(has_passed, state.step, loss, captions, time.monotonic() - start_time)


def _select_images(data: TrainingData, image_count: int) -> TrainingData:
    """Put the same `image_count` distinct images in both the train and the validation split."""
    samples_by_hash = {
        content_hash: sample
        for sample, content_hash in data.fitted_samples
        if sample.split != VALIDATION
    }
    samples = [
        (replace(sample, captions=sample.captions[:1], split=split), content_hash)
        for split in (TRAIN, VALIDATION)
        for content_hash, sample in list(samples_by_hash.items())[:image_count]
    ]
    return replace(data, samples=samples)
