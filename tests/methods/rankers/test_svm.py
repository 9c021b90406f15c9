import numpy as np
import pytest
from sklearn.svm import SVC

from relfeed_service.methods.rankers import svm
from tests.methods.problems import fit_ranker, make_clusters, run_with_expired_deadline


@pytest.mark.parametrize(("kernel", "name", "cost"), [("gaussian", "rbf", 3.0), ("linear", "linear", 1e-3)])
def test_svm_matches_scikit_learn_on_the_raw_vectors(kernel, name, cost):
    vectors, classes, _ = make_clusters(80, spread=1.5)
    vectors, relevant, confidence = 5 * vectors + 2, classes[:30] == 0, np.linspace(0.6, 1, 30)
    grades = np.where(relevant, confidence, 1 - confidence)
    result = fit_ranker("svm", vectors, enumerate(grades), kernel=kernel, kernel_width=900, svm_c=cost)
    expected = SVC(C=cost, kernel=name, gamma=1 / 900, tol=1e-6).fit(vectors[:30], relevant, confidence)
    np.testing.assert_allclose(result.scores, expected.decision_function(vectors), atol=5e-3)
    assert (result.boundary, result.fallback_reason, result.parameters["svm_c"]) == (0, "", cost)


def test_svm_on_many_overlapping_labels_matches_scikit_learn():
    vectors, classes, _ = make_clusters(600, 5, spread=1.5)
    result = fit_ranker("svm", vectors, enumerate(classes[:500] == 0), kernel_width=20)
    expected = SVC(C=svm.DEFAULT_C, gamma=1 / 20, tol=1e-6).fit(vectors[:500], classes[:500] == 0)
    np.testing.assert_allclose(result.scores, expected.decision_function(vectors), atol=1e-2)


def test_svm_at_its_iteration_limit_reports_a_fallback(monkeypatch):
    monkeypatch.setattr(svm, "MAX_ITERATIONS", 2)
    vectors, classes, _ = make_clusters(60, spread=1.5)
    assert "did not converge" in fit_ranker("svm", vectors, enumerate(classes == 0)).fallback_reason


def test_svm_solver_after_the_deadline_raises_timeout_error():
    with pytest.raises(TimeoutError):
        run_with_expired_deadline(lambda: svm.solve_dual(np.eye(2), np.array([1.0, -1]), np.ones(2)))
