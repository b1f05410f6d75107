import kmedoids
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import pairwise_distances, silhouette_samples

from cutline.evaluation import clustering
from cutline.evaluation.clustering import (
    assign_clusters,
    compute_silhouettes,
    find_elbow,
    sweep_kmedoids,
)
from cutline.features.similarity import normalize_vectors


def create_blobs(count, group_count, std=0.2, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % group_count
    points = rng.normal(size=(group_count, 24))[labels] + std * rng.normal(size=(count, 24))
    return normalize_vectors(points.astype(np.float32)), labels


@given(st.integers(0, 999), st.integers(2, 25), st.sampled_from([0.1, 1, 10]))
def test_silhouettes_match_scikit_learn(seed, group_count, std):
    vectors, labels = create_blobs(40, group_count, std, seed)  # some groups have one member
    vectors[0], vectors[1] = 0, vectors[2]
    expected = silhouette_samples(vectors.astype(float), labels, metric="cosine")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clustering, "_BLOCK_ROWS", 16)
        assert compute_silhouettes(vectors, labels.astype(str)) == pytest.approx(expected, abs=1e-5)


def test_sweep_loss_is_within_one_percent_of_fasterpam():
    vectors, _ = create_blobs(500, 12, std=1.0)
    distances = pairwise_distances(vectors, metric="cosine")
    clusterings = sweep_kmedoids(vectors)
    assert list(clusterings) == [*range(3, 51)]
    for count, result in clusterings.items():
        assert len(set(result.medoids)) == count
        assert result.loss == pytest.approx(distances[result.medoids].min(0).mean(), abs=1e-5)
        assert 500 * result.loss < 1.01 * kmedoids.fasterpam(distances, count, random_state=0).loss


def test_medoids_fitted_on_a_sample_recover_all_groups(monkeypatch):
    monkeypatch.setattr(clustering, "MAX_CLUSTERED_VECTORS", 150)
    vectors, labels = create_blobs(900, 9)
    clusterings = sweep_kmedoids(vectors)
    k = find_elbow({count: result.silhouette for count, result in clusterings.items()})
    assigned = assign_clusters(vectors, clusterings[k].medoids)
    assert (k, len(set(zip(assigned, labels, strict=True)))) == (9, 9)


def test_elbow_of_silhouette_curves():
    assert find_elbow({3: 0.1, 4: 0.3, 5: 0.38, 6: 0.39, 7: 0.4, 8: 0.41}) == 5
    assert find_elbow({3: 0.5, 4: 0.2, 5: 0.1}) == 3
    assert find_elbow({3: 0.08, 4: 0.02, 5: 0.06, 6: 0.099, 7: 0.1}) == 3
    assert find_elbow({3: 0.1, 4: 0.3, 5: 0.9}) == 5


def test_duplicate_vectors_leave_no_cluster_empty():
    vectors = np.tile(create_blobs(4, 4)[0], (10, 1))
    clusterings = sweep_kmedoids(vectors)
    assert list(clusterings) == [3, 4]
    assert np.bincount(assign_clusters(vectors, clusterings[4].medoids)).tolist() == [10] * 4
