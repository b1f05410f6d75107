"""`inspect`: cluster a dataset's image embeddings, and report what the clusters correspond to."""

import importlib.util
import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cutline.data.columns import bin_numeric_values
from cutline.data.dataset import (
    TRAIN,
    VALIDATION,
    Dataset,
    HashedSamples,
    Reading,
    Sample,
    StrPath,
    normalize_split_name,
)
from cutline.data.image_hashing import hash_images, log_skipped_samples
from cutline.data.in_memory import DataSource
from cutline.data.loading import read_dataset
from cutline.data.names import normalize_name
from cutline.data.splits import ALL_SPLITS, compute_leakage_groups, select_evaluation_samples
from cutline.data.writers import write_rows
from cutline.errors import CutlineError
from cutline.evaluation.clustering import sample_indices
from cutline.features.encoded_dataset import EncodedDataset
from cutline.features.similarity import Vectors, normalize_vectors
from cutline.inspection.analysis import Columns, analyze_clusters, summarize_clusters
from cutline.inspection.embedder import Embedder
from cutline.inspection.report import write_report
from cutline.inspection.results import (
    InspectionResult,
    ModelInspection,
    Neighbor,
    summarize_inspection,
)
from cutline.models.model_directory import RECIPE_FILE, ModelDirectory
from cutline.tokenization.facts import FactChecker
from cutline.training.recipe_loader import RecipeLayers
from cutline.utils.atomic_io import atomic_write_directory, check_output_directory
from cutline.utils.cache_directory import trim_cache_on_exit
from cutline.utils.input_guard import guard_inputs, record_inputs
from cutline.utils.parameter_names import format_parameter

_MAX_CLUSTERS, _MAX_COLUMN_VALUES, _MAX_COMPARISON_IMAGES = 200, 2000, 2000
_NEIGHBOR_COUNT, _ATTENTION_MAP_COUNT = 12, 6


