"""Load shedding, cancellation and fairness. A proxy holds requests to Redis, to keep calls in flight."""

import asyncio
import http.client
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import grpc
import numpy as np
import pytest

import relfeed
from relfeed.v1 import relfeed_pb2 as pb
from relfeed.v1.relfeed_pb2_grpc import FeedbackServiceStub
from tests.server.http_client import HttpClient, send_request
from tests.servers import Server, wait_until

API_KEYS = {"large": "large-0123456789abcdef", "small": "small-0123456789abcdef"}
AUTHORIZATION = [("authorization", f"Bearer {API_KEYS['large']}")]
HELD_ID_PREFIX = "abcdef" * 4
SHORT_TIMEOUT = 3.0  # seconds; enough for a call to reach the server on a loaded machine


def create_server(directory, redis_proxy):
    keys = ",".join(f"{tenant}:{key}" for tenant, key in API_KEYS.items())
    flags = ["--redis-url", redis_proxy.url, "--log-level", "debug", "--http-port", 0]
    return Server(directory, *flags, env={"RELFEED_API_KEYS": keys})


@pytest.fixture(scope="module")
def server(tmp_path_factory, redis_proxy):
    with create_server(tmp_path_factory.mktemp("server"), redis_proxy) as running_server:
        yield running_server
        assert "Traceback" not in running_server.log


def create_client(server, tenant="large", **options):
    return relfeed.Client(server.address, api_key=API_KEYS[tenant], patience=0, **options)


def count_aborted_calls(server, rpc_name):
    return server.log.count(f"{rpc_name}: DEADLINE_EXCEEDED")


@contextmanager
def fill_tenant_queue(server, redis_proxy, call_count=150):
    """Yield the futures of `call_count` calls, of which the admitted ones can't finish within the block."""
    with grpc.insecure_channel(server.address) as channel:
        get_session = FeedbackServiceStub(channel).GetSession.future
        with redis_proxy.hold_requests(HELD_ID_PREFIX.encode()):
            requests = (
                pb.GetSessionRequest(session_id=f"{HELD_ID_PREFIX}{index:08}") for index in range(call_count)
            )
            calls = [get_session(request, metadata=AUTHORIZATION) for request in requests]
            wait_until(lambda: sum(call.done() for call in calls) >= call_count - 104)
            yield calls
        assert {call.code().name for call in calls} == {"NOT_FOUND", "RESOURCE_EXHAUSTED"}


def test_burst_of_thousands_of_calls_has_a_retry_hint_in_every_rejection(server, redis_proxy):
    with fill_tenant_queue(server, redis_proxy, 3000) as calls:
        rejected_calls = [call for call in calls if call.done()]
    for call in rejected_calls:
        trailers = dict(call.trailing_metadata())
        assert call.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert (trailers["relfeed-reason"], trailers["grpc-retry-pushback-ms"]) == ("OVERLOADED", "100")


def test_full_queue_rejects_http_call_with_retry_after(server, redis_proxy):
    path = f"/v1/sessions/{HELD_ID_PREFIX}99999999"
    with fill_tenant_queue(server, redis_proxy):
        response = send_request(server.http_address, "GET", path, None, AUTHORIZATION)
    assert (response.status, response.getheader("Retry-After")) == (429, "1")
    assert (response.json["reason"], response.json["retry_after"]) == ("OVERLOADED", 0.1)
    assert "add workers or replicas" in response.json["message"]


def test_full_queue_of_one_tenant_blocks_no_other_tenant(server, redis_proxy, vectors):
    with fill_tenant_queue(server, redis_proxy), create_client(server, "small") as client:
        assert client.create_session(vectors).step([1]).state.version == 2


def test_sdk_leaves_an_overloaded_replica(tmp_path, server, redis_proxy):
    with (
        create_server(tmp_path, redis_proxy) as idle_server,
        fill_tenant_queue(server, redis_proxy),
        relfeed.Client([server.address, idle_server.address], api_key=API_KEYS["large"]) as client,
    ):
        client._channel.channel_index = 0
        assert client.list_collections() == []


def test_full_queue_of_one_session_blocks_no_other_session(server, redis_proxy, vectors):
    with create_client(server) as client, ThreadPoolExecutor(150) as executor:
        session, other_session = client.create_session(vectors), client.create_session(vectors)
        with redis_proxy.hold_requests(session.id.encode()):
            calls = [executor.submit(session.submit_feedback, [row]) for row in range(150)]
            wait_until(lambda: sum(call.done() for call in calls) >= 150 - 101)
            errors = [call.exception() for call in calls if call.done()]
            assert other_session.step([1]).state.version == 2
        assert {(error.reason, error.retry_after) for error in errors} == {("OVERLOADED", 0.1)}
        accepted_rows = {row for row, call in enumerate(calls) if not call.exception()}
        assert session.feedback().keys() == accepted_rows


def test_queued_uploads_to_one_session_block_no_other_upload(server, redis_proxy, vectors):
    with create_client(server) as client, ThreadPoolExecutor(40) as executor:
        session = client.create_session(vectors)
        with redis_proxy.hold_requests(session.id.encode()):
            calls = [
                executor.submit(session.add_candidates, vectors[:1], [f"new-{row}"]) for row in range(40)
            ]
            wait_until(lambda: sum(call.done() for call in calls) >= 40 - 29)
            assert client.create_session(vectors).info().state.item_count == len(vectors)


