"""`classify.stress`: the robustness of a classifier, or of a captioner, to image corruptions."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cutline.classification.augmentation import CORRUPTIONS, HELD_OUT_CORRUPTIONS, create_rng
from cutline.classification.classifier import Classifier, create_label_lookup, load
from cutline.classification.labels import select_test_samples
from cutline.classification.metrics import ClassificationMetrics, compute_classification_metrics
from cutline.data.dataset import TRAIN, VALIDATION, Dataset, Reading, Sample, SkippedSample, StrPath
from cutline.data.image_hashing import create_skipped_sample, log_skipped_samples
from cutline.data.images import load_picture
from cutline.data.input_columns import bind_input_columns
from cutline.data.loading import read_dataset, read_model_dataset
from cutline.data.writers import write_rows
from cutline.errors import CutlineError, PictureError, format_truncated_list
from cutline.inference.jobs.batch_job import raise_if_unreadable
from cutline.inference.loading import load as load_captioner
from cutline.inference.model import ImageWithColumns, Model
from cutline.models.array_model import CLASSIFIER
from cutline.models.model_directory import REPORT_FILE
from cutline.utils.atomic_io import atomic_write_directory, check_output_directory
from cutline.utils.input_guard import guard_inputs
from cutline.utils.parallel import catch_image_errors, parallel_map
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import create_progress_bar, logger

_CLEAN, _DAMAGED = "clean", "damaged"
_MAX_IMAGE_SIZE, _MAX_REPORTED_ERRORS = 1280, 60


@dataclass(frozen=True)
class ImageVariant:
    """A test image, or a corrupted copy of it."""

    sample: Sample
    corruption: str
    """A key of `CORRUPTIONS`, or "clean"."""
    path: Path


@dataclass(frozen=True)
class StressResult:
    """The result of `stress`."""

    pictures: int
    """The number of test images, without their corrupted copies."""
    unseen_damage: list[str]
    """The tested corruptions that training never used."""
    grades: dict[str, ClassificationMetrics]
    """A classifier's metrics for `clean`, for `damaged` (all corruptions) and for each one."""
    scores: dict[str, dict[str, float]]
    """A captioner's scores for `clean` and for each corruption."""
    warnings: list[str]
    """Notes on images that the model was trained on, and on classes that it lacks."""
    skipped: list[SkippedSample]
    """The images that could not be read."""
    errors: list[tuple[ImageVariant, str, str]] = field(repr=False)
    """(image, reference, prediction) for each wrong prediction, worst first."""


