"""Sequence-level distillation (Kim and Rush, 2016): a teacher's captions as training data."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cutline.data.dataset import TRAIN, HashedSamples, Reading, Sample, StrPath
from cutline.data.image_hashing import hash_images, log_skipped_samples
from cutline.data.input_columns import match_input_columns
from cutline.errors import CutlineError, PictureError
from cutline.features.cache import RowOrError, get_or_compute_rows
from cutline.features.encoded_dataset import build_encoded_dataset
from cutline.features.store import BytesStore
from cutline.inference.jobs.inputs import collect_samples
from cutline.inference.model import ImageWithColumns, Model
from cutline.training.distributed import ProcessGroup
from cutline.training.input_columns import hash_image_and_row
from cutline.training.training_data import TrainingData
from cutline.utils.parameter_names import format_parameter


def find_uncaptioned_images(
    data: TrainingData, extra_inputs: Sequence[StrPath], reading: Reading
) -> HashedSamples:
    """Return the dataset's images that have no caption and are not held out, and the extra ones."""
    samples: list[Sample] = [
        sample
        for sample in data.dataset.items
        if not sample.captions and sample.split in (TRAIN, None)
    ]
    if extra_inputs:
        samples += collect_samples(
            extra_inputs, None, Reading(allow_private=reading.allow_private), None
        )[0]
    hashed_samples, unreadable = hash_images(samples, reading.allow_private)
    log_skipped_samples(unreadable)
    known_hashes = {content_hash for _, content_hash in (*data.samples, *data.uncaptioned_samples)}
    by_hash = {key: sample for sample, key in hashed_samples if key not in known_hashes}
    if not by_hash:
        raise CutlineError(
            f"{data.dataset.source} has no uncaptioned image for the teacher to caption. "
            f"Pass a directory of them as {format_parameter('teacher_images')}."
        )
    return [(by_hash[content_hash], content_hash) for content_hash in sorted(by_hash)]


def add_teacher_captions(
    data: TrainingData, teacher: Model, images: HashedSamples, processes: ProcessGroup
) -> TrainingData:
    """Add `images` to the train split. `data` must be split, so only its captions are held out."""
    config, store = teacher.create_generation_config(), BytesStore(f"captions{teacher.fingerprint}")

    dataset = data.dataset.with_items(sample for sample, _ in images)
    names = match_input_columns(dataset.source, dataset.columns, teacher.input_columns)
    keys = [hash_image_and_row(key, sample, list(names.values())) for sample, key in images]

    def compute_rows(samples: list[Sample]) -> Iterator[RowOrError]:
        inputs = [
            ImageWithColumns(
                sample.path, {name: sample.columns.get(names[name], "") for name in names}
            )
            for sample in samples
        ]
        for caption in teacher.stream_cached_captions(inputs, config):
            if isinstance(caption, PictureError):
                yield caption
            else:
                yield np.frombuffer(b"" if caption.truncated else caption.encode(), np.uint8)

    rows = processes.fill_cache_and_read(
        lambda pairs: get_or_compute_rows(store, dict(pairs), compute_rows, "Teacher captions"),
        [(key, sample) for key, (sample, _) in zip(keys, images, strict=True)],
    )
    rows_by_hash = {pair[1]: rows[key] for key, pair in zip(keys, images, strict=True)}
    encoded, skipped = build_encoded_dataset(images, rows_by_hash)
    samples = [
        (replace(sample, captions=(row.tobytes().decode(),), split=TRAIN), content_hash)
        for (sample, content_hash), row in zip(
            encoded.hashed_samples, encoded.features.rows, strict=True
        )
        if row.size
    ]
    distilled = data.replace_fitted_samples([*data.fitted_samples, *samples], skipped)
    return replace(distilled, is_distilled=True)
