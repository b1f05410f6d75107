"""`embed`: compute an embedding for each image, locally or on a Ray cluster."""

import functools
import itertools
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from cutline.data.dataset import Reading, Sample, SkippedSample, StrPath
from cutline.data.discovery import EMBEDDING_INDEX_SUFFIX
from cutline.data.image_hashing import log_skipped_samples
from cutline.data.object_storage import is_remote
from cutline.data.table_outputs import check_table_output
from cutline.data.writers import check_output_format, write_rows
from cutline.errors import PictureError
from cutline.features.similarity import Vectors, normalize_vectors
from cutline.inference.jobs.batch_job import BatchJob, PathProcessor, open_batch_job
from cutline.inference.jobs.inputs import Inputs, SampleStream, collect_samples, list_inputs
from cutline.inference.jobs.ray_backend import (
    create_ray_processor,
    resolve_model_for_workers,
    resolve_worker_device,
)
from cutline.inspection.embedder import Embedder
from cutline.inspection.scatter_plot import project_pca
from cutline.reporting.html import encode_thumbnails
from cutline.utils.atomic_io import atomic_write_file
from cutline.utils.cache_directory import trim_cache_on_exit
from cutline.utils.input_guard import guard_inputs
from cutline.utils.progress import create_progress_bar
from cutline.utils.resume import Fingerprint

_ROW_GROUP_SIZE = 1024
_RESERVED_COLUMNS = ("file_name", "caption", "split", "image", "embedding", "x", "y")


@dataclass(frozen=True)
class EmbeddingResult:
    """The result of `embed`."""

    embedding: str
    """Embedding type."""
    file_names: list[str]
    """Name of each embedded image, in row order."""
    width: int
    """Number of dimensions."""
    skipped: list[SkippedSample]
    """Samples that could not be read."""
    vectors: Vectors = field(repr=False)
    """The [images, width] float32 embeddings."""


@guard_inputs()
def embed(
    inputs: Inputs,
    model: StrPath | None = None,
    *,
    output: StrPath | None = None,
    embedding: str | None = None,
    split: str | None = None,
    ray: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    reading: Reading | None = None,
) -> EmbeddingResult:
    """Compute an embedding for each image, with a trained model or a pretrained encoder.

    Args:
        inputs: Images, directories or datasets. With `ray`, also object storage addresses.
        model: A trained model or an encoder checkpoint. None selects the default encoder.
        output: A `.npy`, `.npz` or `.parquet` file to write. The row names of `NAME.npy` are
            written to `NAME.rows.csv`.
        embedding: `summary`, `mean`, `bridge-summary` or `bridge-mean`. The default is
            `bridge-mean` for a trained model and `summary` for an encoder.
        split: Embed only this split of a dataset.
        ray: Run on a Ray cluster. An interrupted run with an `output` resumes.
        overwrite: Replace `output` if it exists.
        device: The device to run on, such as `auto`, `cpu` or `cuda`.
        reading: Options for reading a dataset.

    Returns:
        The embeddings, the names of their images, and the samples that were skipped.

    Raises:
        CutlineError: If an argument is invalid, `output` exists, or no image can be read.
    """
    reading, sources = reading or Reading(), list_inputs(inputs)
    output_path = index_path = None
    if output is not None:
        check_output_format(output_path := Path(output), (".npy", ".npz", ".parquet"))
        if output_path.suffix.lower() == ".npy":
            index_path = output_path.with_suffix(EMBEDDING_INDEX_SUFFIX)
        for path in filter(None, (output_path, index_path)):
            check_table_output(path, overwrite, sources)
    device = resolve_worker_device(device) if ray else device
    embedder = Embedder.load(model, "cpu" if ray else device)
    embedding_type = embedder.resolve_embedding_type(embedding)
    if ray and any(map(is_remote, sources)):
        stream = SampleStream.from_inputs(sources, split, reading, remote=True)
        samples, skipped = list(stream.iterate_samples()), stream.skipped
    else:
        samples, skipped = collect_samples(
            sources, split, reading, embedder.model, with_columns=True
        )

    if ray:
        processor = create_ray_processor(
            functools.partial(
                _create_worker_processor, resolve_model_for_workers(model), device, embedding_type
            ),
            device,
        )
        fingerprint = Fingerprint(
            {
                "the model": embedder.compute_fingerprint(),
                "an option": f"{embedding_type} {device}",
            },
            {"an option": {"embedding": embedding_type, "device": device}},
        )
        with open_batch_job(output_path, fingerprint, resume=False, overwrite=overwrite) as job:
            stream = SampleStream.from_samples(samples, skipped).download_missing(reading)
            deque(job.process(stream, processor, "Encoding"), maxlen=0)
            (samples, vectors), skipped = _read_journal(job, samples), job.skipped
            if job.temporary_output:  # within the job, so that a failed write keeps the journal
                _write_embeddings(job.temporary_output, index_path, samples, vectors)
    else:
        with trim_cache_on_exit():
            encoded, unreadable = embedder.encode_readable(samples, reading)
            skipped += unreadable
            encoded.check_not_empty(skipped)
            samples, vectors = encoded.samples, embedder.embed_dataset(encoded, embedding_type)
        log_skipped_samples(skipped)
        if output_path:
            _write_embeddings(output_path, index_path, samples, vectors)
    return EmbeddingResult(
        embedding_type, [sample.name for sample in samples], vectors.shape[1], skipped, vectors
    )


