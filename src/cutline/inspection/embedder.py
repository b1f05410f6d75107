"""Pooled image embeddings from a pretrained encoder or a trained model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from cutline.data.dataset import HashedSamples, Reading, Sample, SkippedSample, StrPath
from cutline.data.image_hashing import hash_images
from cutline.errors import CutlineError, PictureError
from cutline.features.cache import encode_images
from cutline.features.embedding_types import (
    ENCODER_TYPES,
    PROJECTOR_TYPES,
    parse_embedding_type,
    pool_tokens,
)
from cutline.features.encoded_dataset import EncodedDataset, encode_samples
from cutline.features.extractor import (
    EncoderBackend,
    FeatureExtractor,
    get_public_name,
    load_default_extractor,
)
from cutline.features.similarity import Vectors
from cutline.inference.checkpoints import open_model_directory
from cutline.models.model_directory import CAPTIONER_WEIGHTS, CONFIG_FILE, ModelDirectory
from cutline.utils.devices import DeviceConfig
from cutline.utils.hashing import hash_file_metadata, hash_value
from cutline.utils.hub import is_hub_model_id, resolve_checkpoint_directory
from cutline.utils.parallel import map_valid_rows
from cutline.utils.parsing import parse_json

if TYPE_CHECKING:
    from cutline.models.captioner import Captioner
    from cutline.ocr.reader import OcrReader

_BATCH_SIZE = 128


@dataclass(frozen=True)
class Embedder:
    name: str
    extractor: FeatureExtractor
    model: ModelDirectory | None
    """None for a pretrained encoder."""
    device_config: DeviceConfig

    @classmethod
    def load(cls, name: StrPath | None, device: str) -> Self:
        """Load a trained model or a pretrained encoder. None selects the default encoder."""
        device_config = DeviceConfig.resolve(device)
        if name is None or _is_encoder_checkpoint(str(name)):
            extractor = load_default_extractor(None if name is None else str(name))
            return cls(extractor.config.name, extractor, None, device_config)
        model = open_model_directory(name)
        if not model.config.has_onnx_graphs:
            device_config = DeviceConfig.resolve(device, "float")
        return cls(
            get_public_name(str(name)), FeatureExtractor.from_model(model), model, device_config
        )

    @property
    def has_projector(self) -> bool:
        return bool(self.model and self.model.config.kind == "compact")

    @property
    def embedding_types(self) -> Sequence[str]:
        return ENCODER_TYPES + PROJECTOR_TYPES if self.has_projector else ENCODER_TYPES

    @cached_property
    def captioner(self) -> "Captioner":
        from cutline.models.weights import load_captioner

        assert self.model is not None
        return load_captioner(
            self.model.config.captioner, self.model.get_file(CAPTIONER_WEIGHTS)
        ).to(self.device_config.device)

    @cached_property
    def ocr_reader(self) -> "OcrReader | None":
        if not (self.model and self.model.config.ocr_image_size):
            return None
        from cutline.ocr.reader import OcrReader

        return OcrReader.from_model(self.model, self.device_config.device)

    @cached_property
    def _backend(self) -> EncoderBackend:
        return self.extractor.load_backend(self.device_config)

    def compute_fingerprint(self) -> str:
        weights_paths = [self.model.get_file(CAPTIONER_WEIGHTS)] if self.model else []
        return hash_value(
            [
                self.extractor.get_cache_key(self.device_config.precision),
                hash_file_metadata(weights_paths),
            ]
        )

    def resolve_embedding_type(self, embedding: str | None) -> str:
        """The default is a compact model's mean projector token, or else the summary token."""
        if embedding is None:
            return "bridge-mean" if self.has_projector else "summary"
        return parse_embedding_type(embedding, self.embedding_types, self.name)

    def encode_readable(
        self, samples: Sequence[Sample], reading: Reading
    ) -> tuple[EncodedDataset, list[SkippedSample]]:
        """Return the cached encoder features of the readable images, and the other samples."""
        hashed_samples, unreadable = hash_images(samples, reading.allow_private)
        encoded, undecodable = encode_samples(hashed_samples, self.extractor, self.device_config)
        return encoded, unreadable + undecodable

    def encode_all(self, hashed_samples: HashedSamples) -> EncodedDataset:
        """Return cached encoder features. Raises CutlineError if any image is unreadable."""
        encoded, skipped = encode_samples(hashed_samples, self.extractor, self.device_config)
        if skipped:
            raise CutlineError(f"{skipped[0]}.")
        return encoded

    def embed_dataset(self, encoded: EncodedDataset, embedding_type: str) -> Vectors:
        """Return [images, width] embeddings of cached features."""
        batches = [
            pool_tokens(tokens, embedding_type)
            for tokens in self.iterate_tokens(encoded, embedding_type in PROJECTOR_TYPES)
        ]
        return np.concatenate(batches) if batches else np.zeros((0, 1), np.float32)

    def embed_files(self, paths: list[Path], embedding_type: str) -> list[Vectors | PictureError]:
        """Embed one batch without the cache, which would fill a Ray worker's disk."""
        project = embedding_type in PROJECTOR_TYPES
        reader = self.ocr_reader if project else None
        features = encode_images(paths, self._backend, self.extractor.config)

        def embed_rows(batch: list[tuple[Path, NDArray[Any]]]) -> list[Vectors]:
            thumbnails = [reader.load_thumbnail(path) for path, _ in batch if reader]
            tokens = self._compute_tokens([row for _, row in batch], thumbnails, project)
            return list(pool_tokens(tokens, embedding_type))

        rows = [
            row if isinstance(row, PictureError) else (path, row)
            for path, row in zip(paths, features, strict=True)
        ]
        return map_valid_rows(rows, embed_rows)

    def iterate_tokens(self, encoded: EncodedDataset, project: bool) -> Iterator[NDArray[Any]]:
        """Yield [batch, tokens, width] encoder outputs, or projector outputs if `project`."""
        thumbnails = self._load_cached_thumbnails(encoded) if project else []
        for start in range(0, len(encoded.samples), _BATCH_SIZE):
            batch = slice(start, start + _BATCH_SIZE)
            yield self._compute_tokens(encoded.features.rows[batch], thumbnails[batch], project)

    def _compute_tokens(
        self, features: Sequence[NDArray[Any]], thumbnails: Sequence[NDArray[Any]], project: bool
    ) -> NDArray[Any]:
        """`thumbnails` is empty except for the projector of an OCR model."""
        inputs = [np.stack(rows) for rows in (features, thumbnails) if rows]
        if self.extractor.config.connector_size:  # a vision tower, which has no summary token
            return np.concatenate([inputs[0].mean(1, np.float32, keepdims=True), inputs[0]], 1)
        if not project:
            return inputs[0]
        from cutline.utils.torch_devices import copy_to_device

        tensors = copy_to_device(inputs, self.device_config.device)
        return self.captioner.project_images(*tensors).cpu().numpy()

    def _load_cached_thumbnails(self, encoded: EncodedDataset) -> list[NDArray[np.uint8]]:
        if self.ocr_reader is None:
            return []
        paths = {content_hash: sample.path for sample, content_hash in encoded.hashed_samples}
        cached, thumbnails = self.ocr_reader.get_cached_thumbnails(paths), []
        for content_hash in encoded.hashes:
            if isinstance(thumbnail := cached[content_hash], PictureError):
                raise thumbnail  # the file changed after it was encoded
            thumbnails.append(thumbnail)
        return thumbnails


def _is_encoder_checkpoint(name: str) -> bool:
    path = Path(name).expanduser()
    if is_hub_model_id(path):
        path = resolve_checkpoint_directory(name, ["config.json"])
    if (path / CONFIG_FILE).exists() or not (path / "config.json").is_file():
        return False
    try:
        return "decoder" not in parse_json((path / "config.json").read_bytes())
    except (ValueError, TypeError):
        return False  # open_model_directory reports the malformed file
