"""Results of several pages, while another client writes between the pages."""

import itertools

import numpy as np
import pytest

import relfeed
from tests.client.helpers import observe_calls
from tests.session_helpers import make_clustered_vectors

IDS = [f"{row:01000}" for row in range(9000)]  # over two pages of 4 MiB
VECTORS = make_clustered_vectors(len(IDS), 4)


@pytest.fixture
def session(client):
    session = client.create_session(VECTORS, IDS, query=VECTORS[0], method="rocchio")
    yield session
    session.delete()


@pytest.fixture
def create_reader(server, session):
    """Return a function that opens another handle. `session` gets a label between any two of its calls."""
    with relfeed.Client(server.address) as client:

        def create_handle(write_count):
            call_numbers = itertools.count()

            def submit_label(call):
                if 1 <= (number := next(call_numbers)) <= write_count:
                    session.submit_feedback(graded={IDS[number]: number % 2})

            observe_calls(client, submit_label)
            return client.session(session.id)

        yield create_handle


def test_rank_after_one_write_restarts_on_new_version(session, create_reader):
    options = {"offset": 3, "exclude": IDS[-2:]}
    assert create_reader(1).rank(None, **options) == session.rank(None, **options)


@pytest.mark.parametrize("limit", [None, 8500])
def test_rank_under_continuous_writes_returns_each_item_once(create_reader, limit):
    ranking = create_reader(np.inf).rank(limit, include_labeled=True, exclude=IDS[-1:])
    assert len(ranking.ids) == len(ranking.scores) == (limit or len(IDS) - 1)
    assert len(set(ranking.ids) - {IDS[-1]}) == len(ranking.ids)


@pytest.mark.parametrize("write_count", [1, np.inf])
def test_feedback_under_writes_returns_every_earlier_label(session, create_reader, write_count):
    session.submit_feedback(skipped=IDS)
    reader = create_reader(write_count)
    assert sorted(reader.feedback()) == IDS
    assert [event.id for event in reader.list_feedback_events()][: len(IDS)] == IDS


def test_score_vectors_after_one_write_uses_one_model(session, create_reader):
    vectors = make_clustered_vectors(20_000, 4, seed=1)
    assert create_reader(1).score_vectors(vectors) == session.score_vectors(vectors)
