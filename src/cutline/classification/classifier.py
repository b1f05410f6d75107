"""A trained classifier: loading it, running it on images and saving it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from cutline.classification.ensemble import HEAD, Ensemble, Member, count_votes
from cutline.classification.inputs import (
    ENCODER_DEVICE,
    ClassifierInputs,
    get_image_size,
    load_square_image,
    resize_pixels,
)
from cutline.classification.labels import UNSURE, read_labels, select_test_samples
from cutline.data.dataset import Dataset, Reading, Sample, StrPath
from cutline.data.image_hashing import log_skipped_samples
from cutline.data.images import ImageSource, is_single_image, list_images
from cutline.errors import CutlineError, PictureError
from cutline.features.extractor import EncoderBackend, FeatureExtractor
from cutline.features.rectification.rectifier import Rectifier, rectify_source
from cutline.models.array_model import CLASSIFIER, ArrayModel
from cutline.models.config import THUMBNAIL_SIZE
from cutline.utils.parallel import catch_image_errors, map_valid_rows, parallel_map_batches
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger
from cutline.utils.serialization import Key, serialize


@dataclass(frozen=True)
class ClassPrediction:
    """A classifier's prediction for one image."""

    label: str
    """A class, or "unsure" if the confidence or the agreement is too low."""
    confidence: float
    """The members' mean calibrated probability for `top_class`."""
    agreement: float
    """The fraction of the members that voted for `top_class`."""
    top_class: Annotated[str, Key("likeliest")]
    """The class with the most votes, even if `label` is "unsure"."""


@dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """An image classifier from `load`. It is safe to share between threads."""

    ensemble: Ensemble
    extractor: FeatureExtractor | None
    column: str
    """The label column that it was trained on."""
    min_agreement: float
    """Below this fraction of the votes the label is "unsure"."""
    is_augmented: bool
    """Whether it was trained on augmented views."""
    training_hashes: set[str]
    """The content hashes of its training and validation images."""
    min_confidence: float = 0.0
    """Below this confidence the label is "unsure"."""
    rectifier: Rectifier | None = None

    @property
    def classes(self) -> list[str]:
        """The class names, sorted."""
        return self.ensemble.classes

    def predict(self, pictures: ImageSource | Iterable[ImageSource]) -> Any:
        """Classify one image or several.

        Args:
            pictures: An image in any form that `load_picture` accepts, or an iterable of them.

        Returns:
            A `ClassPrediction` for one image, or a list of them for an iterable.

        Raises:
            PictureError: An image cannot be read.
        """
        images = list_images(pictures)
        results = list(self.stream_predictions(images, len(images)))
        for result in results:
            if isinstance(result, PictureError):
                raise result
        return results[0] if is_single_image(pictures) else results

    def stream_predictions(
        self, images: Iterable[ImageSource], count: int
    ) -> Iterator[ClassPrediction | PictureError]:
        """Classify images lazily, in parallel batches.

        Args:
            images: Paths, encoded bytes or Pillow images.
            count: The number of images, which sets the batch size.

        Returns:
            For each image in order, its prediction or the error that reading it raised.
        """
        backend = self._backend

        @catch_image_errors
        def load_image(source: ImageSource) -> tuple[np.ndarray, float]:
            source = rectify_source(source, self.rectifier, get_image_size(self.extractor))
            return load_square_image(source, self.extractor)

        def classify_loaded(
            loaded: list[tuple[np.ndarray, float]], thread_count: int
        ) -> list[ClassPrediction]:
            pixels, aspect_ratios = map(np.array, zip(*loaded, strict=True))
            tokens = list(backend.encode(pixels, thread_count)) if backend else ()
            thumbnails = np.stack(list(map(resize_pixels, pixels)))
            marks = self.ensemble.crop_marks(pixels)
            inputs = ClassifierInputs(thumbnails, aspect_ratios, tokens, marks)
            return decode_probabilities(self, self.ensemble.compute_probabilities(inputs))

        return parallel_map_batches(
            images,
            count,
            lambda batch, thread_count: map_valid_rows(
                list(map(load_image, batch)), lambda loaded: classify_loaded(loaded, thread_count)
            ),
        )

    def select_held_out(
        self, dataset: Dataset, split: str | None, reading: Reading
    ) -> list[tuple[Sample, str, str]]:
        """Select the images that the classifier was not trained on and whose class it knows.

        Args:
            dataset: A dataset with the label column.
            split: The split to use. None is the test split, or all of a dataset without splits.
            reading: How to read the images.

        Returns:
            (sample, content hash, ground-truth label spelled as in `classes`), sorted by hash.

        Raises:
            CutlineError: The split does not exist, or it has no such image.
        """
        get_label = create_label_lookup(self, dataset, None)
        hashed_samples, skipped, warnings = select_test_samples(
            dataset,
            split,
            lambda sample: get_label(sample) in self.classes,
            self.training_hashes,
            reading,
        )
        log_skipped_samples(skipped)
        for warning in warnings:
            logger.warning("%s", warning)
        return [
            (sample, content_hash, get_label(sample)) for sample, content_hash in hashed_samples
        ]

    @functools.cached_property
    def _backend(self) -> EncoderBackend | None:
        return self.extractor.load_backend(ENCODER_DEVICE) if self.extractor else None


