"""The stages of a training run that every kind of model shares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cutline.data.dataset import TRAIN, VALIDATION, HashedSamples, SkippedSample
from cutline.data.images import DEFAULT_RESIZE
from cutline.errors import CutlineError
from cutline.features.encoded_dataset import EncodedDataset, encode_samples
from cutline.features.extractor import FeatureExtractor, load_feature_extractor
from cutline.features.similarity import Vectors
from cutline.inference.captioner_inputs import CaptionerInputs
from cutline.inference.checks.caption_checker import pool_features
from cutline.inference.generation import GenerationConfig
from cutline.inference.model import Caption
from cutline.models.config import ModelConfig
from cutline.models.model_directory import ModelDirectory
from cutline.training.callbacks import Callback
from cutline.training.checkpoint import (
    SPLIT_VERSION_LABEL,
    CheckpointManager,
    read_stored_fingerprints,
)
from cutline.training.config import Recipe
from cutline.training.distributed import ProcessGroup
from cutline.training.results import History, SelfCriticalResult
from cutline.training.time_estimate import EstimateLogger
from cutline.training.training_data import TrainingData
from cutline.training.training_module import DatasetSplit
from cutline.utils.devices import DeviceConfig
from cutline.utils.hashing import hash_value
from cutline.utils.progress import logger
from cutline.utils.resume import Fingerprint

type EncodeFunction = Callable[[HashedSamples], tuple[EncodedDataset, list[SkippedSample]]]

_MAX_REFIT_IMAGES = 800  # with more, the validation images add too little to train twice for


@dataclass(frozen=True)
class FitSummary:
    """What `Trainer.fit` measured. A model without gradients leaves the defaults."""

    history: History = field(default_factory=list)
    best_epoch: int = 0
    validation_loss: float | None = None
    shuffled_loss: float | None = None
    self_critical: SelfCriticalResult | None = None
    looping_fraction: float | None = None
    """The fraction of validation captions that repeat themselves if decoding allows it."""


class Trainer(ABC):
    """One training run. Call `split_data`, `encode_data`, `create_model` and `fit`, in order."""

    # Set by `encode_data`:
    train_split: DatasetSplit
    validation_split: DatasetSplit

    def __init__(
        self,
        recipe: Recipe,
        data: TrainingData,
        processes: ProcessGroup,
        parent: ModelDirectory | None = None,
    ) -> None:
        """Check `recipe` and fetch its pretrained parts, so that a wrong name fails early."""
        self.recipe, self.data, self.processes, self.parent = recipe, data, processes, parent
        encoder = recipe.encoder
        self.extractor = (
            FeatureExtractor.from_model(parent).ensure_onnx_graph()
            if parent and parent.config.kind == "compact"
            else load_feature_extractor(encoder.name, encoder.size, encoder.grid, encoder.merges)
        )
        """It finds near-duplicates and nearest images. An adapter has another for its inputs."""
        self.device_config = DeviceConfig.resolve(processes.device, encoder.precision)
        self.log_estimate = EstimateLogger()
        self._features: EncodedDataset | None = None

    @abstractmethod
    def estimate_seconds(self) -> float:
        """Estimate the duration of the run in one process, apart from `extractor`'s work."""

    @abstractmethod
    def create_model(self) -> None:
        """Create the untrained model, or load the parent."""

    @abstractmethod
    def fit(
        self, checkpoints: CheckpointManager | None = None, callbacks: Sequence[Callback] = ()
    ) -> None:
        """Train on `train_split`, and choose the settings on `validation_split`."""

    @abstractmethod
    def summarize_fit(self) -> FitSummary: ...

    @abstractmethod
    def caption_validation_images(self, config: GenerationConfig) -> list[Caption]:
        """Caption the first images of `validation_split`: as many as a quick check allows."""

    @abstractmethod
    def refit(self, checkpoints: CheckpointManager | None, callbacks: Sequence[Callback]) -> None:
        """Train again from the start, on both splits, with the settings that `fit` chose."""

    @abstractmethod
    def write_model_files(self, directory: Path) -> ModelConfig:
        """Write the files that are particular to this kind of model."""

    def select_decoding(self, captions: Sequence[Caption]) -> Sequence[Caption]:
        """Replace the search that gave the validation `captions`, if another's are better."""
        return captions

    @property
    def uses_ocr(self) -> bool:
        return self.recipe.text.read == "always"

    @property
    def will_refit(self) -> bool:
        recipe = self.recipe
        if recipe.model.refit != "auto" or recipe.self_critical.epochs:
            return recipe.model.refit == "always"
        is_small = len(self.data.expected_train_captions) <= _MAX_REFIT_IMAGES
        return is_small and self.data.has_test_split

    def compute_model_hashes(self) -> dict[str, str]:
        """Return the resume fingerprint's hashes of the pretrained parts, by stored label."""
        encoder_key = self.extractor.get_cache_key(self.device_config.precision)
        return {"the encoder or its precision": encoder_key}

    def open_checkpoints(self, directory: Path, resume: bool) -> CheckpointManager:
        """Return the run's checkpoints. With `resume`, their fingerprint must match this run's.

        A run that began under split version 1 keeps it, as its weights and tokenizer depend on it.
        It also keeps the resize filter that every encoder had then.
        """
        recipe_values = self.recipe.dump_for_fingerprint()
        hashes = self.data.compute_input_hashes(self.parent)
        hashes["the recipe"] = hash_value(recipe_values)
        stored_fingerprints = read_stored_fingerprints(directory) if resume else []
        if any(SPLIT_VERSION_LABEL not in stored for stored in stored_fingerprints):
            self.data = replace(self.data, split_version=1)
            config = replace(self.extractor.config, resize=DEFAULT_RESIZE)
            self.extractor = replace(self.extractor, config=config)
        else:
            hashes[SPLIT_VERSION_LABEL] = str(self.data.split_version)
        hashes |= self.compute_model_hashes()
        fingerprint = Fingerprint(hashes, {"the recipe": recipe_values})
        for stored in stored_fingerprints:
            fingerprint.check(stored)
        return CheckpointManager(directory, fingerprint)

    def log_run_summary(self) -> None:
        """Log the size of the run now, and its estimated duration once encoding is under way."""
        world_size, device = self.processes.world_size, self.processes.device
        self.log_estimate = EstimateLogger(self.estimate_seconds() / world_size, self.uses_ocr)
        suffix = f", in {world_size} processes" if world_size > 1 else ""
        logger.info("%s images, on %s%s.", f"{len(self.data.samples):,}", device, suffix)

    def split_data(self) -> None:
        """Drop leaked and unreadable images, then assign the splits that the dataset lacks.

        Grouping near-duplicates needs the frozen encoder's features, which `encode_data` reuses.
        """
        if self.data.split_version > 1:
            self.data = self.data.exclude_leaks()
        self._features = encoded = self._encode_images(self._encode_frozen)
        if ratios := self.data.split_ratios:
            self.data = self.data.assign_splits(
                encoded, ratios, self.recipe.training.seed, self.parent
            )
            samples = [sample for sample, _ in self.data.samples[: len(encoded.samples)]]
            self._features = replace(encoded, samples=samples)

    def encode_data(self) -> None:
        """Compute or look up the model inputs of the train and validation splits."""
        encoded = self.compute_image_inputs()
        train, validation = (self._find_indices(encoded, name) for name in (TRAIN, VALIDATION))
        encoded, train_count = encoded.select(train + validation), len(train)
        self.both_splits = DatasetSplit(encoded.samples, self.create_inputs(encoded, train_count))
        self.train_split = self.both_splits.select(range(train_count))
        self.validation_split = self.both_splits.select(range(train_count, len(encoded.samples)))

    def compute_image_inputs(self) -> EncodedDataset:
        """Return one array for each fitted sample. Overrides call `_encode_images`."""
        return self._get_frozen_features()

    def create_inputs(self, encoded: EncodedDataset, train_count: int) -> CaptionerInputs:
        """`encoded` has the `train_count` training samples, and then the validation samples."""
        rows = [sample.columns for sample in encoded.samples]
        return CaptionerInputs(encoded.features, None, rows, self.data.input_columns)

    def embed_images(self, split: DatasetSplit) -> Vectors | None:
        """Return the embeddings that the saved model's checks will get, if it has an encoder."""
        return pool_features(split.inputs.features, self.extractor.config)

    def get_frozen_features(self, split: str) -> EncodedDataset:
        """Return `extractor`'s features of `split`, in the order of its `DatasetSplit`."""
        encoded, hashes = self._get_frozen_features(), {pair[1] for pair in self.data.samples}
        indices = self._find_indices(encoded, split)
        return encoded.select([index for index in indices if encoded.hashes[index] in hashes])

    def _get_frozen_features(self) -> EncodedDataset:
        self._features = self._features or self._encode_images(self._encode_frozen)
        return self._features

    def _encode_frozen(self, samples: HashedSamples) -> tuple[EncodedDataset, list[SkippedSample]]:
        return encode_samples(samples, self.extractor, self.device_config, self.log_estimate)

    def _encode_images(self, encode: EncodeFunction) -> EncodedDataset:
        """Encode the fitted samples, and drop the unreadable ones from `data`."""
        encoded, skipped = self.processes.fill_cache_and_read(encode, self.data.fitted_samples)
        self.data = self.data.replace_fitted_samples(encoded.hashed_samples, skipped)
        return encoded

    def _find_indices(self, encoded: EncodedDataset, split: str) -> list[int]:
        indices = [index for index, sample in enumerate(encoded.samples) if sample.split == split]
        if not indices:
            raise CutlineError(
                f"{self.data.dataset.source} leaves no readable, distinct image for the {split} "
                "split. Add images, or give the splits in a 'split' column."
            )
        return indices