def _create_worker_processor(model: str | None, device: str, embedding_type: str) -> PathProcessor:
    embedder = Embedder.load(model, device)
    return lambda paths, _: (
        vector if isinstance(vector, PictureError) else {"vector": vector.tolist()}
        for vector in embedder.embed_files(list(paths), embedding_type)
    )


def _read_journal(job: BatchJob, samples: list[Sample]) -> tuple[list[Sample], Vectors]:
    """Return those of `samples` that `job` embedded, in this run or before, and their vectors."""
    vectors = {
        (row["file_name"], row["path"]): np.array(row["vector"], np.float32)
        for row in job.iterate_rows()
    }
    embedded = [sample for sample in samples if (sample.name, str(sample.path)) in vectors]
    return embedded, np.stack([vectors[sample.name, str(sample.path)] for sample in embedded])


def _write_embeddings(
    path: Path, index_path: Path | None, samples: list[Sample], vectors: Vectors
) -> None:
    """`index_path` is the CSV file that names the rows of a `.npy` file."""
    with atomic_write_file(path) as temporary_path, temporary_path.open("wb") as file:
        if index_path:
            np.save(file, vectors)
            write_rows(
                index_path, ["file_name"], ({"file_name": sample.name} for sample in samples)
            )
        elif path.suffix.lower() == ".npz":
            np.savez(file, embeddings=vectors, file_names=[sample.name for sample in samples])
        else:
            _write_atlas_table(file, samples, vectors)


def _write_atlas_table(file: BinaryIO, samples: list[Sample], vectors: Vectors) -> None:
    """Write Parquet for Embedding Atlas, with PCA coordinates and thumbnails as data URLs."""
    import pyarrow.parquet

    # Atlas queries with DuckDB, whose column names are case-insensitive.
    used_names, output_names = set(_RESERVED_COLUMNS), {}
    for column in dict.fromkeys(name for sample in samples for name in sample.columns):
        output_names[column] = column
        while output_names[column].casefold() in used_names:
            output_names[column] += "_"
        used_names.add(output_names[column].casefold())
    schema = pyarrow.schema(
        dict.fromkeys(
            ["file_name", "caption", "split", *output_names.values(), "image"], pyarrow.string()
        )
        | {"x": "float32", "y": "float32", "embedding": pyarrow.list_(pyarrow.float32())}
    )
    rows = zip(samples, project_pca(normalize_vectors(vectors)), vectors, strict=True)
    with (
        pyarrow.parquet.ParquetWriter(file, schema) as writer,
        create_progress_bar("Writing", len(samples), "image") as progress,
    ):
        for batch in itertools.batched(rows, _ROW_GROUP_SIZE):
            thumbnails = encode_thumbnails(sample.path for sample, _, _ in batch)
            records = [
                {
                    "file_name": sample.name.encode(errors="backslashreplace"),
                    "caption": sample.captions[0] if sample.captions else None,
                    "split": sample.split,
                    **{output_names[name]: value or None for name, value in sample.columns.items()},
                    "image": thumbnails[sample.path],
                    "x": x,
                    "y": y,
                    "embedding": vector,
                }
                for sample, (x, y), vector in batch
            ]
            writer.write_table(pyarrow.Table.from_pylist(records, schema))
            progress.update(len(batch))
