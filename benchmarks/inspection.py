"""The published clustering study, invariance training, and the speed of the k-medoids sweep.

A model that is already in the work directory is not trained again.
"""

import argparse
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from harness import (
    RSS_UNITS_PER_MEGABYTE,
    add_parts_argument,
    measure_seconds,
    print_metrics,
    run_parts,
)
from ocr_accuracy import score_card_fields
from sklearn.metrics import pairwise_distances, silhouette_samples, silhouette_score

import cutline
from cutline.data.image_hashing import hash_images
from cutline.evaluation.clustering import (
    CLUSTER_COUNTS,
    assign_clusters,
    compute_silhouettes,
    sweep_kmedoids,
)
from cutline.features.similarity import normalize_vectors
from cutline.inference.generation import GenerationConfig
from cutline.inspection.analysis import analyze_clusters, evaluate_linear_probe
from cutline.inspection.embedder import Embedder

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
INVARIANCE_RECIPE = EXAMPLES_DIRECTORY / "cards-invariance.toml"
STUDY_RECIPE = EXAMPLES_DIRECTORY / "cards-study.toml"
STUDY_RUNS = {
    "published-study": ("vit-gpt2", {"unfreeze": "all", "rate": 1e-3}),
    "study": (STUDY_RECIPE, {}),
    "study-invariance": (STUDY_RECIPE, {"grid": 4, "nuisance": "series"}),
}
"""Each fine-tunes all of ViT-B/16, which takes hours without a GPU."""
HELD_OUT_SERIES = ("Base", "XY")


def train_if_missing(model, data, recipe=None, settings=()):
    if not model.exists():
        seconds = cutline.train(data, model, recipe=recipe, settings=settings).seconds
        print_metrics(f"{model.name} training", seconds=seconds)
    return model


def evaluate_card_fields(model, samples):
    paths = [sample.path for sample in samples]
    captions = cutline.load(model).stream_cached_captions(paths, GenerationConfig())
    hypotheses = dict(zip((sample.name for sample in samples), captions, strict=True))
    return score_card_fields(hypotheses, samples)


def merge_held_out_splits(cards):
    held_out = [sample for sample in cards.items if sample.split != "train"]
    return cards.with_items(replace(sample, split=None) for sample in held_out)


def compute_visual_tokens(model, samples):
    """Return the projector's [images, tokens, width] output: the decoder's input, less OCR."""
    embedder = Embedder.load(model, "cpu")
    encoded = embedder.encode_all(hash_images(samples, False)[0])
    return np.concatenate(list(embedder.iterate_tokens(encoded, project=True)))


def benchmark_study(name, arguments):
    cards, work = cutline.read_dataset(arguments.data / "cards"), arguments.work
    model = train_if_missing(work / name, cards, *STUDY_RUNS[name])
    for embedding_type in ("mean", "bridge-mean"):
        result = cutline.inspect(
            merge_held_out_splits(cards),
            work / f"{name}-{embedding_type}",
            model=model,
            split="all",
            by=["type", "series"],
            embedding=embedding_type,
            overwrite=True,
        )
        analysis, columns = result.models[0].found, result.models[0].found.by
        print_metrics(
            f"{name}, {embedding_type}",
            images=result.pictures,
            elbow=[analysis.k, analysis.silhouette],
            silhouette_at_15=analysis.curve[15],
            silhouette_by={name: column.silhouette for name, column in columns.items()},
            probe_accuracy={name: column.probe.accuracy for name, column in columns.items()},
            types_with_medoids=sum(bool(value.medoids) for value in columns["type"].values),
        )
    print_metrics(
        f"{name}, fields", **evaluate_card_fields(model, cards.select_split("test").items)
    )


