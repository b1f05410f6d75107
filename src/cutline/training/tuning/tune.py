"""`cutline.tune`: a search for the recipe with the best validation score."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cutline.data.dataset import TRAIN, VALIDATION, Reading, StrPath
from cutline.data.in_memory import DataSource
from cutline.errors import CutlineError
from cutline.inference.checkpoints import open_model_directory
from cutline.models.model_directory import RECIPE_FILE, REPORT_FILE
from cutline.reporting.html import render_template
from cutline.training.auto_config import RecipeResolver
from cutline.training.config import format_value
from cutline.training.distributed import ProcessGroup
from cutline.training.recipe_loader import RecipeLayers
from cutline.training.results import TrialResult, TuningResult
from cutline.training.settings import Overrides
from cutline.training.training_data import TrainingData
from cutline.training.tuning.search_space import RecipeSearchSpace, get_default_ranges
from cutline.training.tuning.study import Study, Trial
from cutline.utils.atomic_io import atomic_write_directory, atomic_write_file
from cutline.utils.cache_directory import trim_cache_on_exit
from cutline.utils.devices import DeviceConfig
from cutline.utils.hashing import hash_value
from cutline.utils.input_guard import guard_inputs
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import format_duration
from cutline.utils.resume import Fingerprint, check_resumable_output, open_resumable_run

_DEFAULT_TRIALS = 20
_JOURNAL_FILE = "study.jsonl"
_MAX_REPORT_ROWS = 500


@guard_inputs()
def tune(
    data: DataSource,
    output: StrPath,
    *,
    search: Overrides = (),
    objective: str = "cider",
    by: str | None = None,
    clusters: int = 10,
    embedding: str | None = None,
    trials: int | None = None,
    minutes: float | None = None,
    input_columns: Sequence[str] = (),
    image_only: bool = False,
    recipe: StrPath | None = None,
    settings: Overrides = (),
    from_model: StrPath | None = None,
    limit: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    reading: Reading | None = None,
) -> TuningResult:
    """Search hyperparameters on the validation split, and write the best recipe and a report.

    Args:
        data: A dataset of captioned images, or its path.
        output: The directory to create.
        search: A range or choices for each recipe key to vary:
            `{"rate": "1e-4..1e-2", "layers": "1,2,4"}`. By default, the learning rate, the
            regularization and the decoder's depth.
        objective: The metric to maximize: `cider`, `meteor`, `rouge_l`, `bleu_1` to `bleu_4`,
            `fact:COLUMN` or `silhouette`.
        by: The column that defines the silhouette's groups.
        clusters: Without `by`, the number of k-medoids clusters for the silhouette.
        embedding: The silhouette's embedding, as in `inspect`. By default, `bridge-mean`.
        trials: The total number of trials. It is 20, unless `minutes` is given.
        minutes: The time limit, counted after the first encoding.
        input_columns: The columns that the model takes as input, as in `train`.
        image_only: Use no column as input.
        recipe: The base recipe: a built-in recipe's name, or a TOML file.
        settings: Overrides of recipe keys, as in `train`. The default search leaves them fixed.
        from_model: A Cutline model or a transformers checkpoint that every trial starts from.
        limit: Train each trial on about this many images.
        resume: Continue an interrupted search, or add trials to a finished one.
        overwrite: Replace an existing output, or discard an interrupted search.
        device: `auto`, `cpu`, `cuda` or `mps`.
        reading: How to read `data`.

    Returns:
        Every trial, the best one, and the score of the unmodified recipe.

    Raises:
        CutlineError: The data, recipe, search space or output is invalid, the search cannot be
            resumed, or every trial fails.
    """
    output = Path(output)
    if trials is not None and trials < 1:
        raise CutlineError(f"{format_parameter('trials', trials)} must be 1 or more.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise CutlineError(f"{format_parameter('minutes', minutes)} must be finite and above 0.")
    finished_journal = output / _JOURNAL_FILE
    is_extending = resume and finished_journal.is_file()
    check_resumable_output(output, resume, overwrite or is_extending)

    parent = None if from_model is None else open_model_directory(from_model)
    layers = RecipeLayers.load(recipe, settings, parent)
    training_data = TrainingData.load(data, reading, limit, parent)
    training_data = training_data.select_columns(input_columns, image_only, parent)
    resolver = RecipeResolver(layers, training_data, parent)
    base_recipe = resolver.resolve()
    if not search:
        ranges = get_default_ranges(base_recipe, is_architecture_fixed=parent is not None)
        search = {key: ranges[key] for key in ranges if key not in layers.overridden_keys}
    space = RecipeSearchSpace(search, layers)

    # torch takes seconds to import, so invalid input is rejected first.
    from cutline.training.trainer_factory import create_gradient_trainer
    from cutline.training.tuning.objective import TuningObjective

    metric = TuningObjective.from_name(objective, training_data.dataset, by, clusters, embedding)
    embedding_types = [metric.embedding_type] if embedding else []
    fingerprint = Fingerprint(
        hashes=training_data.compute_input_hashes(parent)
        | {
            "the recipe": hash_value(base_recipe.dump_for_fingerprint()),
            "the search": hash_value(space.ranges),
            "the objective": hash_value([metric.name, by, clusters, *embedding_types]),
        },
        parameters={
            "the recipe": base_recipe.dump_for_fingerprint(),
            "the objective": {"objective": metric.name, "by": by, "clusters": clusters}
            | ({"embedding": metric.embedding_type} if embedding else {}),
        },
    )
    processes = ProcessGroup(DeviceConfig.resolve(device).device)
    with open_resumable_run(output, resume) as checkpoint_directory, trim_cache_on_exit():
        # The data is split once, so that every trial is scored on the same images.
        base_trainer = create_gradient_trainer(base_recipe, training_data, processes, parent)
        base_trainer.split_data()
        base_trainer.encode_data()
        image_counts = {
            TRAIN: len(base_trainer.train_split.samples),
            VALIDATION: len(metric.select_samples(base_trainer.validation_split).samples),
        }

        def run_trial(trial: Trial) -> float:
            return metric.run_trial(
                create_gradient_trainer(
                    resolver.resolve(trial.settings), base_trainer.data, processes, parent
                ),
                trial,
            )

        journal = checkpoint_directory / _JOURNAL_FILE
        checkpoint_directory.mkdir(parents=True, exist_ok=True)
        if is_disposable := is_extending and not journal.exists():
            with atomic_write_file(journal) as temporary_path:
                shutil.copyfile(finished_journal, temporary_path)
        try:
            study = Study(journal, space, fingerprint, base_recipe.training.seed)
            study.optimize(
                run_trial,
                space.select_initial_values(base_recipe),
                trial_count=trials or (math.inf if minutes else _DEFAULT_TRIALS),
                timeout=60 * (minutes or math.inf),
            )
            is_disposable = True
            finished_trials = study.rank_finished_trials()
        except CutlineError:
            if is_disposable:  # a mere copy, or only failed trials: it must not block the next run
                shutil.rmtree(checkpoint_directory)
            raise

        best, first = finished_trials[0], min(finished_trials, key=lambda trial: trial.number)
        untuned_value = first.value if resolver.resolve(first.settings) == base_recipe else None
        result = TuningResult(
            output, metric.label, image_counts, space.ranges, best, untuned_value, study.results
        )
        with atomic_write_directory(output, overwrite or is_extending) as directory:
            (directory / RECIPE_FILE).write_text(resolver.resolve(best.settings).to_toml(), "utf-8")
            (directory / REPORT_FILE).write_text(
                _render_report(result), "utf-8", "backslashreplace"
            )
            shutil.copyfile(journal, directory / _JOURNAL_FILE)
    return result


def _render_report(result: TuningResult) -> str:
    scored_trials = [trial for trial in result.trials if trial.value is not None]
    plots = {"Trial": _create_plot([(trial.number, trial) for trial in scored_trials])} | {
        key: _create_plot([(trial.settings[key], trial) for trial in scored_trials])
        for key in result.search
    }
    values = [trial.value or 0.0 for trial in scored_trials]
    return render_template(
        "tuning.html",
        result=result,
        plots=plots,
        min_value=min(values),
        value_range=max(values) - min(values) or 1,
        ranked_trials=sorted(
            result.trials, key=lambda trial: (trial.state != "finished", -(trial.value or 0))
        )[:_MAX_REPORT_ROWS],
        format_value=format_value,
        format_duration=format_duration,
    )


def _create_plot(points: list[tuple[Any, TrialResult]]) -> dict[str, Any]:
    """Position the setting values on the x axis by rank, which suits choices and log ranges."""
    values = [value for value, _ in points]
    is_numeric = all(isinstance(value, int | float) for value in values)
    labels = list(
        dict.fromkeys(map(format_value, sorted(values, key=None if is_numeric else format_value)))
    )
    x_by_label = {label: (rank + 0.5) / len(labels) for rank, label in enumerate(labels)}
    return {
        "points": [(x_by_label[format_value(value)], trial) for value, trial in points],
        "ticks": [(x_by_label[label], label) for label in labels[:: len(labels) // 5 + 1]],
    }