@guard_inputs()
def inspect(
    data: DataSource,
    output: StrPath,
    *,
    model: StrPath | None = None,
    against: StrPath | None = None,
    split: str | None = None,
    by: Sequence[str] = (),
    embedding: str | None = None,
    clusters: int | None = None,
    like: Sequence[StrPath] = (),
    umap: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    reading: Reading | None = None,
) -> InspectionResult:
    """Cluster a dataset's image embeddings, and write a report, plots and cluster assignments.

    Args:
        data: A dataset, or its path.
        output: The directory to create.
        model: A trained model or an encoder checkpoint. None selects the default encoder.
        against: A second model or encoder, to compare with `model`.
        split: A split name, or `all`. The default is the validation split, else the training
            split, else the whole of a dataset that has no splits.
        by: Columns to score by silhouette and with a linear probe.
        embedding: `summary`, `mean`, `bridge-summary` or `bridge-mean`. The default is
            `bridge-mean`, or `summary` if `model` or `against` is an encoder.
        clusters: The number of clusters, from 2 to 200. The default is the elbow of the
            silhouette curve.
        like: Query images, whose nearest neighbors are listed.
        umap: Project with UMAP instead of PCA. Requires the `umap` extra.
        overwrite: Replace `output` if it exists.
        device: The device to run on, such as `auto`, `cpu` or `cuda`.
        reading: Options for reading the dataset.

    Returns:
        Each model's clusters and scores, and a summary of them.

    Raises:
        CutlineError: If an argument is invalid, `output` exists, or the images are too few or
            too similar to cluster.
    """
    output, reading = Path(output), reading or Reading()
    by = [by] if isinstance(by, str) else list(by)
    like = [like] if isinstance(like, str | Path) else like
    if clusters is not None and not 2 <= clusters <= _MAX_CLUSTERS:
        raise CutlineError(
            f"{format_parameter('clusters')} must be from 2 to {_MAX_CLUSTERS}, not {clusters}."
        )
    if umap and importlib.util.find_spec("umap") is None:
        raise CutlineError(
            f"{format_parameter('umap', True)} requires an extra: pip install 'cutline[umap]'."
        )
    check_output_directory(output, overwrite)
    dataset = read_dataset(data, reading)
    record_inputs(map(Path, like))
    for name in by:
        dataset.get_column(name)  # fail on an unknown column before anything is encoded
    queries, missing = hash_images([Sample(str(path), Path(path)) for path in like], False)
    if missing:
        raise CutlineError(f"{missing[0]}.")

    embedders = [Embedder.load(name, device) for name in (model, *filter(None, [against]))]
    # A comparison needs an embedding type that both sides support.
    limiting_embedder = min(embedders, key=lambda embedder: len(embedder.embedding_types))
    embedding_type = limiting_embedder.resolve_embedding_type(embedding)
    split, samples = _select_samples(dataset, split, embedders, reading)

    with trim_cache_on_exit():
        encoded, skipped = embedders[0].encode_readable(samples, reading)
        skipped += [problem for problem in dataset.problems if problem.kind != "empty_caption"]
        log_skipped_samples(skipped)
        encoded.check_not_empty(skipped)
        columns = _collect_columns(dataset, encoded.samples, by)
        datasets = [encoded, *(other.encode_all(encoded.hashed_samples) for other in embedders[1:])]
        inspections = [
            _inspect_model(embedder, features, columns, by, queries, embedding_type, clusters)
            for embedder, features in zip(embedders, datasets, strict=True)
        ]

    samples, analysis = encoded.samples, inspections[0].found
    result = InspectionResult(
        folder=output,
        split=split,
        pictures=len(samples),
        summary=summarize_inspection(inspections),
        silhouette_by={name: column.silhouette for name, column in analysis.by.items()},
        models=inspections,
        skipped=skipped,
    )
    rows = (
        {"file_name": sample.name, "cluster": int(label), "silhouette": round(float(silhouette), 4)}
        for sample, label, silhouette in zip(
            samples, analysis.labels, analysis.image_silhouettes, strict=True
        )
    )
    with atomic_write_directory(output, overwrite) as directory:
        write_report(directory, result, samples, columns, umap)
        write_rows(directory / "clusters.csv", ["file_name", "cluster", "silhouette"], rows)
    return result


def _select_samples(
    dataset: Dataset, split: str | None, embedders: list[Embedder], reading: Reading
) -> tuple[str, Sequence[Sample]]:
    """Default to the validation split, so that the test split stays unseen."""
    if split and normalize_split_name(split) == ALL_SPLITS and ALL_SPLITS not in dataset.splits:
        return ALL_SPLITS, dataset.items
    return select_evaluation_samples(
        dataset,
        split,
        next((embedder.model for embedder in embedders if embedder.model), None),
        reading,
        default_split=VALIDATION,
        fallback_split=TRAIN,
        has_reference=lambda sample: True,
    )


def _collect_columns(dataset: Dataset, samples: list[Sample], by: list[str]) -> Columns:
    """Return the `by` columns, with numeric values binned, followed by all the other columns."""
    scored = {name: bin_numeric_values(dataset.get_column(name, samples)) for name in by}
    for name, values in scored.items():
        if not 0 < (value_count := len(set(values) - {""})) <= _MAX_COLUMN_VALUES:
            raise CutlineError(
                f"{format_parameter('by', name)} has {value_count:,} distinct values in these "
                f"images, and must have from 1 to {_MAX_COLUMN_VALUES:,}."
            )
    return scored | {
        name: [sample.columns.get(name, "") for sample in samples]
        for name in dataset.columns
        if normalize_name(name) not in map(normalize_name, by)
    }


