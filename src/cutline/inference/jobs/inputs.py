"""Expands a command's inputs (images, directories, datasets, object storage) into samples."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Self

from cutline.data.dataset import (
    Reading,
    Sample,
    SkippedSample,
)
from cutline.data.directories import is_image_name, walk_directory
from cutline.data.discovery import is_dataset_file
from cutline.data.formats.registry import is_annotation_name
from cutline.data.formats.sidecar_files import SIDECAR_SUFFIXES
from cutline.data.image_hashing import download_missing_images
from cutline.data.in_memory import DataSource, list_data_sources
from cutline.data.loading import read_dataset, read_model_dataset
from cutline.data.object_storage import is_remote, list_remote_samples, redact_uri
from cutline.data.splits import select_split
from cutline.data.summary import format_count
from cutline.errors import CutlineError, format_truncated_list
from cutline.inference.jobs.column_request import ColumnRequest
from cutline.models.model_directory import ModelDirectory
from cutline.utils.input_guard import do_paths_overlap
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger

type Inputs = DataSource | Iterable[DataSource]


class _SourceList(list[DataSource]):
    """Marks a list as one of sources. A plain list that holds a list of images is ambiguous."""


def list_inputs(inputs: Inputs) -> list[DataSource]:
    return inputs if isinstance(inputs, _SourceList) else _SourceList(list_data_sources(inputs))


@dataclass(frozen=True)
class SampleStream:
    """Samples that can be iterated repeatedly. A directory is listed again each time."""

    iterate_samples: Callable[[], Iterable[Sample]]
    count: int
    """0 for object storage, where counting would take as long as listing."""
    skipped: list[SkippedSample]
    is_materialized: bool = False
    """Whether the samples are in memory."""

    @classmethod
    def from_samples(cls, samples: Sequence[Sample], skipped: list[SkippedSample]) -> Self:
        return cls(lambda: samples, len(samples), skipped, is_materialized=True)

    @classmethod
    def from_inputs(
        cls,
        inputs: Inputs,
        split: str | None,
        reading: Reading,
        model: ModelDirectory | None = None,
        remote: bool = False,
        request: ColumnRequest | None = None,
    ) -> Self:
        """With `remote`, the inputs may be in object storage."""
        sources, request = list_inputs(inputs), request or ColumnRequest()
        if remote and any(map(is_remote, sources)):
            if split or reading != Reading() or not all(map(is_remote, sources)):
                raise CutlineError(
                    "Object storage is read as directories of images: with no local input, "
                    f"no {format_parameter('split')} and no dataset options."
                )
            uris = list(map(str, dict.fromkeys(sources)))
            bind_image = functools.partial(request.bind_image, source=redact_uri(uris[0]))
            return cls(lambda: map(bind_image, _iterate_remote_samples(uris)), 0, [])
        paths = [Path(source) for source in sources if isinstance(source, str | PathLike)]
        directories = [
            path
            for path in paths
            if _is_plain_directory(path, split, reading) and not _needs_rows(path, request)
        ]
        if len(directories) == len(sources) and not do_paths_overlap(directories):
            counts = [
                sum(1 for _ in filter(is_image_name, walk_directory(directory)))
                for directory in directories
            ]
            if all(counts):
                for directory, count in zip(directories, counts, strict=True):
                    _log_directory(directory, count)
                return cls(
                    lambda: itertools.chain.from_iterable(
                        (
                            request.bind_image(sample, path)
                            for sample in _iterate_directory_samples(path, len(directories) > 1)
                        )
                        for path in directories
                    ),
                    sum(counts),
                    [],
                )
        return cls.from_samples(*collect_samples(sources, split, reading, model, request=request))

    def download_missing(self, reading: Reading) -> Self:
        if not self.is_materialized:
            return self
        samples, failed = download_missing_images(
            list(self.iterate_samples()), reading.allow_private
        )
        return self.from_samples(samples, self.skipped + failed)


def collect_samples(
    inputs: Inputs,
    split: str | None,
    reading: Reading,
    model: ModelDirectory | None,
    with_columns: bool = False,
    request: ColumnRequest | None = None,
) -> tuple[list[Sample], list[SkippedSample]]:
    """Return the distinct samples of `inputs`, and those that their datasets skipped.

    With `with_columns`, a directory's images get the captions and columns of a dataset in it.
    """
    sources, request = list_inputs(inputs), request or ColumnRequest()
    samples: list[Sample] = []
    skipped: list[SkippedSample] = []
    for source in sources:
        if isinstance(source, str | PathLike) and not is_remote(source):
            path = Path(source)
            if is_image_name(path.name) and not path.exists():
                raise CutlineError(f"{path} does not exist.")
            if path.is_file() and not is_dataset_file(path):
                if split:
                    raise CutlineError(
                        f"{format_parameter('split', split)} needs a dataset, "
                        f"and {path} is a single image."
                    )
                samples.append(request.bind_image(Sample(path.as_posix(), path), path))
                continue
            if _is_plain_directory(path, split, reading) and (
                listed := list(_iterate_directory_samples(path, len(sources) > 1))
            ):
                if with_columns:
                    listed = _add_annotations(listed, path)
                elif _needs_rows(path, request):
                    listed = _bind_rows(listed, path, request, skipped)
                else:
                    _log_directory(path, len(listed))
                    listed = [request.bind_image(sample, path) for sample in listed]
                samples += listed
                continue
        dataset = request.bind_dataset(read_model_dataset(source, reading, request.caption_column))
        samples += (select_split(dataset, split, model, reading) if split else dataset).items
        skipped += [sample for sample in dataset.problems if sample.kind != "empty_caption"]
    distinct = {
        (sample.name, sample.path, *sample.input_values.values()): sample for sample in samples
    }
    return list(distinct.values()), skipped


def _is_plain_directory(path: Path, split: str | None, reading: Reading) -> bool:
    """Whether `path` is to be listed for its images, and not read as a dataset."""
    return path.is_dir() and not split and reading == Reading()


def _needs_rows(directory: Path, request: ColumnRequest) -> bool:
    """Whether to read `directory` as a dataset, for the values of the requested columns."""
    if request.unset_columns or not (request.required or request.optional):
        return bool(request.unset_columns)
    return any(
        is_annotation_name(name) and not name.lower().endswith(SIDECAR_SUFFIXES)
        for name in walk_directory(directory)
    )


def _bind_rows(
    images: Sequence[Sample], directory: Path, request: ColumnRequest, skipped: list[SkippedSample]
) -> list[Sample]:
    """Return a sample for each row of each image. Add to `skipped` the images that lack one."""
    rows = defaultdict(list)
    try:
        dataset = read_model_dataset(directory, Reading(), request.caption_column)
        for row in request.bind_dataset(dataset).items:
            rows[os.path.abspath(row.path)].append(row)
    except CutlineError as error:
        if request.unset_columns:
            raise
        logger.warning("Continuing without columns. %s", error)
    samples = []
    for image in images:
        if image_rows := rows.get(os.path.abspath(image.path)):
            samples += [
                replace(row, name=image.name, path=image.path, id=None) for row in image_rows
            ]
        elif names := format_truncated_list(request.unset_columns):
            reason = f"no row of {directory} gives this image's {names}"
            skipped.append(SkippedSample("unmatched_picture", image.name, reason))
        else:
            samples.append(request.bind_image(image, directory))
    return samples


def _log_directory(directory: Path, image_count: int) -> None:
    logger.info("Read %s: %s.", directory, format_count(image_count, "image"))


def _iterate_directory_samples(directory: Path, include_directory_name: bool) -> Iterator[Sample]:
    for name in filter(is_image_name, walk_directory(directory)):
        yield Sample(
            (directory / name).as_posix() if include_directory_name else name, directory / name
        )


def _iterate_remote_samples(uris: Sequence[str]) -> Iterator[Sample]:
    for uri in uris:
        samples = list_remote_samples(uri, len(uris) > 1)
        if (first_sample := next(samples, None)) is None:
            raise CutlineError(f"{redact_uri(uri)} holds no images.")
        yield from itertools.chain([first_sample], samples)


def _add_annotations(samples: list[Sample], directory: Path) -> list[Sample]:
    try:
        annotated = {sample.path: sample for sample in read_dataset(directory).items}
    except CutlineError as error:
        logger.warning("Continuing without captions or columns. %s", error)
        return samples
    return [
        replace(
            annotated.get(Path(os.path.abspath(sample.path)), sample),
            name=sample.name,
            path=sample.path,
        )
        for sample in samples
    ]
