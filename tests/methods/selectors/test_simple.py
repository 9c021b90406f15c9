import numpy as np

from relfeed_service.methods.base import RankerResult, SelectionRequest
from relfeed_service.methods.duplicates import QuestionCandidates
from relfeed_service.methods.selectors.simple import select_near_boundary, select_random, select_top
from tests.methods.problems import make_clusters, make_training_data

VECTORS, SCORES = make_clusters(6)[0], np.array([9.0, 0.4, 3.0, 1.1, -2.0, 3.0])


def run_selector(selector, count, boundary=None, **parameters):
    data = make_training_data(VECTORS, {0: 1}, **parameters)
    candidates = QuestionCandidates(data.dataset, np.arange(6) > 0, data.labels.rows)
    return selector(data, SelectionRequest(RankerResult(SCORES, None, boundary), SCORES, candidates, count))


def test_top_selects_the_best_candidates_and_breaks_ties_by_row():
    assert run_selector(select_top, 3).rows.tolist() == [2, 5, 3]


def test_svm_active_selects_nearest_to_the_boundary():
    selection = run_selector(select_near_boundary, 2, boundary=1.0)
    assert (selection.rows.tolist(), selection.fallback_reason) == ([3, 1], "")


def test_svm_active_without_a_boundary_selects_the_top_and_reports_it():
    selection = run_selector(select_near_boundary, 2)
    assert selection.rows.tolist() == [2, 5]
    assert "top hits" in selection.fallback_reason


def test_random_over_many_seeds_is_uniform():
    rows = [run_selector(select_random, 1, seed=seed).rows[0] for seed in range(500)]
    assert (np.bincount(rows)[1:] > 70).all()
