"""Plans the first state of a session, for CreateSession and for Rerank."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from relfeed_service.domain.additions import Addition, ItemBatch, plan_addition
from relfeed_service.domain.collection import Collection
from relfeed_service.domain.errors import format_ids, make_field_error
from relfeed_service.domain.feedback import FeedbackRound
from relfeed_service.domain.ids import Id
from relfeed_service.domain.item_table import TableChange
from relfeed_service.domain.session import Session, SessionChange, SessionOpening
from relfeed_service.domain.settings import SessionSettings
from relfeed_service.services.context import TenantContext
from relfeed_service.services.ingestion import Upload
from relfeed_service.storage.record_log import retry_on_missing_blobs


@dataclass(frozen=True, eq=False)
class OpeningRequest:
    settings: SessionSettings
    query_ids: Sequence[Id]
    collection_fingerprint: str = ""  # from an export
    follows_collection: bool = False  # from an export


class OpeningPlan(NamedTuple):
    empty_session: Session
    addition: Addition
    is_original_collection: bool  # of an export, so that the ids which it lacks were removed since


def get_collection_fingerprint(session: Session) -> str:
    """Identify the session's collection, and the items that it uses of it. Their vectors are loaded."""
    pool = session.pool
    return f"{pool.collection.identity.id}/{pool.collection_items.checksum:x}" if pool.collection else ""


def plan_opening(
    context: TenantContext, session_id: str, request: OpeningRequest, upload: Upload
) -> OpeningPlan:
    name = request.settings.collection_name
    collection = _load_collection(context, name) if name else None
    batch = upload.finish_batch(collection.table.fields if collection else ())
    is_original_collection = (
        collection is not None and request.collection_fingerprint.partition("/")[0] == collection.identity.id
    )
    if collection and is_original_collection:
        batch = _drop_removed_members(batch, collection)
    follows_collection = bool(collection) and (batch.member_ids is None or request.follows_collection)
    opening = SessionOpening(
        request.settings, time.time(), collection.identity.id if collection else "", follows_collection
    )
    session = Session.from_opening(session_id, opening, collection)
    addition = plan_addition(session.pool, batch, request.query_ids)
    if collection and follows_collection and batch.member_ids is not None:
        items = collection.table.items
        removed_serials = np.delete(items.serials, items.find_rows(batch.member_ids))
        addition = replace(addition, change=replace(addition.change, removed_serials=removed_serials))
    return OpeningPlan(session, addition, is_original_collection)


def plan_first_change(
    plan: OpeningPlan, table: TableChange, request: OpeningRequest, rounds: Sequence[FeedbackRound]
) -> SessionChange:
    """Check the queries and the labels against the pool, and return the change that opens the session."""
    pool_change = replace(plan.addition.change, table=table)
    session, query_ids = plan.empty_session.apply_change(SessionChange(pool=pool_change)), request.query_ids
    items, fingerprint = session.pool.items, request.collection_fingerprint
    if not items.item_count and not fingerprint:
        raise make_field_error("a session needs at least one candidate")
    if plan.is_original_collection:
        query_ids = [i for i, row in zip(query_ids, items.find_rows(query_ids), strict=True) if row >= 0]
        rounds = [_drop_unknown_answers(feedback, session) for feedback in rounds]
    elif (
        fingerprint and fingerprint.partition("/")[2] != get_collection_fingerprint(session).partition("/")[2]
    ):
        raise make_field_error(
            f"the collection {format_ids([request.settings.collection_name])} has other items or "
            "vectors than the one that the session was exported from: upload that one under this name"
        )
    session = replace(session, query_serials=items.serials[items.require_rows(query_ids, "query_ids")])
    request.settings.check_queries(session.pool.fields, session.take_query_item_vectors())
    feedback = session.plan_feedback(rounds, session.opening.created_at)
    return replace(feedback, pool=pool_change, query_serials=session.query_serials)


@retry_on_missing_blobs
def _load_collection(context: TenantContext, name: str) -> Collection:
    collection = context.collections.load_collection(name).state
    context.collections.load_vectors(collection)
    return collection


def _drop_removed_members(batch: ItemBatch, collection: Collection) -> ItemBatch:
    if batch.member_ids is None:
        return batch
    indices = np.flatnonzero(collection.table.items.find_rows(batch.member_ids) >= 0)
    member_ids = [batch.member_ids[index] for index in indices.tolist()]
    return replace(batch, member_ids=member_ids, member_scores=batch.member_scores[indices])


def _drop_unknown_answers(feedback: FeedbackRound, session: Session) -> FeedbackRound:
    rows = session.pool.items.find_rows(list(feedback.answers))
    return replace(
        feedback, answers=dict(a for a, row in zip(feedback.answers.items(), rows, strict=True) if row >= 0)
    )
