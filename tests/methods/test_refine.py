import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from tests.methods.problems import METRICS, every_ranker, fit_model, make_clusters

VECTORS, CLASSES, _ = make_clusters(600, 24, class_count=10, spread=1.3)


def compute_average_precision(query, metric, target_class):
    similarities = {
        "cosine": VECTORS @ query / np.linalg.norm(VECTORS, axis=1),
        "euclidean": -np.linalg.norm(VECTORS - query, axis=1),
        "dot": VECTORS @ query,
    }
    return average_precision_score(target_class == CLASSES, similarities[metric])


@every_ranker
@pytest.mark.parametrize("metric", METRICS)
def test_refined_query_in_plain_search_beats_the_query_and_the_average_vector(method, metric):
    precisions = []
    for target in range(10):
        relevant, irrelevant = target + np.arange(0, 40, 10), target + np.arange(1, 8)
        labels = dict.fromkeys(relevant[1:], 1.0) | dict.fromkeys(irrelevant, 0.0)
        model = fit_model(VECTORS, labels, [VECTORS[target]], method=method, metric=metric)
        average = 2 * VECTORS[relevant].mean(axis=0) - VECTORS[irrelevant].mean(axis=0)
        queries = model.compute_refined_query()[""][0], VECTORS[target], average
        precisions.append([compute_average_precision(query, metric, target) for query in queries])
    assert np.mean(precisions, axis=0).argmax() == 0


@pytest.mark.parametrize("standardize", [False, True])
def test_refined_query_is_in_the_units_of_the_vectors(standardize):
    def compute_query(vectors):
        labels = {row: CLASSES[row] == 0 for row in [10, 20, 30, *range(1, 8)]}
        model = fit_model(vectors, labels, vectors[:1], method=("top", "rocchio"), standardize=standardize)
        return model.compute_refined_query()[""]

    np.testing.assert_allclose(
        (compute_query(VECTORS * 64 + 128) - 128) / 64, compute_query(VECTORS), atol=1e-3
    )
