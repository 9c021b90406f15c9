"""Judged queries, as .npz arrays and as TREC files; and reviews for the screening protocol."""

import gzip

import numpy as np
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer

from relfeed_service.tools.evaluate.datasets import EvaluationError
from relfeed_service.tools.evaluate.loaders import load_dataset
from relfeed_service.tools.evaluate.loaders.load_options import LoadOptions
from tests.tools.evaluate.samples import CODES, FEATURES, IDS, NAMES, format_rows, load_file, write_file

QUERIES = FEATURES[:2] + 1
QRELS = np.array([[0, 3, 2], [0, 4, 0], [0, 5, 1], [1, 7, 1]])
SCORES = np.where(np.arange(24) < 10, np.arange(48).reshape(2, 24) % 7, np.nan)
DOCUMENT_IDS, QUERY_IDS = np.char.add("doc-", IDS.astype(str)), np.array(["q1", "q2"])
TREC_QRELS = format_rows(([QUERY_IDS[q], 0, DOCUMENT_IDS[row], grade] for q, row, grade in QRELS), " ")
TREC_RUN = format_rows(
    (
        [QUERY_IDS[q], "Q0", DOCUMENT_IDS[row], 1, SCORES[q, row], "bm25"]
        for q in (1, 0)
        for row in range(9, -1, -1)
    ),
    " ",
)


def assert_queries_loaded(dataset):
    first, second = dataset.relevance
    np.testing.assert_array_equal(dataset.features, FEATURES)
    np.testing.assert_array_equal([first.vector, second.vector], QUERIES)
    assert (first.qrels.rows.tolist(), first.qrels.gains.tolist()) == ([3, 5], [2, 1])
    assert second.qrels.rows.tolist() == [7]
    np.testing.assert_array_equal(second.engine_result.rows, range(10))
    np.testing.assert_array_equal(second.engine_result.scores, SCORES[1, :10])


def load_npz(tmp_path, options=LoadOptions(), **arrays):  # noqa: B008
    np.savez(tmp_path / "a.npz", **{"features": FEATURES, "queries": QUERIES, "qrels": QRELS} | arrays)
    return load_dataset(str(tmp_path / "a.npz"), options)


@pytest.mark.parametrize(
    "arrays",
    [
        {},
        {"qrels": QRELS.astype(float), "ids": IDS},
        {"qrels": sparse.coo_array((QRELS[:, 2], QRELS[:, :2].T), shape=(2, 24)).toarray()},
        {
            "qrels": np.column_stack([QUERY_IDS[QRELS[:, 0]], DOCUMENT_IDS[QRELS[:, 1]], QRELS[:, 2]]),
            "ids": DOCUMENT_IDS,
            "query_ids": QUERY_IDS,
        },
    ],
    ids=["triples", "floats", "matrix", "text ids"],
)
def test_npz_queries_load(tmp_path, arrays):
    assert_queries_loaded(load_npz(tmp_path, scores=SCORES, **arrays))


def test_npz_pairs_have_grade_1_and_other_scores_need_option(tmp_path):
    dataset = load_npz(tmp_path, qrels=QRELS[:, :2], bm25=SCORES)
    assert dataset.relevance[0].qrels.gains.tolist() == [1, 1, 1]
    assert dataset.relevance[0].engine_result is None and "--scores bm25" in dataset.load_summary
    assert_queries_loaded(load_npz(tmp_path, LoadOptions(scores_array="bm25"), bm25=SCORES))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"qrels": QRELS + np.array([1, 1, 0])}, r"\[2, 8, 1\].*row numbers from 0"),
        ({"qrels": QRELS[:, 0]}, "columns query, item"),
        ({"qrels": QRELS * [1, 1, np.nan]}, "NaN"),
        ({"qrels": QRELS * [1, 1, 0]}, "no relevant item: 2"),
        ({"qrels": QRELS[:0]}, "no entries"),
        ({"ids": np.arange(1, 25)}, "row numbers or values of `ids`"),
        ({"queries": QUERIES[:, :2]}, "queries have 2 dimensions, but the items have 3"),
        ({"queries": QUERIES * np.nan}, "row 0 .* of the queries"),
        ({"scores": SCORES.T}, r"in the shape \(2, 24\)"),
    ],
)
def test_invalid_npz_queries_raise_error_with_cause(tmp_path, arrays, cause):
    with pytest.raises(EvaluationError, match=cause):
        load_npz(tmp_path, **arrays)


@pytest.fixture
def load_trec(tmp_path):
    """Return a function that loads TREC files, with the documents in a table and the queries in an .npz."""
    rows = ([item_id, *vector] for item_id, vector in zip(DOCUMENT_IDS, FEATURES, strict=True))
    documents = write_file(tmp_path / "documents.csv", format_rows([["docno", "a", "b", "c"], *rows]))
    np.savez(tmp_path / "queries.npz", embeddings=QUERIES, ids=QUERY_IDS)

    def load_files(qrels=TREC_QRELS, run=TREC_RUN, source=documents, **options):
        defaults = {
            "qrels_path": write_file(tmp_path / "qrels", qrels),
            "run_path": write_file(tmp_path / "run.gz", gzip.compress(run.encode())),
            "query_vectors_path": tmp_path / "queries.npz",
        }
        return load_dataset(str(source), LoadOptions(**defaults | options))

    return load_files


