"""`classify.train`: from labeled images to a saved classifier and its report."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cutline.classification.calibration import cross_validate, fit_min_confidence
from cutline.classification.classifier import (
    Classifier,
    ClassPrediction,
    check_agreement,
    decode_probabilities,
    save_classifier,
)
from cutline.classification.config import SETTINGS_BY_KIND
from cutline.classification.ensemble import HEAD, Ensemble
from cutline.classification.inputs import load_square_image
from cutline.classification.labels import select_labeled_samples
from cutline.classification.member_training import HeadTrainer, PixelTrainer
from cutline.classification.metrics import ClassificationMetrics, compute_classification_metrics
from cutline.classification.training_data import ClassifierTrainingData, load_training_data
from cutline.data.dataset import SPLITS, TEST, Dataset, Reading, SkippedSample, StrPath
from cutline.data.loading import read_dataset
from cutline.errors import CutlineError
from cutline.features.extractor import load_default_extractor
from cutline.features.rectification.rectifier import route_photos
from cutline.reporting.html import render_template
from cutline.utils.atomic_io import atomic_write_directory, atomic_write_text, check_report
from cutline.utils.cache_directory import trim_cache_on_exit
from cutline.utils.hashing import hash_value
from cutline.utils.input_guard import guard_inputs
from cutline.utils.parameter_names import format_parameter
from cutline.utils.resume import Fingerprint, check_resumable_output, open_resumable_run

_DEFAULT_MIN_AGREEMENT = 0.5
_MAX_PLOTTED_TRIALS = 200


@dataclass(frozen=True)
class ClassifierTrainingResult:
    """The result of `train`."""

    model: Path
    """The model directory."""
    kind: str
    """`head` or `pixels`."""
    classes: dict[str, int]
    """The number of training and validation images in each class."""
    pictures: dict[str, int]
    """The number of images in each split."""
    members: list[dict[str, Any]]
    """The settings of each ensemble member."""
    test: ClassificationMetrics | None
    """The saved classifier's metrics on the test split, if there is one."""
    validation: ClassificationMetrics | None
    """Out-of-fold metrics on the validation split. None after a search, which selects on it."""
    practice: ClassificationMetrics | None
    """Out-of-fold metrics on augmented views of the validation images."""
    skipped: list[SkippedSample]
    """The images that were unreadable, or were copies of held-out images."""
    seconds: float
    """The wall-clock time of the run."""
    trial_scores: list[float] = field(repr=False)
    """The validation score of each search trial, best first."""