@contextmanager
def start_grpc_call(server, rpc_name, request):
    """Start a call without a deadline, and cancel it when the block ends."""
    with grpc.insecure_channel(server.address) as channel:
        stub = FeedbackServiceStub(channel)
        list_collections = partial(stub.ListCollections, pb.ListCollectionsRequest(), metadata=AUTHORIZATION)
        list_collections()  # connects the channel
        call = getattr(stub, rpc_name).future(request, metadata=AUTHORIZATION)
        list_collections()  # the server accepts a connection's calls in order, so it now has `call`
        yield
        assert call.cancel()


@contextmanager
def start_http_call(server, path, body):
    """Send a request, and close its connection when the block ends."""
    with closing(http.client.HTTPConnection(server.http_address)) as connection:
        connection.request("POST", path, body, {"Content-Type": "application/json", **dict(AUTHORIZATION)})
        HttpClient(server.http_address, API_KEYS["large"]).list_collections()  # follows the request above
        yield


@pytest.mark.parametrize("cause", ["deadline", "grpc cancellation", "http disconnection"])
def test_queued_write_that_is_aborted_is_never_applied(server, redis_proxy, vectors, cause):
    with create_client(server) as client, ThreadPoolExecutor() as executor:
        session, aborted_count = client.create_session(vectors), count_aborted_calls(server, "SubmitFeedback")
        with redis_proxy.hold_requests(b"first-write") as held_requests:
            first_write = executor.submit(session.submit_feedback, [1], request_id="first-write")
            wait_until(lambda: held_requests)
            if cause == "deadline":
                with (
                    create_client(server, timeout=SHORT_TIMEOUT) as other_client,
                    pytest.raises(relfeed.DeadlineExceeded),
                ):
                    other_client.session(session.id).submit_feedback([2])
            elif cause == "grpc cancellation":
                request = pb.SubmitFeedbackRequest(
                    session_id=session.id, feedback={"relevant": {"integers": [2]}}
                )
                with start_grpc_call(server, "SubmitFeedback", request):
                    pass
            else:
                with start_http_call(server, f"/v1/sessions/{session.id}/feedback", '{"relevant": [2]}'):
                    pass
            wait_until(lambda: count_aborted_calls(server, "SubmitFeedback") > aborted_count)
        first_write.result()
        assert session.feedback() == {1: 1.0}


def create_large_session(client, method):
    """Return a session that takes seconds to select a thousand questions."""
    vectors = np.random.default_rng(0).standard_normal((50_000, 32), np.float32)
    return client.create_session(vectors, query=vectors[0], method=method)


@pytest.mark.parametrize("method", ["auto", "claprid", "covted"])
def test_computation_stops_at_the_deadline(server, redis_proxy, method):
    with (
        create_client(server) as client,
        create_client(server, timeout=SHORT_TIMEOUT) as short_timeout_client,
        ThreadPoolExecutor(1) as executor,
    ):
        session = create_large_session(client, method)
        aborted_count = count_aborted_calls(server, "SelectInformative")
        with redis_proxy.hold_requests(session.id.encode()) as held_requests:
            call = executor.submit(short_timeout_client.session(session.id).select_informative, 1000)
            wait_until(lambda: held_requests)
            time.sleep(SHORT_TIMEOUT - 0.1)  # leaves the computation at most 0.1 s
        with pytest.raises(relfeed.DeadlineExceeded):
            call.result()
        wait_until(lambda: count_aborted_calls(server, "SelectInformative") > aborted_count)


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_computation_stops_on_cancellation(server, redis_proxy, transport):
    with create_client(server) as client:
        session = create_large_session(client, "claprid")
    aborted_count = count_aborted_calls(server, "SelectInformative")
    request = pb.SelectInformativeRequest(session_id=session.id, select={"count": 1000})
    with (
        redis_proxy.hold_requests(session.id.encode()) as held_requests,
        start_grpc_call(server, "SelectInformative", request)
        if transport == "grpc"
        else start_http_call(server, f"/v1/sessions/{session.id}/questions", '{"count": 1000}'),
    ):
        wait_until(lambda: held_requests)  # so the call is past the queue
    wait_until(lambda: count_aborted_calls(server, "SelectInformative") > aborted_count)


@pytest.mark.parametrize(("tenant", "large_session_count"), [("small", 4), ("large", 1)])
def test_rounds_finish_during_four_long_calls(tmp_path, redis_proxy, vectors, tenant, large_session_count):
    with (
        ThreadPoolExecutor(4) as executor,
        create_server(tmp_path, redis_proxy) as server,
        create_client(server, timeout=600) as large_client,
        create_client(server, tenant) as client,
    ):
        session = client.create_session(vectors)
        large_sessions = [create_large_session(large_client, "claprid") for _ in range(large_session_count)]
        with redis_proxy.hold_requests(large_sessions[-1].id.encode()) as held_requests:
            calls = [executor.submit(large.select_informative, 1000) for large in (large_sessions * 4)[:4]]
            wait_until(lambda: held_requests)
        for row in range(10):
            session.step([row])
        assert not any(call.done() for call in calls)
        server.kill()


def test_async_upload_that_is_rejected_early_keeps_its_reason(server):
    async def upload_vectors(client):
        with pytest.raises(relfeed.InvalidArgument, match="missing-method"):
            await client.create_session(np.ones((4000, 384), np.float32), method="missing-method")

    async def upload_concurrently():
        async with relfeed.AsyncClient(server.address, api_key=API_KEYS["large"], patience=0) as client:
            for _ in range(20):
                await asyncio.gather(*(upload_vectors(client) for _ in range(5)))

    asyncio.run(upload_concurrently())