@pytest.mark.parametrize(
    "qrels",
    [
        TREC_QRELS,
        "\ufeff# judged in 2024\n\n" + TREC_QRELS.replace(" ", " \t").replace("\n", " \r\n") * 2,
        "query-id\tcorpus-id\tscore\n" + TREC_QRELS.replace(" 0 ", "\t"),
    ],
    ids=["TREC", "untidy", "BEIR"],
)
def test_trec_files_load(load_trec, qrels):
    assert_queries_loaded(load_trec(qrels))


def test_npy_vectors_require_ids_file(load_trec, tmp_path):
    np.save(tmp_path / "x.npy", FEATURES)
    np.save(tmp_path / "q.npy", QUERIES)
    options = {"source": tmp_path / "x.npy", "query_vectors_path": tmp_path / "q.npy"}
    with pytest.raises(EvaluationError, match="--ids FILE"):
        load_trec(**options)
    options["ids_path"] = write_file(tmp_path / "ids.txt", "\n".join(DOCUMENT_IDS))
    with pytest.raises(EvaluationError, match="--query-ids FILE"):
        load_trec(**options)
    assert_queries_loaded(load_trec(**options, query_ids_path=write_file(tmp_path / "q.txt", "q1\nq2\n")))
    with pytest.raises(EvaluationError, match="two of the queries have the id 'q1'"):
        load_trec(**options, query_ids_path=write_file(tmp_path / "q.txt", "q1\nq1\n"))


def test_trec_omissions_are_reported(load_trec):
    dataset = load_trec(TREC_QRELS + "q1 0 absent 3\nq3 0 doc-1001 1\nq4 0 doc-1001 -1\n")
    assert dataset.relevance[0].qrels.ideal_gains.tolist() == [3, 2, 1]
    for remark in (
        "no vector: 1 (such as 'q3')",
        "no relevant item: 1 (such as 'q4')",
        "counted as missed: 1",
    ):
        assert remark in dataset.load_summary
    (query,) = load_trec(min_relevant_grade=2, query_vectors_path=None).relevance
    assert (query.qrels.rows.tolist(), query.vector) == ([3], None)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"qrels": TREC_RUN}, "--qrels .*line 1 .*QUERY 0 DOCUMENT GRADE"),
        ({"run": TREC_QRELS}, "--run .*line 1 .*QUERY Q0 DOCUMENT RANK SCORE TAG"),
        ({"qrels": TREC_QRELS + "q1 doc-1001 1\n"}, "line 5"),
        ({"run": TREC_RUN + "q1 Q0 doc-1162 1 nan x\n"}, "line 21"),
        ({"qrels": TREC_QRELS + "q1 0 doc-1022 1\n"}, "both 2 and 1 for 'doc-1022'"),
        ({"qrels": TREC_QRELS.replace("doc-", "")}, "ids such as '1022', and the items 'doc-1001'"),
        ({"qrels": TREC_QRELS.replace("q", "")}, "no query can be evaluated.*no vector"),
        ({"run": TREC_RUN + "q1 Q0 absent 1 0.5 x\n"}, "retrieves 'absent', which has no vector"),
        ({"qrels": ""}, "no entries"),
    ],
)
def test_invalid_trec_files_raise_error_with_cause(load_trec, files, cause):
    with pytest.raises(EvaluationError, match=cause):
        load_trec(**files)


TITLES = [f"Trial {n} of {name}" for n, name in enumerate(NAMES)]
ABSTRACTS = [f"We gave {n}, {n + 1} or 2.5 mg;\nit worked." * (n % 4 > 0) for n in range(24)]
TEXTS = [f"{title} {abstract}" for title, abstract in zip(TITLES, ABSTRACTS, strict=True)]
EXPECTED_TFIDF = (
    TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, max_df=0.95).fit_transform(TEXTS).toarray()
)


@pytest.mark.parametrize("decisions", [np.array([1, 0, 0]), np.array(["yes", "no", "no"])])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_review_csv_loads_as_tfidf_without_metadata(tmp_path, decisions, delimiter):
    columns = (TITLES, [f'"{text}"' for text in ABSTRACTS], [2001, "", 2003] * 8, decisions[CODES], NAMES)
    rows = [["Title", "Abstract", "year", "label_included", "category"], *zip(*columns, strict=True)]
    dataset = load_file(tmp_path / "review.csv", format_rows(rows, delimiter), is_screening=True)
    assert dataset.features.shape == (24, 0)
    np.testing.assert_allclose(dataset.tfidf.toarray(), EXPECTED_TFIDF)
    np.testing.assert_array_equal(dataset.relevance.codes, CODES > 0)


def test_review_npz_loads_embeddings_and_term_counts(tmp_path):
    counts = CountVectorizer(ngram_range=(1, 2), max_df=0.95).fit_transform(TEXTS)
    arrays = {
        "term_counts": counts.data.astype(np.uint8),
        "term_indices": counts.indices,
        "term_indptr": counts.indptr,
    }
    np.savez(path := tmp_path / "review.npz", features=FEATURES, relevant=CODES == 0, **arrays)
    dataset = load_dataset(str(path), LoadOptions(is_screening=True))
    np.testing.assert_array_equal(dataset.features, FEATURES)
    np.testing.assert_allclose(dataset.tfidf.toarray(), EXPECTED_TFIDF)
    np.savez(path, features=FEATURES, relevant=CODES == 0, **arrays | {"term_indices": -counts.indices})
    with pytest.raises(EvaluationError, match="not a CSR matrix"):
        load_dataset(str(path), LoadOptions(is_screening=True))