def load(model: StrPath | Classifier, *, agreement: float | None = None) -> Classifier:
    """Load a classifier. It runs on the CPU, without torch.

    Args:
        model: A directory that `train` wrote, or a loaded classifier.
        agreement: Predict "unsure" only below this fraction of the votes, and disable the stored
            confidence threshold.

    Returns:
        The classifier.

    Raises:
        CutlineError: The model is missing or damaged, or `agreement` is not from 0 to 1.
    """
    classifier = model if isinstance(model, Classifier) else _read_classifier(Path(model))
    if agreement is None:
        return classifier
    return replace(classifier, min_agreement=check_agreement(agreement), min_confidence=0.0)


def check_agreement(agreement: float) -> float:
    if not 0 <= agreement <= 1:
        raise CutlineError(
            f"{format_parameter('agreement')} must be a fraction from 0 to 1, not {agreement:g}."
        )
    return agreement


def decode_probabilities(
    classifier: Classifier, probabilities: np.ndarray
) -> list[ClassPrediction]:
    """Vote on [members, images, classes], and apply the classifier's thresholds for "unsure"."""
    votes = count_votes(probabilities)
    return [
        ClassPrediction(
            classifier.classes[index]
            if agreement >= classifier.min_agreement and confidence >= classifier.min_confidence
            else UNSURE,
            round(confidence, 4),
            round(agreement, 4),
            classifier.classes[index],
        )
        for index, confidence, agreement in zip(
            votes.labels, votes.confidences.tolist(), votes.agreements.tolist(), strict=True
        )
    ]


def create_label_lookup(
    classifier: Classifier, dataset: Dataset, column: str | None
) -> Callable[[Sample], str]:
    """Return a function from a sample of `dataset` to its label, in the classifier's spelling."""
    column = column or ("label" if dataset.columns == ["label"] else classifier.column)
    labels = read_labels(dataset, column, dataset.items, classifier.classes)
    labels_by_id = dict(zip(map(id, dataset.items), labels, strict=True))
    return lambda sample: labels_by_id[id(sample)]


def save_classifier(classifier: Classifier, directory: Path) -> None:
    ensemble, extractor = classifier.ensemble, classifier.extractor
    config = {
        "kind": ensemble.kind,
        "column": classifier.column,
        "classes": ensemble.classes,
        "agreement": classifier.min_agreement,
        "min_confidence": classifier.min_confidence,
        "practised": classifier.is_augmented,
        "members": [member.settings for member in ensemble.members],
        "encoder": serialize(extractor.config) if extractor else None,
        "has_rectifier": bool(classifier.rectifier),
    }
    arrays = ensemble.shared_arrays | {
        f"{index}/{name}": array
        for index, member in enumerate(ensemble.members)
        for name, array in member.arrays.items()
    }
    hashes = np.frombuffer("".join(sorted(classifier.training_hashes)).encode(), np.uint8)
    ArrayModel(directory, config, arrays | {"learned": hashes}).write(CLASSIFIER)
    if extractor:
        extractor.copy_graph_to(directory)
    if classifier.rectifier:
        classifier.rectifier.save(directory)


def _read_classifier(directory: Path) -> Classifier:
    stored = ArrayModel.open(directory, CLASSIFIER)
    with stored.report_corruption():
        config, arrays = stored.config, dict(stored.arrays)
        hashes = set(map(bytes.decode, arrays.pop("learned").view("S32")))
        members = [Member(settings, {}) for settings in config["members"]]
        for key in [key for key in arrays if "/" in key]:
            index, name = key.split("/")
            members[int(index)].arrays[name] = arrays.pop(key)
        ensemble = Ensemble(config["kind"], config["classes"], members, arrays)
        extractor = FeatureExtractor.from_array_model(stored) if ensemble.kind == HEAD else None
        # One blank image verifies that the arrays and the config are consistent.
        blank = ClassifierInputs(
            pixels := np.zeros((1, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), np.uint8),
            np.ones(1),
            [np.zeros(extractor.config.feature_shape)] if extractor else [],
            ensemble.crop_marks(pixels),
        )
        if ensemble.compute_probabilities(blank).shape[2] != len(ensemble.classes):
            raise ValueError("the number of classes does not match the weights")
        return Classifier(
            ensemble,
            extractor,
            config["column"],
            config["agreement"],
            config["practised"],
            hashes,
            float(config.get("min_confidence", 0)),
            Rectifier.load(directory) if config.get("has_rectifier") else None,
        )
