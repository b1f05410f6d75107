"""The last stage of training: write the model directory and its report."""

import json
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from cutline.data.dataset import TEST, TRAIN, VALIDATION
from cutline.data.names import anonymize_image_name, hash_caption
from cutline.errors import format_truncated_list
from cutline.features.extractor import get_public_name
from cutline.features.rectification.rectifier import Rectifier
from cutline.inference.checks.caption_checker import CaptionChecker
from cutline.models import model_directory as model_files
from cutline.models.model_directory import SplitRecord
from cutline.reporting.html import encode_thumbnails, render_template
from cutline.training.assessment.verdict import HeldOutCaptions
from cutline.training.config import Recipe
from cutline.training.results import TrainingResult
from cutline.training.trainer import Trainer
from cutline.training.training_data import save_validation_index
from cutline.utils.atomic_io import atomic_write_directory, atomic_write_text, get_report_path
from cutline.utils.progress import format_duration, logger
from cutline.utils.serialization import serialize

_MAX_REPORT_IMAGES = 24


def create_result(
    trainer: Trainer, held_out: HeldOutCaptions, output: Path, choice: str
) -> TrainingResult:
    samples, fit = [sample for sample, _ in trainer.data.samples], held_out.fit
    fitted_splits = (TRAIN, VALIDATION) if trainer.will_refit else (TRAIN,)
    return TrainingResult(
        model=output,
        pictures=dict(Counter(str(sample.split) for sample in samples)),
        captions=sum(len(sample.captions) for sample in samples if sample.split in fitted_splits),
        history=fit.history,
        best_epoch=fit.best_epoch,
        validation_loss=fit.validation_loss,
        shuffled_loss=fit.shuffled_loss,
        warnings=list(held_out.list_warnings()),
        skipped=trainer.data.skipped,
        verdict=held_out.verdict,
        kind=held_out.kind,
        choice=choice,
        refitted=trainer.will_refit,
        input_columns=list(trainer.data.input_columns),
        reads_text=trainer.uses_ocr,
        self_critical=fit.self_critical,
        sampled=len(held_out.captions),
        distinct_captions=len(set(held_out.captions)),
    )


def save_model(
    trainer: Trainer,
    result: TrainingResult,
    held_out: HeldOutCaptions,
    checker: CaptionChecker,
    overwrite: bool,
    start_time: float,
) -> TrainingResult:
    """Write the model from the main process. Return `result` with its duration and any leaks."""
    records, output, verdict = _list_split_records(trainer), result.model, result.verdict
    is_parent_refitted = bool(trainer.parent and trainer.parent.config.is_refitted)
    if is_parent_refitted:
        result.warnings.append(
            "The starting model trained on its validation images, so scores on them are too high."
        )
    anonymous_warnings = list(result.warnings)
    train_hashes = {record.hash for record in records if record.split == TRAIN}
    if leaked_names := sorted(
        anonymize_image_name(sample.name)
        for sample, content_hash in trainer.data.samples
        if sample.split in (VALIDATION, TEST) and content_hash in train_hashes
    ):
        message = "The model trained on held-out images"
        result.warnings.insert(0, f"{message}: {format_truncated_list(leaked_names)}.")
        anonymous_warnings.insert(0, f"{message}: {len(leaked_names):,} of them.")
    if trainer.processes.is_main_process:
        with atomic_write_directory(output, overwrite) as directory:
            config = replace(
                trainer.write_model_files(directory),
                is_refitted=result.refitted or is_parent_refitted,
                unusable_reasons=() if verdict.usable else tuple(verdict.reasons),
                caption_column=trainer.data.dataset.caption_column,
                input_columns=tuple(trainer.data.input_columns),
                checked_columns=tuple(column.name for column in checker.columns),
                has_checks=True,
            )
            checker.save(directory)
            if config.stored_encoder and (rectifier := _fit_rectifier(trainer)):
                rectifier.save(directory)
                config = replace(config, has_rectifier=True)
            model_files.write_model_config(directory, config, records)
            _write_text(directory / model_files.RECIPE_FILE, _format_public_recipe(trainer.recipe))
            result = replace(result, seconds=time.monotonic() - start_time)
            for warning in result.warnings:
                logger.warning("%s", warning)

            # A model gets shared, so these files have no image, caption, file name or path.
            history = {key: value for key, value in serialize(result).items() if key != "model"}
            history |= {
                "skipped": [{"kind": sample.kind} for sample in result.skipped],
                "warnings": anonymous_warnings,
                "verdict": history["verdict"] | {"samples": []},
                "choice": "",
            }
            _write_text(directory / model_files.HISTORY_FILE, json.dumps(history, indent=2) + "\n")
            _write_text(
                directory / model_files.MODEL_CARD_FILE,
                render_template("model_card.md", result=result, config=config),
            )
            save_validation_index(directory, trainer.validation_split.samples)
            examples = list(zip(held_out.samples, held_out.captions, strict=True))
            examples = examples[:_MAX_REPORT_IMAGES]
            report = render_template(
                "training.html",
                result=result,
                examples=examples,
                thumbnails=encode_thumbnails(sample.path for sample, _ in examples),
                duration=format_duration(result.seconds),
                anonymize_image_name=anonymize_image_name,
            )
        atomic_write_text(get_report_path(output), report)
    return trainer.processes.gather(result)[0]


def _fit_rectifier(trainer: Trainer) -> Rectifier | None:
    if trainer.recipe.model.rectify == "never":
        return None
    return Rectifier.fit([sample.path for sample in trainer.train_split.samples])


def _list_split_records(trainer: Trainer) -> list[SplitRecord]:
    """Return a record for each image of this run, and for each that the parent trained on."""
    records = [
        SplitRecord(str(sample.split), content_hash, list(map(hash_caption, sample.captions)))
        for sample, content_hash in trainer.data.samples
    ]
    if not (parent := trainer.parent):
        return records
    recorded = {(record.hash, record.split) for record in records}
    return records + [
        replace(record, split=TRAIN)
        for record in parent.get_split_records(TRAIN)
        if recorded.isdisjoint([(record.hash, TRAIN), (record.hash, record.split)])
    ]


def _format_public_recipe(recipe: Recipe) -> str:
    """Reduce local paths to their last component."""
    names = {
        section: {"name": get_public_name(name)}
        for section in ("adapter", "encoder", "decoder", "vocabulary")
        if (name := recipe.get_value(f"{section}.name"))
    }
    recognizer = Path(recipe.text.recognizer).name
    return recipe.with_updates(**names, text={"recognizer": recognizer}).to_toml()


def _write_text(path: Path, text: str) -> None:
    path.write_text(text, "utf-8", "backslashreplace")