@guard_inputs()
def train(
    data: StrPath | Dataset,
    output: StrPath,
    *,
    label: str = "label",
    kind: str = HEAD,
    settings: Mapping[str, Any] | Iterable[str] = (),
    trials: int = 0,
    voters: int = 15,
    agreement: float | None = None,
    augment: bool = True,
    rectify: bool = True,
    encoder: str | None = None,
    seed: int = 0,
    resume: bool = False,
    overwrite: bool = False,
    reading: Reading | None = None,
) -> ClassifierTrainingResult:
    """Train an image classifier on a label column, or on a directory for each class.

    Args:
        data: A dataset or its path.
        output: The model directory to write. The report is written beside it.
        label: The label column. In a dataset with a directory for each class, it is `label`.
        kind: `head`, a ridge classifier on encoder features, or `pixels`, an MLP on raw pixels.
        settings: Member settings to fix, as a mapping or as strings such as `layers=3`.
        trials: The number of trials in a search over the other settings. 0 uses their defaults.
        voters: The number of best trials that form the ensemble.
        agreement: Predict "unsure" only below this fraction of the votes. By default the fraction
            is 0.5, and a confidence threshold is also fitted on the validation split.
        augment: Also train on simulated photos and corrupted copies of the images.
        rectify: If the images are scans, let the classifier find the item in a photo and correct
            its perspective.
        encoder: For `head`, a ViT, SigLIP or DINOv2 checkpoint: a Hub name or a directory.
        seed: The seed of the splits and the training.
        resume: Continue an interrupted search.
        overwrite: Replace `output`, and discard an interrupted search.
        reading: How to read the dataset.

    Returns:
        The held-out metrics, the class and split sizes, and the members' settings.

    Raises:
        CutlineError: A parameter is invalid, the labels are unusable or `output` exists.
    """
    start_time, output, reading = time.monotonic(), Path(output), reading or Reading()
    _check_parameters(kind, encoder, trials, voters, seed)
    settings_type = SETTINGS_BY_KIND[kind]
    fixed = settings_type.parse_overrides(settings, f"A {kind} model")
    min_agreement = _DEFAULT_MIN_AGREEMENT if agreement is None else check_agreement(agreement)
    check_resumable_output(output, resume, overwrite)
    report_path = check_report(output)
    dataset = read_dataset(data, reading)
    samples = select_labeled_samples(dataset, label)

    with open_resumable_run(output, resume) as checkpoints, trim_cache_on_exit():
        extractor = load_default_extractor(encoder) if kind == HEAD else None
        load_data = partial(
            load_training_data, dataset, samples, label, extractor, reading.allow_private, seed
        )
        images = load_data().with_rectifier() if rectify else load_data()
        trainer = (
            HeadTrainer(images, extractor, augment, fixed, seed)
            if extractor
            else PixelTrainer(images, augment, seed)
        )

        member_settings, ranked = [settings_type().model_dump() | fixed], []
        if trials:
            from cutline.classification.search import is_v1_search, search_settings

            hashed_images = load_data(split_version=1) if is_v1_search(checkpoints) else images
            parameters = {"settings": fixed, "augment": augment, "encoder": encoder, "seed": seed}
            hashes = {
                "the dataset": hashed_images.compute_hash(),
                "the kind": kind,
                "a setting": hash_value(list(parameters.values())),
            }
            fingerprint = Fingerprint(hashes, {"the kind": {"kind": kind}, "a setting": parameters})
            ranked = search_settings(
                trainer, settings_type, fixed, trials, checkpoints, fingerprint, seed
            )
            member_settings = [fixed | trial.settings for trial in ranked[:voters]]

        members, probabilities = zip(*map(trainer.fit_member, member_settings), strict=True)
        final_members = list(map(trainer.finalize_member, members))
        ensemble = Ensemble(kind, images.classes, final_members, trainer.finalize_shared_arrays())
        fitted_rows = np.flatnonzero(images.splits != TEST)
        fitted_hashes = {images.hashed_samples[row][1] for row in fitted_rows}
        classifier = Classifier(
            ensemble,
            extractor,
            label,
            min_agreement,
            augment,
            fitted_hashes,
            rectifier=images.rectifier,
        )
        if agreement is None:
            classifier = fit_min_confidence(classifier, np.stack(probabilities), trainer.validation)

        validation_metrics, augmented_metrics = (
            (None, None)
            if trials or not len(trainer.validation.labels)
            else cross_validate(
                classifier, trainer.fit_components(member_settings[0])[1], trainer.validation
            )
        )
        class_sizes = np.bincount(images.labels[fitted_rows]).tolist()
        result = ClassifierTrainingResult(
            output,
            kind,
            dict(zip(images.classes, class_sizes, strict=True)),
            {split: int((images.splits == split).sum()) for split in SPLITS},
            member_settings,
            _evaluate_test_split(classifier, images),
            validation_metrics,
            augmented_metrics,
            images.skipped,
            time.monotonic() - start_time,
            [trial.value or 0.0 for trial in ranked],
        )
        with atomic_write_directory(output, overwrite) as directory:
            save_classifier(classifier, directory)
        points = list(enumerate(result.trial_scores, 1))[:: len(ranked) // _MAX_PLOTTED_TRIALS + 1]
        atomic_write_text(
            report_path, render_template("classifier.html", result=result, trial_points=points)
        )
    return result


def _check_parameters(kind: str, encoder: str | None, trials: int, voters: int, seed: int) -> None:
    if kind not in SETTINGS_BY_KIND:
        raise CutlineError(
            f"{format_parameter('kind')} must be {' or '.join(SETTINGS_BY_KIND)}, not '{kind}'."
        )
    for name, value, minimum in (("trials", trials, 0), ("voters", voters, 1), ("seed", seed, 0)):
        if value < minimum:
            raise CutlineError(f"{format_parameter(name)} must be at least {minimum}, not {value}.")
    if encoder and kind != HEAD:
        raise CutlineError(
            f"{format_parameter('kind', kind)} has no encoder, "
            f"so {format_parameter('encoder', encoder)} does not apply."
        )


def _evaluate_test_split(
    classifier: Classifier, data: ClassifierTrainingData
) -> ClassificationMetrics | None:
    if not len(rows := np.flatnonzero(data.splits == TEST)):
        return None
    paths = [sample.path for sample, _ in data.hashed_samples]

    def classify_cached(scans: list[int]) -> Iterator[ClassPrediction]:
        images = (load_square_image(paths[row], classifier.extractor)[0] for row in scans)
        inputs = replace(data.inputs[np.array(scans)], marks=classifier.ensemble.crop_marks(images))
        probabilities = classifier.ensemble.compute_probabilities(inputs)
        yield from decode_probabilities(classifier, probabilities)

    predictions = route_photos(
        classifier.rectifier,
        rows.tolist(),
        paths.__getitem__,
        classify_cached,
        lambda photos: (classifier.predict(paths[row]) for row in photos),
    )
    return compute_classification_metrics(
        [data.label_names[row] for row in rows], list(predictions)
    )
