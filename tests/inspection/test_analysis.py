import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score

from cutline.errors import CutlineError
from cutline.features.similarity import normalize_vectors
from cutline.inspection.analysis import analyze_clusters, evaluate_linear_probe
from cutline.inspection.scatter_plot import project_pca, project_umap


def create_blobs(count, class_count):
    rng = np.random.default_rng(0)
    labels = np.arange(count) % class_count
    points = rng.normal(size=(class_count, 24))[labels] + 0.2 * rng.normal(size=(count, 24))
    return normalize_vectors(points.astype(np.float32)), labels


def test_medoids_of_a_sample_recover_the_classes_of_all_vectors(monkeypatch):
    monkeypatch.setattr("cutline.evaluation.clustering.MAX_CLUSTERED_VECTORS", 150)
    vectors, labels = create_blobs(900, 9)
    analysis = analyze_clusters(vectors, list(map(str, range(900))), None, {}, [], range(900))
    assert (analysis.k, len(set(zip(analysis.labels, labels, strict=True)))) == (9, 9)


def test_more_clusters_than_distinct_vectors_is_an_error():
    vectors = np.tile(create_blobs(4, 4)[0], (10, 1))
    with pytest.raises(CutlineError, match="too few or too similar for 5"):
        analyze_clusters(vectors, ["a"] * 40, 5, {}, [], range(40))


def test_split_value_is_explained_by_the_column_that_separates_it():
    vectors, labels = create_blobs(120, 4)
    types = np.array(["fire", "fire", "water", "grass"])[labels]
    types[[2, 6]] = "rare", ""
    columns = {
        "type": types.tolist(),
        "name": list(map(str, range(120))),
        "noise": np.random.default_rng(0).choice(["a", "b"], 120).tolist(),
        "style": np.array(["old", "new", "old", "old"])[labels].tolist(),
    }
    analysis = analyze_clusters(vectors, columns["name"], 4, columns, ["type"], range(120))
    column = analysis.by["type"]
    fire, *others = column.values
    assert (column.pictures, fire.pictures, fire.medoids) == (119, 60, 2)
    assert (fire.explained_by, {part.mostly for part in fire.parts}) == ("style", {"old", "new"})
    assert [(entry.value, entry.medoids, entry.explained_by) for entry in others] == [
        ("grass", 1, None),
        ("water", 1, None),
        ("rare", 0, None),
    ]
    assert (column.probe.accuracy, column.probe.values) == (1, 3)


def test_probe_keeps_duplicates_in_one_fold():
    vectors, values = np.tile(create_blobs(24, 24)[0], (5, 1)), ["a", "b"] * 60
    assert evaluate_linear_probe(vectors, values, range(120)).accuracy > 0.9
    assert evaluate_linear_probe(vectors, values, [*range(24)] * 5).accuracy < 0.7


def test_pca_matches_scikit_learn():
    vectors, _ = create_blobs(36, 3)
    assert project_pca(vectors) == pytest.approx(PCA(2).fit_transform(vectors), abs=1e-4)


def test_umap_separates_the_classes(monkeypatch):
    monkeypatch.setattr("numba.config.DISABLE_JIT", 1)  # compiling UMAP takes most of a minute
    vectors, labels = create_blobs(36, 3)
    assert silhouette_score(project_umap(vectors), labels) > 0.5