@guard_inputs()
def stress(
    data: StrPath | Dataset,
    model: StrPath | Classifier,
    *,
    output: StrPath | None = None,
    label: str | None = None,
    split: str | None = None,
    damage: Sequence[str] = (),
    limit: int = 500,
    seed: int = 0,
    agreement: float | None = None,
    overwrite: bool = False,
    reading: Reading | None = None,
) -> StressResult:
    """Evaluate a classifier or a captioner on held-out images, clean and with each corruption.

    Args:
        data: A dataset or its path.
        model: The directory of a classifier or a captioner, or a loaded classifier.
        output: A directory to write, with a report and the corrupted images as a dataset.
        label: The label column. The default is the one that the classifier was trained on.
        split: The split to use. The default is the test split, or all of a dataset without splits.
        damage: The corruptions to apply, from `scribbled`, `painted`, `halved`, `blurred`,
            `poor_camera` and `rotated`. The default is all of them.
        limit: The maximum number of test images.
        seed: The seed of the corruptions.
        agreement: Predict "unsure" only below this fraction of the votes, and disable the stored
            confidence threshold.
        overwrite: Replace `output` if it exists.
        reading: How to read the dataset.

    Returns:
        The metrics on the clean images and for each corruption.

    Raises:
        CutlineError: A parameter is invalid, no image is held out or `output` exists.
    """
    reading, corruptions = reading or Reading(), _parse_corruptions(damage)
    if limit < 1:
        raise CutlineError(f"{format_parameter('limit')} must be at least 1, not {limit}.")
    if output is not None:
        check_output_directory(Path(output), overwrite)
    get_reference: Callable[[Sample], Any]
    if isinstance(model, Classifier) or Path(model, f"{CLASSIFIER}.json").expanduser().exists():
        classifier, dataset = load(model, agreement=agreement), read_dataset(data, reading)
        column, get_reference = classifier.column, create_label_lookup(classifier, dataset, label)
        fitted_hashes, is_augmented = classifier.training_hashes, classifier.is_augmented
        evaluate = partial(_evaluate_classifier, classifier, get_reference)
    else:
        captioner = load_captioner(model)
        dataset = read_model_dataset(data, reading, captioner.caption_column)
        dataset = bind_input_columns(dataset, captioner.input_columns)
        column, get_reference = "caption", lambda sample: list(sample.captions)
        # The validation split selected the epoch and the decoding options.
        fitted_hashes = {
            content_hash
            for name in (TRAIN, VALIDATION)
            if captioner.directory
            for content_hash in captioner.directory.get_split_hashes(name)
        }
        evaluate, is_augmented = partial(_evaluate_captioner, captioner), False
    hashed_samples, skipped, warnings = select_test_samples(
        dataset, split, get_reference, fitted_hashes, reading
    )
    with (
        tempfile.TemporaryDirectory()
        if output is None
        else atomic_write_directory(Path(output), overwrite)
    ) as directory:
        variants, unreadable = _write_variants(
            hashed_samples[:limit], corruptions, seed, Path(directory)
        )
        log_skipped_samples(skipped := skipped + unreadable)
        if not variants:
            raise_if_unreadable(skipped)
        unseen = [name for name in corruptions if name in HELD_OUT_CORRUPTIONS or not is_augmented]
        result = StressResult(
            len(variants) // (1 + len(corruptions)), unseen, {}, {}, warnings, skipped, []
        )
        evaluate(variants, result)
        for warning in warnings:
            logger.warning("%s", warning)
        if output is not None:
            rows = [
                {
                    "file_name": variant.path.name,
                    **variant.sample.input_values,
                    column: get_reference(variant.sample),
                    "damage": variant.corruption,
                    "source": variant.sample.name,
                }
                for variant in variants
                if variant.corruption != _CLEAN
            ]
            write_rows(Path(directory, "metadata.jsonl"), list(rows[0]), rows)
            Path(directory, REPORT_FILE).write_text(
                _render_report(result), "utf-8", "backslashreplace"
            )
    return result


def _parse_corruptions(damage: Sequence[str]) -> list[str]:
    names = [damage] if isinstance(damage, str) else damage or CORRUPTIONS
    corruptions = list(dict.fromkeys(name.strip().lower().replace("-", "_") for name in names))
    if unknown := [name for name in corruptions if name not in CORRUPTIONS]:
        raise CutlineError(
            f"{format_parameter('damage')} must be one of {', '.join(CORRUPTIONS)}, "
            f"not '{unknown[0]}'."
        )
    return corruptions


def _write_variants(
    hashed_samples: Sequence[tuple[Sample, str]],
    corruptions: Sequence[str],
    seed: int,
    directory: Path,
) -> tuple[list[ImageVariant], list[SkippedSample]]:
    """Write the corrupted copies. Each clean image is listed first, followed by its copies."""

    @catch_image_errors
    def write_copies(index: int) -> list[ImageVariant]:
        sample, content_hash = hashed_samples[index]
        image = load_picture(sample.path, _MAX_IMAGE_SIZE)
        image.thumbnail((_MAX_IMAGE_SIZE, _MAX_IMAGE_SIZE))
        variants = [ImageVariant(sample, _CLEAN, sample.path)]
        for name in corruptions:
            pixels = CORRUPTIONS[name](np.asarray(image), create_rng(content_hash, name, seed))
            Image.fromarray(pixels).save(path := directory / f"{index:04}-{name}.jpg", quality=95)
            variants.append(ImageVariant(sample, name, path))
        return variants

    variants, skipped = [], []
    with create_progress_bar("Corrupting", len(hashed_samples), "image") as bar:
        results = parallel_map(write_copies, range(len(hashed_samples)))
        for (sample, _), result in zip(hashed_samples, results, strict=True):
            if isinstance(result, PictureError):
                skipped.append(create_skipped_sample(sample, result))
            else:
                variants += result
            bar.update()
    return variants, skipped


