"""Turns a data set and a protocol into a database and trials."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from relfeed_service.methods.arrays import BoolArray, FloatArray, IndexArray
from relfeed_service.tools.evaluate.datasets import (
    ClassLabels,
    Dataset,
    EvaluationError,
    JudgedQuery,
    Qrels,
    ScoredRows,
)
from relfeed_service.tools.evaluate.protocols import Protocol
from relfeed_service.tools.evaluate.similarity import (
    argsort_descending,
    compute_similarity,
    normalize_rows,
    standardize_scores,
)

_HELD_OUT_DIVISOR = 5
_MAX_HELD_OUT_PER_CLASS = 20
_POSITIVE_CLASS_NAMES = ("1", "1.0", "true", "yes", "y", "relevant", "include", "included")


def _make_empty_rows() -> IndexArray:
    return np.zeros(0, np.intp)


@dataclass(frozen=True, eq=False)
class Trial:
    """One search, which is the same for every method. Rows index `Experiment.vectors`."""

    query: FloatArray | None
    qrels: Qrels
    pool: IndexArray  # ascending
    item_count: int  # of the database
    engine_scores: FloatArray | None = None  # one for each pool row
    class_name: str | None = None
    example_rows: IndexArray = field(default_factory=_make_empty_rows)  # labeled before the first round
    mislabeled_rows: IndexArray = field(default_factory=_make_empty_rows)
    skipped_rows: IndexArray = field(default_factory=_make_empty_rows)
    index: int = 0

    @property
    def gains(self) -> FloatArray:
        """The relevance grade of each database row; 0 is irrelevant."""
        gains = np.zeros(self.item_count)
        gains[self.qrels.rows] = self.qrels.gains
        return gains

    @property
    def is_relevant(self) -> BoolArray:
        return self.gains > 0


@dataclass(frozen=True, eq=False)
class Experiment:
    dataset: Dataset
    protocol: Protocol
    vectors: FloatArray  # the database; unit length under the cosine metric
    dataset_rows: IndexArray  # the data set's row for each database row
    trials: list[Trial]

    def get_pool_vectors(self, trial: Trial) -> FloatArray:
        return self.vectors if len(trial.pool) == len(self.vectors) else self.vectors[trial.pool]


def prepare_experiment(dataset: Dataset, protocol: Protocol) -> Experiment:
    """Return the database and the trials. They depend only on `dataset` and `protocol`, seed included."""
    rng = np.random.default_rng(protocol.seed)
    skip_rng = np.random.default_rng([protocol.seed, 1])  # separate, so that skip_rate changes no other draw
    if isinstance(dataset.relevance, ClassLabels):
        dataset_rows, trials = _create_class_trials(dataset, dataset.relevance, protocol, rng)
    else:
        dataset_rows = np.arange(len(dataset.features))
        trials = _create_query_trials(dataset, dataset.relevance, protocol, rng)
    if protocol.is_hybrid and (trials[0].engine_scores is None or trials[0].query is None):
        raise EvaluationError(
            f"--hybrid needs query vectors and engine scores (--scores or --run), which {dataset.name} lacks"
        )
    vectors = _scale_for_metric(dataset.features[dataset_rows], dataset.metric)
    gap_direction = _draw_modality_gap(vectors, dataset.metric, rng) if protocol.is_off_manifold else None

    for index, trial in enumerate(trials):
        if gap_direction is not None and trial.query is not None:
            trial = replace(trial, query=normalize_rows(0.3 * trial.query + 0.95 * gap_direction))
        trial = _apply_first_stage(trial, vectors, dataset.metric, protocol)
        is_mislabeled = rng.random(len(trial.pool)) < protocol.error_rate
        is_skipped = skip_rng.random(len(trial.pool)) < protocol.skip_rate
        trials[index] = replace(
            trial,
            index=index,
            mislabeled_rows=np.setdiff1d(trial.pool[is_mislabeled], trial.example_rows),
            skipped_rows=np.setdiff1d(trial.pool[is_skipped], trial.example_rows),
        )
    return Experiment(dataset, protocol, vectors, dataset_rows, trials)


def _scale_for_metric(vectors: FloatArray, metric: str) -> FloatArray:
    return normalize_rows(vectors) if metric == "cosine" else vectors


def _create_query_trials(
    dataset: Dataset, queries: Sequence[JudgedQuery], protocol: Protocol, rng: np.random.Generator
) -> list[Trial]:
    if protocol.start != "held_out":
        raise EvaluationError(
            f"{dataset.name} has judged queries, but this protocol needs class labels: "
            "use --protocol standard, mining or judge"
        )
    all_rows = np.arange(len(dataset.features))
    trials = []
    for index in rng.permutation(len(queries))[: protocol.query_count or None]:
        query = queries[int(index)]
        vector = None if query.vector is None else _scale_for_metric(query.vector, dataset.metric)
        match query.engine_result:
            case ScoredRows(rows, scores):
                trials.append(Trial(vector, query.qrels, rows, len(all_rows), scores))
            case None:
                trials.append(Trial(vector, query.qrels, all_rows, len(all_rows)))
    return trials


def _create_class_trials(
    dataset: Dataset, labels: ClassLabels, protocol: Protocol, rng: np.random.Generator
) -> tuple[IndexArray, list[Trial]]:
    """Return the data set rows that form the database, and trials whose pool is the whole database."""
    query_rows, dataset_rows = _split_rows(labels.codes, protocol, rng)
    codes, all_rows = labels.codes[dataset_rows], np.arange(len(dataset_rows))
    qrels_by_class: dict[int, Qrels] = {}

    def create_trial(code: int, query: FloatArray | None) -> Trial:
        if code not in qrels_by_class:
            qrels_by_class[code] = Qrels.from_rows(np.flatnonzero(codes == code))
        return Trial(query, qrels_by_class[code], all_rows, len(all_rows), class_name=labels.names[code])

    if protocol.start == "examples":
        template = create_trial(_choose_target_class(labels, protocol), None)
        return dataset_rows, [
            replace(template, example_rows=_draw_examples(template.is_relevant, protocol, rng))
            for _ in range(protocol.query_count or Protocol.query_count)
        ]

    is_usable = np.isin(labels.codes[query_rows], codes)
    if dataset.metric != "euclidean":
        is_usable &= dataset.features[query_rows].any(axis=1)
    if not is_usable.any():
        raise EvaluationError(
            f"{len(labels.codes):,} items in {len(labels.names):,} classes leave no query that has a "
            "relevant item: a class needs several items"
        )
    return dataset_rows, [
        create_trial(labels.codes[row], _scale_for_metric(dataset.features[row], dataset.metric))
        for row in query_rows[is_usable][: protocol.query_count or None]
    ]


def _split_rows(
    codes: IndexArray, protocol: Protocol, rng: np.random.Generator
) -> tuple[IndexArray, IndexArray]:
    """Return the rows that are held out as queries and the rows of the database, both shuffled."""
    order = rng.permutation(len(codes))
    is_held_out = np.zeros(len(codes), bool)
    if protocol.start == "held_out":
        is_held_out[: len(codes) // _HELD_OUT_DIVISOR] = True
    elif protocol.start == "per_class":
        for members in np.split(np.argsort(codes[order], kind="stable"), np.bincount(codes).cumsum()):
            is_held_out[members[: min(len(members) // _HELD_OUT_DIVISOR, _MAX_HELD_OUT_PER_CLASS)]] = True
    return order[is_held_out], order[~is_held_out]


def _choose_target_class(labels: ClassLabels, protocol: Protocol) -> int:
    """Return the code of the requested class, of a review's positive class, or of the smallest class."""
    positive_count, negative_count = protocol.example_counts
    sizes = np.bincount(labels.codes)
    is_candidate = (sizes > positive_count) & (sizes.sum() - sizes >= negative_count)
    is_positive = np.isin([name.casefold() for name in labels.names], _POSITIVE_CLASS_NAMES)
    if protocol.target_class is not None:
        if protocol.target_class not in labels.names:
            raise EvaluationError(
                f"--relevant-class is {protocol.target_class!r}, but the classes are {labels.names[:20]}"
            )
        is_candidate &= np.array(labels.names) == protocol.target_class
    elif protocol.task == "screening" and len(sizes) > 2:
        raise EvaluationError(
            f"screening needs two classes, or --relevant-class with one of these: {labels.names[:20]}"
        )
    elif protocol.task == "screening" and is_positive.any():
        is_candidate &= is_positive
    if not is_candidate.any():
        raise EvaluationError(
            f"this protocol needs a relevant class of at least {positive_count + 1} items, "
            f"and at least {negative_count} outside it"
        )
    return int(np.flatnonzero(is_candidate)[sizes[is_candidate].argmin()])


