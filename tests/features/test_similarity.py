import numpy as np

from cutline.features import similarity


def test_blockwise_neighbors_match_the_full_cosine_matrix(monkeypatch):
    monkeypatch.setattr(similarity, "_BLOCK_SIZE", 16)
    vectors = similarity.normalize_vectors(np.random.default_rng(0).normal(size=(50, 8)))
    cosine_matrix = vectors @ vectors.T
    neighbors = np.argsort(-cosine_matrix)[:, 1:4]
    expected = {tuple(sorted((index, other))) for index in range(50) for other in neighbors[index]}
    pairs, cosines = similarity.find_nearest_pairs(vectors, 3)
    assert set(map(tuple, pairs)) == expected
    assert np.allclose(cosines, cosine_matrix[tuple(pairs.T)], atol=1e-6)