def _evaluate_classifier(
    classifier: Classifier,
    get_label: Callable[[Sample], str],
    variants: Sequence[ImageVariant],
    result: StressResult,
) -> None:
    """Fill the `grades` and `errors` of `result`."""
    paths = [variant.path for variant in variants]
    predictions = _collect_predictions(classifier.stream_predictions(paths, len(paths)), len(paths))
    labels = [get_label(variant.sample) for variant in variants]
    if unknown := sorted(set(labels) - set(classifier.classes)):
        result.warnings.append(
            f"The model was not trained on these classes: {format_truncated_list(unknown)}."
        )
    corruptions = np.array([variant.corruption for variant in variants])
    image_indices = np.cumsum(corruptions == _CLEAN)
    masks = {_CLEAN: corruptions == _CLEAN, _DAMAGED: corruptions != _CLEAN}
    masks |= {name: corruptions == name for name in dict.fromkeys(corruptions.tolist())}
    for name, mask in masks.items():
        rows = np.flatnonzero(mask)
        result.grades[name] = compute_classification_metrics(
            [labels[row] for row in rows],
            [predictions[row] for row in rows],
            image_indices[rows],
        )
    outcomes = zip(variants, labels, predictions, strict=True)
    result.errors.extend(
        (variant, label, f"{prediction.label} ({prediction.confidence:.0%})")
        for variant, label, prediction in sorted(outcomes, key=lambda row: -row[2].confidence)
        if prediction.label != label
    )


def _evaluate_captioner(
    captioner: Model, variants: Sequence[ImageVariant], result: StressResult
) -> None:
    """Fill the `scores` and `errors` of `result`. An error is a drop in ROUGE-L from clean."""
    from cutline.evaluation.bootstrap import compute_corpus_scores
    from cutline.evaluation.metrics.references import References

    inputs = [ImageWithColumns(variant.path, variant.sample.input_values) for variant in variants]
    config = captioner.create_generation_config()
    hypotheses = _collect_predictions(
        captioner.stream_captions(inputs, len(inputs), config), len(inputs)
    )
    stride = len(variants) // result.pictures
    references = References([variant.sample.captions for variant in variants[::stride]])
    for offset, variant in enumerate(variants[:stride]):
        statistics = references.compute_statistics(hypotheses[offset::stride])
        result.scores[variant.corruption] = compute_corpus_scores(statistics)
    image_indices = [row // stride for row in range(len(variants))]
    rouge = references.score(hypotheses, image_indices, ["rouge_l"])["rouge_l"]
    drops = np.repeat(rouge[::stride], stride) - rouge
    result.errors.extend(
        (variants[row], variants[row].sample.captions[0], str(hypotheses[row]))
        for row in np.argsort(-drops)[: (drops > 0).sum()].tolist()
    )


def _collect_predictions[T](stream: Iterator[T | PictureError], count: int) -> list[T]:
    predictions = []
    with create_progress_bar("Evaluating", count, "image") as bar:
        for prediction in stream:
            if isinstance(prediction, PictureError):
                raise prediction
            predictions.append(prediction)
            bar.update()
    return predictions


def _render_report(result: StressResult) -> str:
    from cutline.reporting.html import encode_thumbnails, render_template

    errors = result.errors[:_MAX_REPORTED_ERRORS]
    thumbnails = encode_thumbnails(variant.path for variant, _, _ in errors)
    return render_template("stress.html", result=result, errors=errors, thumbnails=thumbnails)
