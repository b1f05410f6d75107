"""Selects the captions of the most similar images, as few-shot examples of a collection's style."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from cutline.data.dataset import Reading, Sample
from cutline.data.image_hashing import hash_images, log_skipped_samples
from cutline.data.images import ImageSource, hash_image_file
from cutline.data.in_memory import DataSource
from cutline.data.loading import read_dataset
from cutline.errors import CutlineError
from cutline.features.cache import load_encoder_pixels
from cutline.features.encoded_dataset import encode_samples
from cutline.features.extractor import load_default_extractor
from cutline.features.similarity import normalize_vectors
from cutline.inference.jobs.inputs import collect_samples
from cutline.utils.cache_directory import trim_cache_on_exit
from cutline.utils.devices import DeviceConfig
from cutline.utils.hashing import hash_value
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger

MAX_EXAMPLES = 100


class StyleExamples:
    """Captioned images, indexed by the default encoder's pooled features. Thread-safe."""

    def __init__(
        self,
        samples: Sequence[Sample],
        example_count: int,
        device_config: DeviceConfig,
        allow_private: bool,
    ) -> None:
        hashed_samples, skipped = hash_images(samples, allow_private)
        self._example_count, self._encoder = example_count, None
        if len(hashed_samples) > example_count:  # otherwise there is nothing to rank
            extractor = load_default_extractor()
            with trim_cache_on_exit():
                dataset, unreadable = encode_samples(hashed_samples, extractor, device_config)
            if hashed_samples := dataset.hashed_samples:
                self._vectors = normalize_vectors(dataset.features.stack_pooled_tokens())
                self._encoder = extractor.load_backend(device_config)
                self._encoder_config = extractor.config
            skipped += unreadable
        log_skipped_samples(skipped)
        self._hashes = [content_hash for _, content_hash in hashed_samples]
        self._captions = [" ".join(sample.captions[0].split()) for sample, _ in hashed_samples]
        self.fingerprint = hash_value([example_count, self._hashes, self._captions])

    @classmethod
    def from_sources(
        cls,
        inputs: Sequence[DataSource],
        examples: DataSource | None,
        held_out: Iterable[Sample],
        example_count: int,
        device_config: DeviceConfig,
        reading: Reading,
    ) -> Self:
        """Index the captioned images of `examples`, or else of `inputs`, except `held_out`."""
        if not 0 <= example_count <= MAX_EXAMPLES:
            raise CutlineError(
                f"{format_parameter('num_examples')} must be from 0 to {MAX_EXAMPLES}, "
                f"not {example_count}."
            )
        samples: Sequence[Sample] = ()
        if example_count and examples is not None:
            samples = read_dataset(examples, reading).items
        elif example_count:
            samples, _ = collect_samples(inputs, None, reading, None, with_columns=True)
        held_out_paths = {sample.path.absolute() for sample in held_out}
        samples = [
            sample
            for sample in samples
            if sample.captions and sample.path.absolute() not in held_out_paths
        ]
        index = cls(samples, example_count, device_config, reading.allow_private)
        if index._captions:
            logger.info("Taking examples from %s captioned images.", f"{len(index._captions):,}")
        elif example_count and examples is not None:
            raise CutlineError(
                f"{format_parameter('examples')} has no readable image with a caption, other than "
                "those to be captioned."
            )
        return index

    def select_captions(self, image: ImageSource) -> list[str]:
        """Return distinct captions, nearest first. A file's own caption is never an example."""
        content_hash = hash_image_file(Path(image)) if isinstance(image, str | os.PathLike) else ""
        captions: dict[str, None] = {}
        for index in self._rank_examples(image):
            if len(captions) == self._example_count:
                break
            if self._hashes[index] != content_hash:
                captions[self._captions[index]] = None
        return list(captions)

    def _rank_examples(self, image: ImageSource) -> Sequence[int]:
        if self._encoder is None:
            return range(len(self._captions))
        features = self._encoder.encode(load_encoder_pixels(image, self._encoder_config)[None], 1)
        similarities = self._vectors @ features[0, 0].astype(np.float32)
        return list(np.argsort(-similarities, kind="stable").tolist())