def _inspect_model(
    embedder: Embedder,
    encoded: EncodedDataset,
    columns: Columns,
    by: list[str],
    queries: HashedSamples,
    embedding_type: str,
    k: int | None,
) -> ModelInspection:
    """`encoded` holds the features from `embedder`'s own encoder."""
    vectors = normalize_vectors(embedder.embed_dataset(encoded, embedding_type))
    file_names = [sample.name for sample in encoded.samples]
    groups = compute_leakage_groups(encoded.samples, encoded.hashes)
    analysis = analyze_clusters(vectors, file_names, k, columns, by, groups)

    subset_indices = sample_indices(len(vectors), _MAX_COMPARISON_IMAGES).tolist()
    subset = encoded.select(subset_indices)
    subset_columns = {name: [columns[name][index] for index in subset_indices] for name in by}
    summaries = {
        name: summarize_clusters(
            normalize_vectors(embedder.embed_dataset(subset, name)), k, subset_columns
        )
        for name in embedder.embedding_types
    }

    query_vectors = embedder.embed_dataset(embedder.encode_all(queries), embedding_type)
    neighbors = {
        query.name: _find_neighbors(encoded, vectors @ vector, query_hash)
        for (query, query_hash), vector in zip(
            queries, normalize_vectors(query_vectors), strict=True
        )
    }

    attention_maps, trained_count, trained_columns = [], 0, {}
    if model := embedder.model:
        from cutline.inspection.attention import compute_attention_maps

        random_indices = sample_indices(len(vectors), _ATTENTION_MAP_COUNT).tolist()
        indices = list(dict.fromkeys([*analysis.medoid_indices, *random_indices]))
        if model.config.kind != "retrieval":
            attention_maps = compute_attention_maps(
                embedder, encoded, indices[:_ATTENTION_MAP_COUNT]
            )
        trained_count = sum(map(model.get_split_hashes(TRAIN).__contains__, encoded.hashes))
        trained_columns = _find_trained_columns(model, subset.samples, subset_columns)
    return ModelInspection(
        name=embedder.name,
        embedding=embedding_type,
        found=analysis,
        kinds={name: summary for name, summary in summaries.items() if summary},
        trained_pictures=trained_count,
        trained_columns=trained_columns,
        neighbours=neighbors,
        vectors=vectors,
        attention_maps=attention_maps,
    )


def _find_neighbors(
    encoded: EncodedDataset, similarities: Vectors, query_hash: str
) -> list[Neighbor]:
    """Return the most similar images, excluding exact copies of the query."""
    indices = (
        index for index in np.argsort(-similarities).tolist() if encoded.hashes[index] != query_hash
    )
    return [
        Neighbor(encoded.samples[index].name, float(similarities[index]), index)
        for index in itertools.islice(indices, _NEIGHBOR_COUNT)
    ]


def _find_trained_columns(
    model: ModelDirectory, samples: Sequence[Sample], columns: Columns
) -> dict[str, str]:
    """Describe how training used each of `columns`, whose scores then reflect that supervision."""
    if not model.split_records:
        return {}
    recipe = RecipeLayers.load(str(model.get_file(RECIPE_FILE))).resolve(math.inf)
    invariance, self_critical, uses = recipe.invariance, recipe.self_critical, {}
    for name, values in columns.items():
        checker, key = FactChecker(values), normalize_name(name)
        is_mentioned = [
            bool(checker.find_values(value) & checker.find_values(sample.captions[0]))
            for sample, value in zip(samples, values, strict=True)
            if value and sample.captions
        ]
        if key == normalize_name(invariance.nuisance):
            uses[name] = f"was trained on the column {name}, to erase it"
        elif key in map(normalize_name, invariance.keep):
            uses[name] = f"was trained on the column {name}, to cluster by it"
        elif self_critical.epochs and key in map(normalize_name, self_critical.facts):
            uses[name] = f"was trained on the column {name}, as a reward"
        elif sum(is_mentioned) > len(is_mentioned) / 2:
            uses[name] = f"was trained on captions, and these captions state the {name}"
    return uses
