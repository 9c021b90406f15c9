"""Questions, rankings and scores from one state of a session."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from relfeed_service.domain.errors import make_field_error
from relfeed_service.domain.feedback import check_reviewer
from relfeed_service.domain.ids import Id
from relfeed_service.domain.items import NO_ROWS
from relfeed_service.domain.limits import SECONDS_PER_DAY, Limits
from relfeed_service.domain.model_arrays import ModelArrays
from relfeed_service.domain.questions import QuestionBatch
from relfeed_service.domain.session import Session
from relfeed_service.domain.vectors import (
    convert_vectors,
    count_rows,
    describe_vectors,
    require_equal_row_counts,
    require_finite,
    require_matching_fields,
)
from relfeed_service.methods.arrays import FloatArray, IndexArray, NamedVectors
from relfeed_service.methods.base import Design, RankerResult
from relfeed_service.methods.fitted_model import FittedModel, RankingPage, RowFilter
from relfeed_service.methods.runner import ModelRunner

DEFAULT_LEASE_SECONDS = 900.0
_MAX_LEASE_SECONDS = 30 * SECONDS_PER_DAY


@dataclass(frozen=True)
class IdFilter:
    include: list[Id] | None = None
    exclude: list[Id] | None = None

    def find_included_rows(self, session: Session) -> IndexArray | None:
        """Ignore removed ids, and reject those that the session never had."""
        if self.include is None:
            return None
        pool, rows = session.pool, session.pool.items.find_rows(self.include)
        if (rows < 0).any():
            pool.items.require_rows(pool.select_new_ids(self.include), "include")
        return rows[rows >= 0]

    def build_row_filter(self, session: Session, excluded_rows: IndexArray) -> RowFilter:
        if self.exclude:
            rows = session.pool.items.find_rows(self.exclude)
            excluded_rows = np.concatenate([excluded_rows, rows[rows >= 0]])
        return RowFilter(excluded_rows, self.find_included_rows(session))


@dataclass(frozen=True)
class SelectOptions:
    count: int
    filter: IdFilter = IdFilter()
    test_ids: list[Id] = field(default_factory=list)
    reviewer: str = ""
    lease_seconds: float = DEFAULT_LEASE_SECONDS


@dataclass(frozen=True)
class RankOptions:
    limit: int
    offset: int = 0
    include_labeled: bool = False
    filter: IdFilter = IdFilter()
    min_probability: float | None = None
    include_refined_query: bool = False


@dataclass(frozen=True, eq=False)
class Questions:
    ids: list[Id]
    batch: QuestionBatch
    is_exhausted: bool
    design: Design | None = None
    fallback_reason: str = ""
    parameters: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Ranking:
    ids: list[Id]
    page: RankingPage
    relevant_left: float | None
    result: RankerResult | None = None
    refined_query: NamedVectors | None = None


def check_options(
    session: Session, select: SelectOptions | None, rank: RankOptions | None, limits: Limits
) -> None:
    if select:
        if select.count < 1:
            raise make_field_error("count must be at least 1")
        if not 0 < select.lease_seconds <= _MAX_LEASE_SECONDS:
            raise make_field_error(
                f"lease_duration must be positive and at most 30 days, not {select.lease_seconds} s"
            )
        limits.check_question_count(select.count)
        check_reviewer(select.reviewer)
        if select.test_ids:
            session.pool.items.require_rows(select.test_ids, "test_ids")
        select.filter.find_included_rows(session)
    if rank:
        if rank.min_probability is not None:
            if not 0 <= rank.min_probability <= 1:
                raise make_field_error("min_probability must be from 0 to 1")
            if (ranker := session.settings.method.ranker) != "auto":
                raise make_field_error(
                    f"min_probability needs the auto ranker: {ranker} gives no probabilities"
                )
        rank.filter.find_included_rows(session)


class SessionModel:
    """The model of one pool, whose vectors are loaded. It refits when the labels change."""

    def __init__(self, session: Session, arrays: ModelArrays | None) -> None:
        pool, settings = session.pool, session.settings
        self.pool_fingerprint = session.items_fingerprint
        self.arrays = arrays
        self._hidden_rows = session.hidden_rows
        self._history, (self._labels, self._skipped_rows) = session.history, session.build_labels()
        self._runner = None  # for a pool whose items were all removed
        if pool.items.item_count:
            query = settings.build_query(pool.fields, session.take_query_item_vectors())
            scores, cache = pool.build_first_stage_scores(), arrays.get_or_build if arrays else None
            self._runner = ModelRunner(pool.items.corpus, query, settings.method, scores, cache)

    @property
    def nbytes(self) -> int:
        return (self._runner.nbytes if self._runner else 0) + (self.arrays.nbytes if self.arrays else 0)

    def select_questions(self, session: Session, options: SelectOptions, now: float) -> Questions:
        """The reviewer's unanswered questions come first. Items leased to others are left out."""
        items = session.pool.items
        model = self._fit_labels(session)
        leases = session.questions.list_leases(now)
        held_rows, unavailable_rows = NO_ROWS, [self._hidden_rows, self._skipped_rows]
        for reviewer, lease in leases.items():
            rows = items.find_serial_rows(lease.serials[~session.history.has_labels(lease.serials)])
            if reviewer == options.reviewer:
                held_rows = rows[rows >= 0]
            else:
                unavailable_rows.append(rows[rows >= 0])
        row_filter = options.filter.build_row_filter(session, np.concatenate(unavailable_rows))
        if len(held_rows):
            is_included = row_filter.included is None or np.isin(held_rows, row_filter.included)
            held_rows = held_rows[is_included & ~np.isin(held_rows, row_filter.excluded)]
        # Answers count as draws only if the caller had no say in the questions, not even in earlier ones.
        is_sample = (
            session.settings.asks_top_items and options.filter.include is None and not options.filter.exclude
        )
        is_sample &= not len(held_rows) or leases[options.reviewer].epoch == session.pool.epoch
        batch = QuestionBatch(NO_ROWS, session.pool.epoch if is_sample else None, session.history.round_count)
        if options.reviewer:
            batch = replace(batch, expires_at=now + options.lease_seconds)
        if model is None:
            return Questions([], batch, is_exhausted=True)

        test_rows = items.require_rows(options.test_ids, "test_ids") if options.test_ids else None
        row_filter = RowFilter(np.concatenate([row_filter.excluded, held_rows]), row_filter.included)
        selection, is_exhausted = model.select_questions(
            row_filter, max(options.count - len(held_rows), 1), test_rows
        )
        rows, design = np.concatenate([held_rows, selection.rows]), selection.design
        if design and len(held_rows):
            design = replace(design, weights=np.pad(design.weights, (len(held_rows), 0))[: options.count])
        return Questions(
            items.get_ids(rows[: options.count]),
            replace(batch, serials=items.serials[rows[: options.count]]),
            is_exhausted and len(rows) <= options.count,
            design,
            selection.fallback_reason or model.result.fallback_reason,
            {**model.result.parameters, **selection.parameters},
        )

    def rank_items(self, session: Session, options: RankOptions) -> Ranking:
        if (model := self._fit_labels(session)) is None:
            has_probabilities = session.settings.method.ranker == "auto"
            return Ranking([], RankingPage(NO_ROWS, np.zeros(0), None, 0), 0.0 if has_probabilities else None)
        row_filter = options.filter.build_row_filter(session, self._hidden_rows)
        stop = options.offset + options.limit
        page = model.get_ranking_page(
            row_filter, options.offset, stop, options.include_labeled, options.min_probability
        )
        refined_query = model.compute_refined_query() if options.include_refined_query else None
        relevant_left = model.estimate_relevant_left(row_filter)
        return Ranking(
            session.pool.items.get_ids(page.rows), page, relevant_left, model.result, refined_query
        )

    def score_vectors(
        self, session: Session, vectors: NamedVectors, limits: Limits
    ) -> tuple[FloatArray, FloatArray | None]:
        if not (row_count := count_rows(vectors)):
            return np.zeros(0), None
        fields = session.pool.fields
        require_matching_fields(describe_vectors(vectors), fields, "vectors", allow_subset=False)
        require_equal_row_counts(vectors, "vectors")
        limits.check_item_count(row_count)
        limits.check_item_bytes(
            4 * row_count * sum(field.column_count for field in fields if not field.is_sparse)
        )
        require_finite(vectors, "vectors", range(row_count), "rows")
        if (model := self._fit_labels(session)) is None:
            raise make_field_error("the session has no items left to fit a model to: add candidates")
        return model.score_vectors(convert_vectors(vectors, fields))

    def _fit_labels(self, session: Session) -> FittedModel | None:
        if session.history is not self._history:
            self._history, (self._labels, self._skipped_rows) = session.history, session.build_labels()
        return self._runner.fit_labels(self._labels) if self._runner else None