def benchmark_invariance(arguments):
    cards = cutline.read_dataset(arguments.data / "cards")
    samples = merge_held_out_splits(cards).items
    types, series, reprint_groups = (
        np.array(cards.get_column(name, samples)) for name in ("type", "series", "reprint_group")
    )
    largest_series = [name for name, _ in Counter(cards.get_column("series")).most_common(4)]
    is_probed, has_type = np.isin(series, largest_series), types != ""
    labels = series[is_probed].tolist()
    groups = np.unique(reprint_groups[is_probed], return_inverse=True)[1].tolist()
    for name, recipe in (("cards", None), ("cards-invariance", INVARIANCE_RECIPE)):
        model = train_if_missing(arguments.work / name, cards, recipe)
        tokens = compute_visual_tokens(model, samples)
        means = tokens.mean(1)
        inputs = {"mean": means, "summary": tokens[:, 0], "all": tokens.reshape(len(samples), -1)}
        print_metrics(
            name,
            silhouette_by_type={
                metric: float(silhouette_score(means[has_type], types[has_type], metric=metric))
                for metric in ("cosine", "euclidean")
            },
            series_probe_accuracy={
                pooling: evaluate_linear_probe(vectors[is_probed], labels, groups).accuracy
                for pooling, vectors in inputs.items()
            },
            fields=evaluate_card_fields(model, samples),
        )


def benchmark_held_out_series(arguments):
    cards = cutline.read_dataset(arguments.data / "cards")
    remaining = cards.with_items(
        sample for sample in cards.items if sample.columns["series"] not in HELD_OUT_SERIES
    )
    for name, recipe in (("rest", None), ("rest-invariance", INVARIANCE_RECIPE)):
        model = train_if_missing(arguments.work / name, remaining, recipe)
        for series in HELD_OUT_SERIES:
            samples = [sample for sample in cards.items if sample.columns["series"] == series]
            print_metrics(f"{name} on {series}", **evaluate_card_fields(model, samples))


def benchmark_sweep(arguments):
    import kmedoids

    vectors = normalize_vectors(cutline.embed(arguments.data / "flickr8k").vectors[:8000])
    start_time = time.perf_counter()
    clusterings = sweep_kmedoids(vectors)
    seconds, peer_seconds, peer_losses = time.perf_counter() - start_time, {}, {}
    for thread_count in (1, 2):
        start_time = time.perf_counter()
        distances = pairwise_distances(vectors, metric="cosine")
        for k in CLUSTER_COUNTS:
            peer = kmedoids.fasterpam(distances, k, random_state=0, n_cpu=thread_count)
            kmedoids.silhouette(distances, peer.labels, n_cpu=thread_count)
            peer_losses[k] = peer.loss / len(vectors)
        peer_seconds[thread_count] = time.perf_counter() - start_time
    labels = assign_clusters(vectors, clusterings[15].medoids)
    expected = silhouette_samples(vectors, labels, metric="cosine")
    print_metrics(
        "sweep",
        seconds=seconds,
        peer_seconds_by_thread_count=peer_seconds,
        speedup=min(peer_seconds.values()) / seconds,
        max_loss_ratio=max(clusterings[k].loss / peer_losses[k] for k in CLUSTER_COUNTS),
        max_silhouette_error=float(abs(compute_silhouettes(vectors, labels) - expected).max()),
    )


def benchmark_scale(arguments):
    """Cluster 100,000 noisy copies of real embeddings. For its peak memory, run this part alone."""
    import resource

    rng = np.random.default_rng(0)
    originals = normalize_vectors(cutline.embed(arguments.data / "flickr8k").vectors)
    indices = rng.integers(len(originals), size=100_000)
    vectors = normalize_vectors(
        originals[indices] + 0.01 * rng.standard_normal((len(indices), 768), np.float32)
    )
    columns = {
        name: (indices % value_count).astype(str).tolist()
        for name, value_count in (("a", 12), ("b", 300))
    }
    seconds = measure_seconds(
        analyze_clusters, vectors, columns["a"], None, columns, list(columns), range(len(indices))
    )
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / RSS_UNITS_PER_MEGABYTE
    print_metrics("100,000 embeddings", seconds=seconds, megabytes=megabytes)


PARTS = {
    "scale": benchmark_scale,
    "sweep": benchmark_sweep,
    **{name: partial(benchmark_study, name) for name in STUDY_RUNS},
    "invariance": benchmark_invariance,
    "held-out-series": benchmark_held_out_series,
}


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="contains cards and flickr8k")
    parser.add_argument("work", type=Path, help="a directory for models and reports")
    add_parts_argument(parser, PARTS)
    return parser


if __name__ == "__main__":
    run_parts(PARTS, build_parser().parse_args())
