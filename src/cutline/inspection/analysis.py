"""Cluster embeddings, and relate them to dataset columns by silhouettes and linear probes."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from cutline.errors import CutlineError
from cutline.evaluation.clustering import (
    CLUSTER_COUNTS,
    Labels,
    assign_clusters,
    compute_silhouettes,
    find_elbow,
    sample_indices,
    sweep_kmedoids,
)
from cutline.features.similarity import Vectors
from cutline.inspection.results import (
    Cluster,
    ClusterAnalysis,
    ClusterOverlap,
    ClusterSummary,
    ColumnAnalysis,
    ProbeResult,
    ValueAnalysis,
)
from cutline.utils.parameter_names import format_parameter

type Columns = Mapping[str, Sequence[str]]
"""Each column's value for every image. A missing value is an empty string."""

_MIN_OVERLAP_SIZE, _MIN_OVERLAP_FRACTION = 3, 0.15
_MIN_MUTUAL_INFORMATION = 0.3
_MAX_EXPLAINED_VALUES = 30
_MAX_EXPLANATION_IMAGES, _MAX_EXPLANATION_CARDINALITY = 2000, 50
_PROBE_FOLD_COUNT = 5
_MAX_PROBE_IMAGES, _MAX_PROBE_CLASSES = 3000, 30


def analyze_clusters(
    vectors: Vectors,
    file_names: Sequence[str],
    k: int | None,
    columns: Columns,
    by: Sequence[str],
    groups: Sequence[int],
) -> ClusterAnalysis:
    """Cluster unit `vectors` into `k` clusters, or at the silhouette curve's elbow if `k` is None.

    The `columns` named in `by` are scored, and the others may explain why one of their values is
    split over clusters. `groups` are the leakage groups, which the probe keeps within one fold.
    """
    min_count = k or CLUSTER_COUNTS[0]
    clusterings = sweep_kmedoids(vectors, sorted({*CLUSTER_COUNTS, min_count}))
    if min_count not in clusterings:
        raise CutlineError(
            f"The {len(vectors):,} images are too few or too similar for {min_count} clusters. "
            f"Set {format_parameter('split')} to a larger split, or lower "
            f"{format_parameter('clusters')}."
        )
    curve = {count: clustering.silhouette for count, clustering in clusterings.items()}
    medoids = clusterings[k := k or find_elbow(curve)].medoids
    sizes = np.bincount(assign_clusters(vectors, medoids))
    medoids = [medoids[label] for label in np.argsort(-sizes, kind="stable")]
    labels = assign_clusters(vectors, medoids)
    silhouettes = compute_silhouettes(vectors, labels)
    clusters = [
        Cluster(file_names[medoid], int(is_member.sum()), float(silhouettes[is_member].mean()))
        for medoid, is_member in zip(medoids, labels == np.arange(k)[:, None], strict=True)
    ]
    by_column = {
        name: _analyze_column(vectors, columns, name, labels, medoids, groups) for name in by
    }
    return ClusterAnalysis(
        curve, k, float(silhouettes.mean()), clusters, by_column, medoids, labels, silhouettes
    )


def summarize_clusters(vectors: Vectors, k: int | None, columns: Columns) -> ClusterSummary | None:
    """Compute only the mean silhouettes. Returns None if `vectors` are too similar to cluster."""
    if not (clusterings := sweep_kmedoids(vectors, [k] if k else CLUSTER_COUNTS)):
        return None
    curve = {count: clustering.silhouette for count, clustering in clusterings.items()}
    k = find_elbow(curve)
    by_column = {name: _compute_column_silhouette(vectors, columns[name]) for name in columns}
    return ClusterSummary(k, curve[k], by_column)


