import numpy as np
import pytest

from tests.methods.problems import fit_ranker, make_clusters

VECTORS, _, CENTERS = make_clusters(60)
classifiers = pytest.mark.parametrize("ranker", ["svm", "mpm", "bmpm"])


@pytest.mark.parametrize("ranker", ["laprls", "ridge", "svm", "mpm", "bmpm", "rocchio"])
def test_ranker_without_query_or_labels_keeps_the_order(ranker):
    result = fit_ranker(ranker, VECTORS)
    assert np.ptp(result.scores) == 0
    assert "no query and no labels" in result.fallback_reason


@classifiers
@pytest.mark.parametrize(("grade", "reason"), [(1.0, "no irrelevant example"), (0.0, "no relevant example")])
def test_classifier_with_one_class_reports_a_fallback(ranker, grade, reason):
    result = fit_ranker(ranker, VECTORS, {0: grade, 1: grade})
    assert reason in result.fallback_reason
    assert result.boundary is None
    assert result.worst_case is None


@classifiers
@pytest.mark.parametrize("metric", ["cosine", "euclidean", "dot"])
@pytest.mark.parametrize("options", [{}, {"kernel": "linear"}, {"kernel_width": 1e-3}])
def test_classifier_with_only_a_query_gives_plain_search(ranker, metric, options):
    scores = fit_ranker(ranker, VECTORS, positive=CENTERS[:1], metric=metric, **options).scores
    expected = {
        "cosine": VECTORS @ CENTERS[0] / np.linalg.norm(VECTORS, axis=1),
        "euclidean": -np.linalg.norm(VECTORS - CENTERS[0], axis=1),
        "dot": VECTORS @ CENTERS[0],
    }
    assert scores.argsort().tolist() == expected[metric].argsort().tolist()
