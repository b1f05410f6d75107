"""The `Model` that runs an image encoder, and then a captioner on its features."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from cutline.data.images import ImageSource, load_square_pixels
from cutline.errors import PictureError
from cutline.features.extractor import EncoderBackend
from cutline.features.rectification.rectifier import Rectifier, rectify_source
from cutline.inference.captioner_inputs import CaptionerInputs
from cutline.inference.generation import (
    GenerationConfig,
)
from cutline.inference.model import Caption, CaptionInput, Model, split_input
from cutline.ocr.result import OcrResult
from cutline.utils.device_batches import (
    AdaptiveBatchSize,
    BatchMerger,
    DeviceBackend,
    map_device_batches,
)
from cutline.utils.parallel import catch_image_errors, count_cpu_cores, map_valid_rows, parallel_map
from cutline.utils.process_pool import map_image_files

type _PreprocessedRow = tuple[NDArray[np.uint8], OcrResult | None, Mapping[str, str]]

_MIN_OCR_ITEM_SIZE = 960


class FeatureCaptioner(Protocol):
    def generate_captions(
        self, inputs: CaptionerInputs, config: GenerationConfig, thread_count: int
    ) -> list[Caption]:
        """Caption images from their features. Thread-safe."""


@dataclass(eq=False, repr=False, kw_only=True)
class FeatureModel(Model):
    encoder: EncoderBackend
    image_size: int
    resize: str
    captioner: FeatureCaptioner
    run_ocr: Callable[[ImageSource, int], OcrResult] | None = None
    """Takes an image and a thread count."""
    rectifier: Rectifier | None = None
    _merger: BatchMerger[GenerationConfig, _PreprocessedRow, Caption] = field(
        default_factory=BatchMerger, init=False
    )
    _batch_size: AdaptiveBatchSize = field(default_factory=AdaptiveBatchSize, init=False)

    def stream_captions(
        self,
        images: Iterable[CaptionInput[ImageSource]],
        image_count: int,
        config: GenerationConfig,
    ) -> Iterator[Caption | PictureError]:
        if not isinstance(self.encoder, DeviceBackend):
            return super().stream_captions(images, image_count, config)
        return map_device_batches(
            self._stream_rows(images, image_count),
            lambda rows: self._caption_rows(rows, config, 1),
            self.encoder.device_batch_size,
        )

    def caption_batch(
        self,
        images: Sequence[CaptionInput[ImageSource]],
        config: GenerationConfig,
        thread_count: int,
    ) -> list[Caption | PictureError]:
        preprocess = functools.partial(self._preprocess_image, thread_count=thread_count)
        process = functools.partial(self._caption_rows, config=config, thread_count=thread_count)
        return map_valid_rows(
            list(map(catch_image_errors(preprocess), images)),
            # A server calls this from many threads, with a few images each.
            (lambda rows: self._merger.process_rows(config, rows, process))
            if isinstance(self.encoder, DeviceBackend)
            else process,
        )

    def _stream_rows(
        self, images: Iterable[CaptionInput[ImageSource]], image_count: int
    ) -> Iterator[_PreprocessedRow | PictureError]:
        if self.run_ocr:
            thread_count = max(1, count_cpu_cores() // max(1, image_count))
            preprocess = functools.partial(self._preprocess_image, thread_count=thread_count)
            return parallel_map(catch_image_errors(preprocess), images)
        pairs, lagging_pairs = itertools.tee(map(split_input, images))
        load_pixels = functools.partial(
            _load_pixels, rectifier=self.rectifier, size=self.image_size, resize=self.resize
        )
        results = map_image_files(load_pixels, (image for image, _ in pairs), image_count)
        return (
            pixels if isinstance(pixels, PictureError) else (pixels, None, columns)
            for pixels, (_, columns) in zip(results, lagging_pairs, strict=True)
        )

    def _preprocess_image(
        self, value: CaptionInput[ImageSource], thread_count: int
    ) -> _PreprocessedRow:
        image, columns = split_input(value)
        min_size = _MIN_OCR_ITEM_SIZE if self.run_ocr else self.image_size
        image = rectify_source(image, self.rectifier, min_size)
        pixels = load_square_pixels(image, self.image_size, self.resize)
        return pixels, self.run_ocr(image, thread_count) if self.run_ocr else None, columns

    def _caption_rows(
        self, rows: list[_PreprocessedRow], config: GenerationConfig, thread_count: int
    ) -> list[Caption]:
        pixels, ocr_results, columns = zip(*rows, strict=True)
        features = self.encoder.encode(np.stack(pixels), thread_count)
        inputs = CaptionerInputs.from_rows(list(features), ocr_results, columns)
        return self._batch_size.map(
            lambda indices: self.captioner.generate_captions(
                inputs.select(indices), config, thread_count
            ),
            range(len(inputs)),
        )


def _load_pixels(
    image: ImageSource, rectifier: Rectifier | None, size: int, resize: str
) -> NDArray[np.uint8]:
    return load_square_pixels(rectify_source(image, rectifier, size), size, resize)
