"""A repeated write is applied once, and writes that change nothing take no space."""

import grpc
import numpy as np
import pytest

import relfeed
from relfeed import _conversion
from relfeed.v1 import relfeed_pb2 as pb
from relfeed.v1.relfeed_pb2_grpc import FeedbackServiceStub
from tests.session_helpers import make_clustered_vectors

VECTORS = make_clustered_vectors()


def test_submit_retry_with_reordered_ids_is_recognized(any_client):
    session = any_client.create_session(VECTORS)
    state = session.submit_feedback(relevant=[4, 8], irrelevant=[1, 2], request_id="round")
    assert session.submit_feedback(graded={2: 0, 8: 1, 1: 0, 4: 1}, request_id="round") == state
    for other_content in (
        {"relevant": [1, 8], "irrelevant": [4, 2]},
        {"graded": session.feedback(), "weight": 0.5},
    ):
        with pytest.raises(relfeed.AlreadyExists):
            session.submit_feedback(**other_content, request_id="round")


def test_create_retry_with_other_order_and_message_boundaries_is_recognized(server):
    def create_session(row_groups):
        messages = [
            pb.CreateSessionRequest(request_id="another sixteen characters", more=True) for _ in row_groups
        ]
        for message, rows in zip(messages, row_groups, strict=True):
            _conversion.pack_ids(rows, message.candidates.ids)
            _conversion.pack_matrix(VECTORS[rows], _conversion.FLOAT32, message.candidates.vectors)
        messages[-1].more = False
        return FeedbackServiceStub(channel).CreateSession(iter(messages)).session.id

    with grpc.insecure_channel(server.address) as channel:
        assert create_session([[0, 1, 2, 3]]) == create_session([[3], [1, 2], [0]])
        with pytest.raises(grpc.RpcError, match="used for another write"):
            create_session([[0, 1, 2]])


def test_retry_after_log_compaction_keeps_correction(any_client):
    session = any_client.create_session(VECTORS, method="rocchio")
    session.submit_feedback(relevant=[0], request_id="first")
    for row in range(100):
        session.submit_feedback(irrelevant=[row])
    assert session.submit_feedback(relevant=[0], request_id="first").version == 102
    assert session.feedback() == dict.fromkeys(range(100), 0)
    assert len(session.list_feedback_events()) == 101


def test_retry_of_repeated_label_keeps_later_correction(any_client):
    session = any_client.create_session(VECTORS, feedback={4: 1})
    session.submit_feedback(relevant=[4], request_id="repeat")
    session.submit_feedback(irrelevant=[4])
    session.submit_feedback(relevant=[4], request_id="repeat")
    assert session.feedback() == {4: 0}


def test_add_of_existing_items_writes_nothing(any_client):
    session = any_client.create_session(VECTORS)
    assert session.add_candidates(VECTORS[:10].astype(np.float64), ids=range(10)) == 0
    assert session.info().state.version == 1


def test_add_of_slightly_changed_vector_raises_repeated_id(any_client):
    session = any_client.create_session(VECTORS)
    with pytest.raises(relfeed.InvalidArgument, match="ids 3 already exist with other vectors"):
        session.add_candidates(VECTORS[3:4] * np.float32(1.00001), ids=[3])


def test_add_without_ids_avoids_existing_integer_ids(any_client):
    session = any_client.create_session(VECTORS[:3], ids=[4, "a", 7])
    for _ in range(2):
        assert session.add_candidates(VECTORS[3:5], request_id="add") == 2
    assert set(session.rank(None).ids) == {4, "a", 7, 8, 9}
