"""Filling of the feature cache, so that each row is computed at most once."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutline.data.images import ImageSource, load_square_pixels
from cutline.errors import CutlineError, PictureError
from cutline.features.extractor import FEATURES_VERSION, EncoderBackend, FeatureExtractor
from cutline.features.store import FeatureStore
from cutline.models.config import EncoderConfig
from cutline.utils.device_batches import DeviceBackend, map_device_batches
from cutline.utils.devices import DeviceConfig
from cutline.utils.hashing import hash_value
from cutline.utils.parallel import (
    catch_image_errors,
    map_valid_rows,
    parallel_map,
    parallel_map_batches,
)
from cutline.utils.process_pool import map_image_files
from cutline.utils.progress import create_progress_bar

type RowOrError = NDArray[Any] | PictureError
type EstimateCallback = Callable[[float], None]

_MIN_ESTIMATE_SECONDS = 3.0
_ESTIMATE_INTERVAL_ROWS = 32


def get_or_compute_rows[T](
    store: FeatureStore,
    sources: Mapping[str, T],
    compute_rows: Callable[[list[T]], Iterator[RowOrError]],
    label: str,
    on_estimate: EstimateCallback = lambda seconds: None,
    cached_rows: Mapping[str, NDArray[Any]] | None = None,
    unit: str = "image",
) -> dict[str, RowOrError]:
    """Return the row for each key of `sources`, computing those that `store` lacks.

    `compute_rows` yields a row or an error for each missing source, in order. `on_estimate` is
    called once, early, with the remaining seconds. `cached_rows` replaces the lookup in `store`,
    for a caller that accepts only some stored rows. `label` and `unit` name the progress bar.
    """
    rows: dict[str, RowOrError] = dict(
        store.find_rows(sources) if cached_rows is None else cached_rows
    )
    has_estimate = False
    if missing_keys := [key for key in sources if key not in rows]:
        results = compute_rows([sources[key] for key in missing_keys])
        start_time = time.monotonic()
        with create_progress_bar(label, len(missing_keys), unit) as progress_bar:
            for row_count, (key, result) in enumerate(zip(missing_keys, results, strict=True), 1):
                if isinstance(result, PictureError):
                    rows[key] = result
                else:
                    store.add_row(key, result)
                progress_bar.update()
                elapsed = time.monotonic() - start_time
                if (
                    not has_estimate
                    and elapsed > _MIN_ESTIMATE_SECONDS
                    and row_count % _ESTIMATE_INTERVAL_ROWS == 0
                ):
                    on_estimate(elapsed / row_count * (len(missing_keys) - row_count))
                    has_estimate = True
        rows |= store.find_rows(missing_keys)
    if not has_estimate:
        on_estimate(0)
    if len(rows) < len(sources):
        raise CutlineError(
            "The cache was cleared while it was being filled. Run the command again."
        )
    return rows


def get_or_compute_image_rows(
    store: FeatureStore,
    paths: Mapping[str, Path],
    compute_row: Callable[[Path], NDArray[Any]],
    label: str,
    on_estimate: EstimateCallback = lambda seconds: None,
    cached_rows: Mapping[str, NDArray[Any]] | None = None,
) -> dict[str, RowOrError]:
    """Call `get_or_compute_rows` with `compute_row` run on threads, one image at a time."""
    compute_rows = functools.partial(parallel_map, catch_image_errors(compute_row))
    return get_or_compute_rows(store, paths, compute_rows, label, on_estimate, cached_rows)


def get_cached_features(
    paths: Mapping[str, Path],
    extractor: FeatureExtractor,
    device_config: DeviceConfig,
    on_estimate: EstimateCallback = lambda seconds: None,
) -> dict[str, NDArray[np.float16] | PictureError]:
    """Return each image's [tokens, channels] features, or its load error, by content hash."""
    return get_or_compute_rows(
        FeatureStore(
            extractor.get_cache_key(device_config.precision), extractor.config.feature_shape
        ),
        paths,
        lambda missing_paths: encode_images(
            missing_paths, extractor.load_backend(device_config), extractor.config
        ),
        "Encoding",
        on_estimate,
    )


def encode_images(
    paths: Sequence[Path], backend: EncoderBackend, config: EncoderConfig
) -> Iterator[RowOrError]:
    """Load and encode `paths` in batches on threads, in order, bypassing the cache."""
    if isinstance(backend, DeviceBackend):
        return map_device_batches(
            stream_encoder_pixels(paths, config),
            lambda pixels: list(backend.encode(np.stack(pixels), 1)),
            backend.device_batch_size,
        )

    load_pixels = catch_image_errors(functools.partial(load_encoder_pixels, config=config))

    def encode_batch(batch: Sequence[Path], thread_count: int) -> list[RowOrError]:
        return map_valid_rows(
            list(map(load_pixels, batch)),
            lambda pixels: list(backend.encode(np.stack(pixels), thread_count)),
        )

    return parallel_map_batches(paths, len(paths), encode_batch)


def load_encoder_pixels(image: ImageSource, config: EncoderConfig) -> NDArray[np.uint8]:
    return load_square_pixels(image, config.vision.image_size, config.resize)


def stream_encoder_pixels(paths: Sequence[Path], config: EncoderConfig) -> Iterator[RowOrError]:
    return map_image_files(functools.partial(load_encoder_pixels, config=config), paths, len(paths))


def get_cached_pixels(
    paths: Mapping[str, Path], config: EncoderConfig
) -> dict[str, NDArray[np.uint8] | PictureError]:
    """Return each image's [size, size, 3] pixels, or its load error, by content hash."""
    size = config.vision.image_size
    namespace = "pixels" + hash_value([FEATURES_VERSION, size, config.resize])
    store = FeatureStore(namespace, (size, size, 3), "u1")
    return get_or_compute_rows(
        store, paths, lambda missing: stream_encoder_pixels(missing, config), "Resizing"
    )
