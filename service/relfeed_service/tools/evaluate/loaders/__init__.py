"""Loads a data set from files, or a built-in one by name.

`vector_files` reads the items through `arrays` (NumPy, IDX) or through a table: `tables` and `delimited`
parse it, `columns` assigns roles, and `cells` converts the values. `queries` reads queries and judgments.
"""

from dataclasses import replace
from pathlib import Path

from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer

from relfeed_service.tools.evaluate.datasets import (
    BUILT_IN_DATASETS,
    ClassLabels,
    Dataset,
    EvaluationError,
    JudgedQuery,
)
from relfeed_service.tools.evaluate.loaders import queries, vector_files
from relfeed_service.tools.evaluate.loaders.arrays import NpzArchive
from relfeed_service.tools.evaluate.loaders.load_options import LoadOptions
from relfeed_service.tools.evaluate.loaders.queries import QueryData
from relfeed_service.tools.evaluate.loaders.tables import remove_compression_suffix
from relfeed_service.tools.evaluate.loaders.vector_files import VectorFile, prefix_errors


def load_dataset(source: str, options: LoadOptions) -> Dataset:
    """Return the data set at the path `source`, or the built-in one of that name."""
    if source in BUILT_IN_DATASETS:
        if options.labels_path or options.qrels_path or options.scores_array:
            raise EvaluationError(f"--labels, --qrels and --scores do not apply to {source}")
        dataset = BUILT_IN_DATASETS[source]()
        return replace(dataset, metric=options.metric or dataset.metric)
    if not Path(source).is_file():
        raise EvaluationError(
            f"{source}: no such file. Built in: {', '.join(BUILT_IN_DATASETS)} and, alone, circles"
        )
    with prefix_errors(source):
        return _load_file(Path(source), options)


def _load_file(path: Path, options: LoadOptions) -> Dataset:
    has_npz_queries = False
    if vector_files.get_format_suffix(path) == ".npz" and not (options.qrels_path or options.labels_path):
        with NpzArchive(path) as archive:
            has_npz_queries = archive.find_name("qrels") is not None
    if options.scores_array and not has_npz_queries:
        raise EvaluationError("--scores requires an .npz file with the arrays `queries` and `qrels`")
    has_queries = has_npz_queries or options.qrels_path is not None
    items = vector_files.read_vector_file(
        path, options, needs_labels=not (has_queries or options.labels_path)
    )

    relevance: ClassLabels | list[JudgedQuery]
    if has_queries:
        data, origin = _read_query_data(path, items, options)
        relevance, omissions = queries.join_query_data(
            data, items.vectors.shape[1], options.min_relevant_grade
        )
        remarks = [origin, *items.remarks, *omissions]
    elif options.labels_path is not None:
        with prefix_errors(f"--labels {options.labels_path}"):
            labels, origin = vector_files.read_labels_file(options.labels_path, items, options)
            relevance, remarks = ClassLabels.from_values(labels, len(items.vectors)), [origin, *items.remarks]
    else:
        assert items.labels is not None
        relevance, remarks = ClassLabels.from_values(items.labels, len(items.vectors)), items.remarks

    tfidf = None
    if items.term_counts is not None:
        tfidf = sparse.csr_array(TfidfTransformer(sublinear_tf=True).fit_transform(items.term_counts))
    name = path.name.partition("-images")[0] if "ubyte" in path.name else remove_compression_suffix(path).stem
    metric = options.metric or items.metric or "cosine"
    return Dataset(name, items.vectors, relevance, metric, "; ".join(remarks), tfidf)


def _read_query_data(path: Path, items: VectorFile, options: LoadOptions) -> tuple[QueryData, str]:
    """Return the queries, and a remark that names the source of the engine's scores."""
    if options.qrels_path is None:
        with NpzArchive(path) as archive:
            data = queries.read_npz_queries(archive, len(items.vectors), options.scores_array)
            if scores_name := options.scores_array or archive.find_name("scores"):
                return data, f"engine scores from array {scores_name!r}"
            return data, "no engine scores" + " (--scores bm25 uses that array)" * bool(
                archive.find_name("bm25")
            )

    row_by_item_id = _index_rows(items, options.ids_path, "--ids", "items")
    with prefix_errors(f"--qrels {options.qrels_path}"):
        grades = queries.read_trec_qrels(options.qrels_path)
    vectors = engine_results = None
    if options.query_vectors_path is not None:
        with prefix_errors(f"--query-vectors {options.query_vectors_path}"):
            query_options = LoadOptions(decimal_mark=options.decimal_mark, qrels_path=options.qrels_path)
            file = vector_files.read_vector_file(
                options.query_vectors_path, query_options, needs_labels=False
            )
            query_ids = _index_rows(file, options.query_ids_path, "--query-ids", "queries")
            vectors = dict(zip(query_ids, file.vectors, strict=True))
    if options.run_path is not None:
        with prefix_errors(f"--run {options.run_path}"):
            engine_results = queries.read_trec_run(options.run_path, row_by_item_id)
    origin = "no engine scores" if engine_results is None else "engine scores from --run"
    return QueryData(row_by_item_id, grades, vectors, engine_results), origin


def _index_rows(file: VectorFile, ids_path: Path | None, flag: str, noun: str) -> dict[str, int]:
    """Return the row of each id. Row numbers are no default: TREC collections often count from 1."""
    if ids_path is not None:
        with prefix_errors(f"{flag} {ids_path}"):
            return queries.index_ids(vector_files.read_ids_file(ids_path), len(file.vectors), noun)
    if file.ids is None:
        raise EvaluationError(
            f"the {noun} have no ids: add an array `ids` or a column `id`, or specify {flag} FILE"
        )
    return queries.index_ids(file.ids, len(file.vectors), noun)
