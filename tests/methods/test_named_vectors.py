"""Sparse and named vectors, for every method."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

from relfeed_service.methods.arrays import to_dense
from tests.methods.problems import (
    METRICS,
    every_method,
    every_ranker,
    fit_model,
    fit_ranker,
    get_ranking,
    make_clusters,
    select_questions,
)

DENSE, CLASSES, CENTERS = make_clusters(200, 40, spread=1.0)
MOSTLY_ZERO = np.where(DENSE > 0.8, DENSE, 0)
NOISE = np.random.default_rng(1).normal(size=(200, 40)).astype(np.float32)
LABELS = dict(enumerate(CLASSES[:16] == 0))


def widen(matrix, column_count=1_000_000):
    matrix = sparse.csr_array(matrix)
    columns = matrix.indices * (column_count // matrix.shape[1])
    return sparse.csr_array((matrix.data, columns, matrix.indptr), (matrix.shape[0], column_count))


@every_method
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("options", [{}, {"kernel": "linear"}, {"standardize": True}], ids=str)
def test_method_on_a_sparse_matrix_gives_the_result_of_its_dense_form(method, metric, options):
    expected, model = (
        fit_model(vectors, LABELS, MOSTLY_ZERO[:1] + 0.1, method=method, metric=metric, **options)
        for vectors in (MOSTLY_ZERO, sparse.csr_array(MOSTLY_ZERO))
    )
    scores = get_ranking(expected).scores
    np.testing.assert_allclose(
        np.diff(get_ranking(model).scores), np.diff(scores), atol=1e-3 * np.ptp(scores)
    )
    assert select_questions(model).rows.tolist() == select_questions(expected).rows.tolist()
    query = to_dense(model.compute_refined_query()[""])
    np.testing.assert_allclose(query, expected.compute_refined_query()[""], atol=2e-3)


@every_method
def test_method_on_a_million_sparse_columns_keeps_them_sparse(method):
    vectors = {"terms": widen(MOSTLY_ZERO), "embedding": DENSE}
    tracemalloc.start()
    model = fit_model(vectors, LABELS, {"terms": vectors["terms"][:1]}, method=method, metric="cosine")
    select_questions(model)
    query, (scores, _) = model.compute_refined_query(), model.score_vectors(vectors)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 80e6
    assert (CLASSES[get_ranking(model, 30).rows] == 0).mean() >= 0.9
    assert (CLASSES[np.argsort(-scores)[:30]] == 0).all()
    assert query["terms"].shape == (1, 1_000_000)
    assert query["terms"].nnz <= 40


@every_ranker
@pytest.mark.parametrize("metric", METRICS)
def test_ranker_on_named_vectors_ignores_the_scale_of_each_name(method, metric):
    first, second = (
        fit_model(
            {"a": DENSE * scale, "b": NOISE / scale}, LABELS, method=method, metric=metric
        ).result.scores
        for scale in (1, 3e4)
    )
    np.testing.assert_allclose(second, first, atol=2e-3 * np.ptp(first))


@pytest.mark.parametrize("ranker", ["laprls", "ridge", "svm", "bmpm", "rocchio"])
def test_ranker_of_the_papers_on_named_vectors_equals_their_normalized_concatenation(ranker):
    vectors = {"a": DENSE, "b": sparse.csr_array(MOSTLY_ZERO[::-1] * 50)}
    halves = [to_dense(matrix) for matrix in vectors.values()]
    joined = np.hstack([half / np.linalg.norm(half, axis=1, keepdims=True) for half in halves])
    scores, expected = (
        fit_ranker(ranker, form, LABELS, metric="cosine", kernel_width=1.5).scores
        for form in (vectors, joined)
    )
    np.testing.assert_allclose(scores, expected, atol=1e-3 * np.ptp(expected))


@every_ranker
def test_query_on_one_name_before_any_label_ranks_by_that_name(method):
    model = fit_model({"a": DENSE, "b": NOISE}, (), {"a": CENTERS[:1]}, method=method)
    assert (
        get_ranking(model, 50).rows.tolist()
        == np.linalg.norm(DENSE - CENTERS[0], axis=1).argsort()[:50].tolist()
    )


@every_method
def test_query_with_different_row_counts_by_name_finds_every_class(method):
    query = {"a": CENTERS[:2], "b": NOISE[:3]}
    model = fit_model({"a": DENSE, "b": NOISE}, (), query, negative={"a": CENTERS[2:3]}, method=method)
    assert set(CLASSES[get_ranking(model, 60).rows]) >= {0, 1}
    assert len(select_questions(model).rows) == 5


@pytest.mark.parametrize("goal", ["rank", "find"])
def test_auto_with_a_misleading_name_learns_to_ignore_it(goal):
    vectors, classes, _ = make_clusters(1000, 40, class_count=5, spread=2.0)
    unrelated = np.random.default_rng(2).permutation(make_clusters(1000, 40, class_count=30, seed=3)[0])

    def compute_precision(named_vectors, ranker="auto"):
        precisions = []
        for target in range(3):
            model = fit_model(
                named_vectors, enumerate(classes[:80] == target), method=("top", ranker), goal=goal
            )
            precisions.append((classes[get_ranking(model, 184).rows] == target).mean())
        return np.mean(precisions)

    precision = compute_precision({"useful": vectors, "unrelated": 1000 * unrelated})
    assert precision > 0.95 * compute_precision(vectors)
    assert precision > compute_precision({"useful": vectors, "unrelated": unrelated}, "ridge") + 0.05
