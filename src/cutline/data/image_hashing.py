"""Content hashes of a dataset's images, and reports of the images that cannot be read."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from cutline.data.dataset import HashedSamples, Sample, SkippedSample
from cutline.data.downloads import Downloader, is_url
from cutline.errors import PictureError
from cutline.utils.parallel import catch_image_errors, parallel_map
from cutline.utils.progress import create_progress_bar, logger

_MAX_CONCURRENT_DOWNLOADS = 12
_HASH_BATCH_SIZE = 64
_MAX_LOGGED_SAMPLES = 20


def download_missing_images(
    samples: Sequence[Sample], allow_private: bool
) -> tuple[list[Sample], list[SkippedSample]]:
    """Download the uncached URLs. Return the remaining samples, and those that failed."""
    sources = [(sample, sample.url or sample.name) for sample in samples]
    urls = list({url: None for sample, url in sources if is_url(url) and not sample.path.exists()})
    failures = {}
    if urls:
        download = catch_image_errors(Downloader(allow_private).download_image)
        errors = parallel_map(download, urls, _MAX_CONCURRENT_DOWNLOADS)
        with create_progress_bar("Downloading", len(urls), "image") as progress_bar:
            for url, error in zip(urls, errors, strict=True):
                if error:
                    failures[url] = SkippedSample("missing", error.name, error.reason)
                progress_bar.update()
    return [sample for sample, url in sources if url not in failures], list(failures.values())


def hash_images(
    samples: Sequence[Sample], allow_private: bool
) -> tuple[HashedSamples, list[SkippedSample]]:
    """Download and hash the images. Return the readable samples, and those that were skipped."""
    from cutline.data.images import hash_image_file

    def hash_batch(paths: Sequence[Path]) -> list[str | PictureError]:
        return list(map(catch_image_errors(hash_image_file), paths))

    samples, skipped = download_missing_images(samples, allow_private)
    batches = itertools.batched((sample.path for sample in samples), _HASH_BATCH_SIZE)
    results = itertools.chain.from_iterable(parallel_map(hash_batch, batches))
    hashed_samples = []
    with create_progress_bar("Reading", len(samples), "image") as progress_bar:
        for sample, result in zip(samples, results, strict=True):
            if isinstance(result, PictureError):
                skipped.append(create_skipped_sample(sample, result))
            else:
                hashed_samples.append((sample, result))
            progress_bar.update()
    return hashed_samples, skipped


def create_skipped_sample(sample: Sample, error: PictureError) -> SkippedSample:
    kind = "unreadable" if sample.remote_file or os.path.exists(sample.path) else "missing"
    location = sample.source_location
    suffix = "" if location in ("", str(sample.path)) else f" ({location})"
    return SkippedSample(kind, sample.name, error.reason + suffix)


def log_skipped_samples(skipped: Sequence[SkippedSample]) -> None:
    for skipped_sample in skipped[:_MAX_LOGGED_SAMPLES]:
        logger.warning("Skipped %s", skipped_sample)
    if (remaining_count := len(skipped) - _MAX_LOGGED_SAMPLES) > 0:
        logger.warning(
            "Skipped %s more. The result, or its JSON form, lists them all.", f"{remaining_count:,}"
        )