def _draw_examples(is_relevant: BoolArray, protocol: Protocol, rng: np.random.Generator) -> IndexArray:
    return np.concatenate(
        [
            rng.choice(np.flatnonzero(mask), count, replace=False)
            for mask, count in zip((is_relevant, ~is_relevant), protocol.example_counts, strict=True)
        ]
    )


def _draw_modality_gap(vectors: FloatArray, metric: str, rng: np.random.Generator) -> FloatArray:
    """Return a low-variance unit direction, which simulates the offset between text and image embeddings."""
    if metric != "cosine" or vectors.shape[1] < 4:
        raise EvaluationError("--off-manifold needs the cosine metric and at least 4 dimensions")
    basis = np.linalg.eigh(vectors.T @ vectors).eigenvectors[:, : vectors.shape[1] // 4]
    return normalize_rows(basis @ rng.standard_normal(int(basis.shape[1]), np.float32))


def _apply_first_stage(trial: Trial, vectors: FloatArray, metric: str, protocol: Protocol) -> Trial:
    """Return `trial` with its pool cut to the first stage's top `protocol.pool_size`, plus its examples."""
    scores = trial.engine_scores
    if protocol.is_hybrid and scores is not None and trial.query is not None:
        similarity = compute_similarity(vectors, trial.query, metric)[trial.pool]
        scores = standardize_scores(scores) + standardize_scores(similarity)
    if not 0 < protocol.pool_size < len(trial.pool):
        return replace(trial, engine_scores=scores)
    if scores is not None:
        top = np.sort(argsort_descending(scores)[: protocol.pool_size])
        return replace(trial, pool=trial.pool[top], engine_scores=scores[top])
    order = argsort_descending(compute_similarity(vectors, get_query_or_proxy(trial, vectors), metric))
    return replace(trial, pool=np.union1d(order[: protocol.pool_size], trial.example_rows))


def get_query_or_proxy(trial: Trial, vectors: FloatArray) -> FloatArray:
    """Return the query or, without one, the mean of the engine's top three or of the relevant examples."""
    if trial.query is not None:
        return trial.query
    if trial.engine_scores is not None:
        rows = trial.pool[argsort_descending(trial.engine_scores)[:3]]
    else:
        rows = trial.example_rows[trial.is_relevant[trial.example_rows]]
    return np.asarray(vectors[rows].mean(axis=0))