def evaluate_linear_probe(
    vectors: Vectors, values: Sequence[str], groups: Sequence[int]
) -> ProbeResult | None:
    """Cross-validate a logistic regression from `vectors` to `values`, with each group in one fold.

    Returns None unless at least two values occur in enough groups to fill every fold.
    """
    indices = sample_indices(len(values), _MAX_PROBE_IMAGES)
    group_counts = Counter(value for value, _ in {(values[i], groups[i]) for i in indices})
    ranked = sorted(group_counts, key=lambda value: (-group_counts[value], value))
    classes = {
        value for value in ranked[:_MAX_PROBE_CLASSES] if group_counts[value] >= _PROBE_FOLD_COUNT
    }
    if len(classes) < 2:
        return None
    # Imported here because it takes over a second, and only scored columns need it.
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import balanced_accuracy_score
    from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    indices = indices[[values[index] in classes for index in indices]]
    labels = [values[index] for index in indices]
    classifier = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    folds = StratifiedGroupKFold(_PROBE_FOLD_COUNT, shuffle=True, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        predictions = cross_val_predict(
            classifier, vectors[indices], labels, groups=np.take(groups, indices), cv=folds
        )
    accuracy = float(balanced_accuracy_score(labels, predictions))
    return ProbeResult(accuracy, 1 / len(classes), len(classes), len(indices))


def _compute_column_silhouette(vectors: Vectors, values: Sequence[str]) -> float:
    if not (indices := [index for index, value in enumerate(values) if value]):
        return 0.0
    return float(compute_silhouettes(vectors[indices], np.take(values, indices)).mean())


def _analyze_column(
    vectors: Vectors,
    columns: Columns,
    name: str,
    cluster_labels: Labels,
    medoids: Sequence[int],
    groups: Sequence[int],
) -> ColumnAnalysis:
    other_columns = dict(columns)
    values = other_columns.pop(name)
    indices = [index for index, value in enumerate(values) if value]
    members_by_value, silhouettes = defaultdict(list), np.zeros(len(values))
    for index in indices:
        members_by_value[values[index]].append(index)
    labeled_vectors, labels = vectors[indices], [values[index] for index in indices]
    silhouettes[indices] = compute_silhouettes(labeled_vectors, labels)
    medoid_counts, entries = Counter(values[index] for index in medoids), []
    ranked = sorted(members_by_value.items(), key=lambda pair: (-len(pair[1]), pair[0]))
    for rank, (value, members) in enumerate(ranked):
        overlaps, explained_by = _find_overlaps(
            members, cluster_labels, other_columns if rank < _MAX_EXPLAINED_VALUES else {}
        )
        silhouette = float(silhouettes[members].mean())
        entries.append(
            ValueAnalysis(
                value, len(members), silhouette, medoid_counts[value], overlaps, explained_by
            )
        )
    probe = evaluate_linear_probe(labeled_vectors, labels, [groups[index] for index in indices])
    return ColumnAnalysis(float(silhouettes[indices].mean()), len(indices), entries, probe)


def _find_overlaps(
    members: list[int], cluster_labels: Labels, candidate_columns: Columns
) -> tuple[list[ClusterOverlap], str | None]:
    """Return the main clusters of the images `members`, and the column that best separates them."""
    min_size = max(_MIN_OVERLAP_SIZE, _MIN_OVERLAP_FRACTION * len(members))
    sizes = Counter(cluster_labels[members].tolist()).most_common()
    overlaps = [ClusterOverlap(cluster, size) for cluster, size in sizes if size >= min_size]
    if len(overlaps) < 2:
        return overlaps, None
    from sklearn.metrics import adjusted_mutual_info_score

    indices = np.compress(
        np.isin(cluster_labels[members], [overlap.cluster for overlap in overlaps]), members
    )
    indices = indices[sample_indices(len(indices), _MAX_EXPLANATION_IMAGES)]
    labels = cluster_labels[indices]
    best_score, best_overlaps, best_column = _MIN_MUTUAL_INFORMATION, overlaps, None
    for name, column in candidate_columns.items():
        values = np.array([column[index] for index in indices])
        if len(set(values)) > min(_MAX_EXPLANATION_CARDINALITY, len(values) / 4):
            continue  # a column of names or IDs separates any two clusters
        annotated = [
            replace(overlap, mostly=_find_majority(values[labels == overlap.cluster].tolist()))
            for overlap in overlaps
        ]
        score = adjusted_mutual_info_score(values, labels)
        if len({overlap.mostly for overlap in annotated} - {None}) > 1 and score > best_score:
            best_score, best_overlaps, best_column = score, annotated, name
    return best_overlaps, best_column


def _find_majority(values: list[str]) -> str | None:
    [(value, count)] = Counter(values).most_common(1)
    return (value or "none") if count > len(values) / 2 else None
