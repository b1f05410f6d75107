"""`cutline.train`: from a dataset to a model directory."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cutline.data.dataset import Reading, StrPath
from cutline.data.in_memory import DataSource
from cutline.errors import CutlineError
from cutline.inference.checkpoints import open_model_directory
from cutline.inference.loading import load
from cutline.models.model_directory import CONFIG_FILE, ModelDirectory
from cutline.training.auto_config import RecipeResolver
from cutline.training.callbacks import check_trackers, open_trackers
from cutline.training.distillation import add_teacher_captions, find_uncaptioned_images
from cutline.training.distributed import ProcessGroup
from cutline.training.recipe_choice import RecipeChoice
from cutline.training.recipe_loader import RecipeLayers
from cutline.training.results import TrainingResult
from cutline.training.settings import Overrides
from cutline.training.training_data import TrainingData
from cutline.utils.atomic_io import check_report
from cutline.utils.cache_directory import trim_cache_on_exit
from cutline.utils.devices import DeviceConfig
from cutline.utils.input_guard import guard_inputs
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger
from cutline.utils.resume import (
    check_resumable_output,
    get_checkpoint_directory,
    open_resumable_run,
)

if TYPE_CHECKING:
    from cutline.training.assessment.verdict import HeldOutCaptions
    from cutline.training.trainer import Trainer

# Any other override is written for one kind of model, so it leaves no choice of recipe.
_KIND_NEUTRAL_KEYS = {"training.epochs", "training.seed", "model.refit"}


@guard_inputs()
def train(
    data: DataSource,
    output: StrPath,
    *,
    input_columns: Sequence[str] = (),
    image_only: bool = False,
    recipe: StrPath | None = None,
    settings: Overrides = (),
    from_model: StrPath | None = None,
    teacher: StrPath | None = None,
    teacher_images: Sequence[StrPath] = (),
    limit: int | None = None,
    log_to: Sequence[str] = (),
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    reading: Reading | None = None,
) -> TrainingResult:
    """Train a captioner, and write the model directory and an HTML report beside it.

    Args:
        data: The captioned images: a path or hub name, a `Dataset`, a pandas or Polars DataFrame, a
            `datasets.Dataset`, or (image, caption) pairs.
        output: The model directory to create.
        input_columns: The columns that the model takes as input, beside the image. By default,
            those that the captions quote and that the rows without a caption also fill.
        image_only: Use no column as input.
        recipe: A built-in recipe's name, or a TOML file. By default, the recipe of `from_model`,
            or else `compact`, `adapter` or `retrieval`, whichever suits the data.
        settings: Overrides of recipe keys: `{"training.epochs": 4}` or `["epochs=4"]`.
        from_model: A Cutline model or a transformers checkpoint to continue training from.
        teacher: A model that captions the images of `data` that have no caption, which are then
            trained on too. By default, a `compact` model is trained.
        teacher_images: More images for `teacher` to caption: files or directories.
        limit: Train on about this many images.
        log_to: The trackers to send metrics to: `tensorboard`, `wandb` or both.
        resume: Continue an interrupted run from its last checkpoint.
        overwrite: Replace an existing model, or discard an interrupted run.
        device: `auto`, `cpu`, `cuda` or `mps`.
        reading: How to read `data`.

    Returns:
        The verdict on the model, the image counts and the per-epoch metrics.

    Raises:
        CutlineError: The data, recipe or output is invalid, the run cannot be resumed, or training
            diverges.
    """
    start_time, output = time.monotonic(), Path(output)
    log_to = [log_to] if isinstance(log_to, str) else log_to
    check_trackers(log_to)
    if teacher_images and teacher is None:
        raise CutlineError(
            f"{format_parameter('teacher_images')} needs {format_parameter('teacher')}."
        )
    checkpoint_directory = get_checkpoint_directory(output)
    if (
        resume
        and not overwrite
        and (output / CONFIG_FILE).exists()
        and not checkpoint_directory.exists()
    ):
        raise CutlineError(f"{output} finished training, so there is nothing to resume.")
    check_resumable_output(output, resume, overwrite)
    check_report(output)

    parent = None if from_model is None else open_model_directory(from_model)
    layers = RecipeLayers.load(recipe, settings, parent)
    training_data = TrainingData.load(data, reading, limit, parent)
    stopped_run = []
    if resume:
        from cutline.training.checkpoint import SPLIT_VERSION_LABEL, read_stored_fingerprints

        stopped_run = read_stored_fingerprints(checkpoint_directory)
        # A run that release 0.1.0 began must continue as it was, with no input columns.
        image_only |= any(SPLIT_VERSION_LABEL not in stored for stored in stopped_run)
    training_data = training_data.select_columns(input_columns, image_only, parent)
    processes = ProcessGroup.from_environment(DeviceConfig.resolve(device).device)
    if teacher is not None:
        images = find_uncaptioned_images(training_data, teacher_images, reading or Reading())
        teacher_model = load(teacher, device=processes.device)
        training_data = _split_data(training_data, layers, processes, parent)
        training_data = add_teacher_captions(training_data, teacher_model, images, processes)
    resolver, choice = RecipeResolver(layers, training_data, parent), None
    is_open = not (recipe or parent or teacher) and layers.overridden_keys <= _KIND_NEUTRAL_KEYS
    if is_open and not _is_named_compact_run(stopped_run):
        choice = resolver.choose_recipe(processes.device)
        logger.info("%s", choice)
    resolved_recipe = resolver.resolve(choice=choice)

    # torch takes seconds to import, so invalid input is rejected first.
    from cutline.training.assessment.check_calibration import fit_caption_checker
    from cutline.training.assessment.verdict import fit_and_assess
    from cutline.training.saving import create_result, save_model
    from cutline.training.trainer_factory import create_trainer

    trainer = create_trainer(resolved_recipe, training_data, processes, parent)
    checkpoints = trainer.open_checkpoints(checkpoint_directory, resume)
    with contextlib.ExitStack() as stack:
        callbacks = []
        if processes.is_main_process:
            stack.enter_context(open_resumable_run(output, resume))
            stack.enter_context(trim_cache_on_exit())
            callbacks = stack.enter_context(open_trackers(log_to, output, trainer.recipe))
        processes.barrier()

        trainer.log_run_summary()
        trainer.split_data()
        trainer.encode_data()
        held_out = fit_and_assess(trainer, checkpoints, callbacks)
        # A user who set the number of epochs is tuning the model, and must see the effect.
        is_tuned = "training.epochs" in layers.overridden_keys
        if choice and not is_tuned and (fallback := _fit_fallback(trainer, held_out, resolver)):
            reason = f"the {choice.kind} model that was trained first was not usable"
            (trainer, held_out), choice = fallback, RecipeChoice("retrieval", reason)
        checker = fit_caption_checker(trainer, held_out)
        if trainer.will_refit:
            trainer.refit(checkpoints, callbacks)
        result = create_result(trainer, held_out, output, str(choice or ""))
        return save_model(trainer, result, held_out, checker, overwrite, start_time)


def _split_data(
    data: TrainingData, layers: RecipeLayers, processes: ProcessGroup, parent: ModelDirectory | None
) -> TrainingData:
    from cutline.training.trainer_factory import create_trainer

    trainer = create_trainer(
        RecipeResolver(layers, data, parent).resolve(), data, processes, parent
    )
    trainer.split_data()
    return trainer.data


def _fit_fallback(
    trainer: "Trainer", held_out: "HeldOutCaptions", resolver: RecipeResolver
) -> "tuple[Trainer, HeldOutCaptions] | None":
    """Return a fitted retrieval model if it should replace the model of `trainer`."""
    from cutline.training.assessment.verdict import fit_and_assess
    from cutline.training.retrieval_trainer import RetrievalTrainer

    if held_out.verdict.usable or held_out.kind == "retrieval" or trainer.uses_ocr:
        return None
    logger.info("The model is not usable, so retrieval is tried instead.")
    recipe = resolver.resolve(choice=RecipeChoice("retrieval", ""))
    fallback = RetrievalTrainer(recipe, trainer.data, trainer.processes)
    fallback.encode_data()
    retrieved = fit_and_assess(fallback, None, ())
    is_better = retrieved.verdict.usable or any(held_out.list_fluency_faults())
    return (fallback, retrieved) if is_better else None


def _is_named_compact_run(stopped_run: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether the stopped run used the compact recipe as it is, and must continue to."""
    return any(
        "model" not in stored.get("parameters", {}).get("the recipe", {}) for stored in stopped_run
    )
