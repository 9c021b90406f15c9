import numpy as np
import pytest

from tests.methods.problems import fit_ranker, make_clusters


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "dot"])
@pytest.mark.parametrize("push", [0, 0.5, 2])
def test_rocchio_ranks_by_similarity_to_the_moved_query(metric, push):
    vectors = make_clusters(50)[0].astype(np.float64)
    scores = fit_ranker("rocchio", vectors, {0: 1, 4: 0.5, 1: 0, 2: 0}, metric=metric, push=push).scores
    if metric == "cosine":
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    positive, negative = (2 * vectors[0] + vectors[4]) / 3, vectors[[1, 2]].mean(axis=0)
    query = positive + push * (positive - negative)
    expected = -np.linalg.norm(vectors - query, axis=1) if metric == "euclidean" else vectors @ query
    assert scores.argsort().tolist() == expected.argsort().tolist()
