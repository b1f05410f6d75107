import numpy as np
import pytest
from sklearn.metrics import accuracy_score, confusion_matrix, recall_score

from cutline.classification.classifier import ClassPrediction
from cutline.classification.metrics import compute_classification_metrics


def test_metrics_match_scikit_learn_and_count_unsure_as_an_error():
    rng = np.random.default_rng(0)
    labels, top_classes = rng.choice(list("abc"), (2, 90)).tolist()
    agreements = rng.random(90)
    predicted = np.where(agreements < 0.2, "unsure", top_classes).tolist()
    predictions = list(map(ClassPrediction, predicted, [0.9] * 90, agreements, top_classes))
    metrics = compute_classification_metrics(labels, predictions)
    assert metrics.accuracy.value == accuracy_score(labels, predicted)
    expected_recalls = recall_score(labels, predicted, labels=list("abc"), average=None)
    assert [recall.value for recall in metrics.recall.values()] == pytest.approx(expected_recalls)
    assert metrics.confusion["a"]["b"] == confusion_matrix(labels, predicted)[0, 1]
    assert metrics.coverage[-1] == (1, accuracy_score(labels, top_classes))
    assert metrics.calibration_error == pytest.approx(0.9 - metrics.coverage[-1][1])
