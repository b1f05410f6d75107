import numpy as np

from cutline.classification.ensemble import count_votes


def test_majority_wins_and_mean_probability_breaks_a_tie():
    confident, uncertain = [[0.9, 0.1], [0.9, 0.1]], [[0.4, 0.6], [0.6, 0.4]]
    votes = count_votes(np.array([confident, uncertain]))
    assert (votes.labels.tolist(), votes.agreements.tolist()) == ([0, 0], [0.5, 1])
    assert count_votes(np.array([confident, uncertain, uncertain])).labels.tolist() == [1, 0]
