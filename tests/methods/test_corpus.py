import numpy as np
import pytest
from scipy import sparse

from relfeed_service.methods.arrays import to_dense
from relfeed_service.methods.corpus import Block, Corpus, Part
from relfeed_service.methods.points import LinearFunction
from tests.methods.problems import METRICS, fit_model, make_training_data

VECTORS = np.random.default_rng(0).normal(size=(3000, 50)).astype(np.float32)
VECTORS[7] = 0
every_format = pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])


def split_into_parts(vectors, convert):
    """Return a corpus of half of one block, a few rows of another and all of a third, and its vectors."""
    rows = [np.arange(1, 2000, 2), np.array([2001, 2400]), np.arange(2500, 3000)]
    blocks = [Block({"": convert(matrix)}) for matrix in (vectors[:2000], vectors, vectors[2500:])]
    return Corpus(list(map(Part, blocks, [*rows[:2], None], strict=True))), vectors[np.concatenate(rows)]


@every_format
def test_take_rows_across_parts_keeps_the_requested_order(convert):
    corpus, expected = split_into_parts(VECTORS, convert)
    rows = np.random.default_rng(1).permutation(corpus.item_count)
    np.testing.assert_array_equal(to_dense(corpus.take_rows(rows)[""]), expected[rows])


@every_format
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("scale", [np.float32(1), np.float32(1e-25), np.float32(1e25), np.float64(1e200)])
def test_scan_at_any_scale_agrees_with_the_projected_points(convert, metric, standardize, scale):
    check_scan(VECTORS * scale, convert, metric, standardize)


@pytest.mark.parametrize("metric", METRICS)
def test_scan_far_from_the_origin_agrees_with_the_projected_points(metric):
    check_scan(VECTORS.astype(float) + 1e8, np.asarray, metric, False)


def check_scan(vectors, convert, metric, standardize):
    corpus, all_vectors = split_into_parts(vectors, convert)
    dataset = make_training_data(corpus, metric=metric, standardize=standardize).dataset
    points = to_dense(dataset.project_vectors({"": all_vectors}).matrices[0])
    assert np.square(points).sum(axis=1).mean() == pytest.approx(1, abs=0.01)
    curvature = -0.5 * (metric == "euclidean")
    expected = points @ points[0] + curvature * np.square(points).sum(axis=1) + 2
    values = dataset.evaluate_function(LinearFunction((points[0],), (curvature,), 2))
    np.testing.assert_allclose(values, expected, atol=1e-4)


@pytest.mark.parametrize("metric", METRICS)
def test_model_after_excluded_rows_are_zeroed_is_unchanged(metric):
    vectors = VECTORS + 3
    corpus = Corpus([Part(Block({"": vectors}), np.arange(400, 3000))])

    def get_scores():
        return fit_model(
            corpus, {0: 1, 1: 0}, VECTORS[:1] + 3, method=("top", "svm"), metric=metric
        ).result.scores

    expected = get_scores()
    vectors[:400] = 0
    np.testing.assert_array_equal(get_scores(), expected)
