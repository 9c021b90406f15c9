"""Health checks and reflection, and the limits on idle gRPC streams."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import relfeed
from relfeed.v1 import relfeed_pb2 as pb
from tests.server.helpers import open_idle_streams
from tests.servers import Server, wait_until

REFLECTION_PATH = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
HEALTH_PATH, SERVICE_PATH = "/grpc.health.v1.Health", "/relfeed.v1.FeedbackService"
HealthResponse = health_pb2.HealthCheckResponse


def check_health(channel, service=""):
    request = health_pb2.HealthCheckRequest(service=service)
    return health_pb2_grpc.HealthStub(channel).Check(request, timeout=60).status


def test_health_check_knows_only_the_documented_services(server):
    with grpc.insecure_channel(server.address) as channel:
        for service in ("", "liveness", "relfeed.v1.FeedbackService"):
            assert check_health(channel, service) == HealthResponse.SERVING
        with pytest.raises(grpc.RpcError) as caught:
            check_health(channel, "missing")
    assert caught.value.code() is grpc.StatusCode.NOT_FOUND


def test_excess_reflection_streams_are_rejected_and_block_no_other_call(http_server):
    with (
        grpc.insecure_channel(http_server.address) as channel,
        relfeed.Client(http_server.address, patience=0) as client,
        open_idle_streams(channel, REFLECTION_PATH, 300) as calls,
    ):
        wait_until(lambda: sum(call.done() for call in calls) == 300 - 32)
        for call in filter(lambda call: call.done(), calls):
            assert call.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
            assert dict(call.trailing_metadata())["grpc-retry-pushback-ms"] == "100"
        assert check_health(channel) == HealthResponse.SERVING
        assert client.create_session([[1, 0]]).rank().ids == [0]


@pytest.fixture(scope="module")
def short_timeout_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("short-timeout"), "--stream-timeout", 1) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("path", "first_messages"),
    [
        (REFLECTION_PATH, []),
        (f"{HEALTH_PATH}/Check", []),
        (f"{HEALTH_PATH}/Watch", []),
        (f"{SERVICE_PATH}/Rank", []),
        (f"{SERVICE_PATH}/CreateSession", [pb.CreateSessionRequest(more=True).SerializeToString()]),
    ],
)
def test_idle_stream_is_cancelled(short_timeout_server, path, first_messages):
    with (
        grpc.insecure_channel(short_timeout_server.address) as channel,
        open_idle_streams(channel, path, 4, first_messages) as calls,
    ):
        wait_until(lambda: all(call.done() for call in calls))
        assert {call.code() for call in calls} == {grpc.StatusCode.CANCELLED}


@pytest.mark.parametrize("messages", [[], [b"\xff"]])
def test_missing_or_malformed_request_is_invalid(server, messages):
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.stream_unary(f"{SERVICE_PATH}/Rank")(iter(messages), timeout=60)
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_shutdown_reports_not_serving_and_does_not_wait_for_watchers(tmp_path):
    with (
        Server(tmp_path, "--drain-delay", 1, "--drain-timeout", "1h") as server,
        grpc.insecure_channel(server.address) as channel,
        open_idle_streams(channel, REFLECTION_PATH, 1),
    ):
        responses = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(responses).status == HealthResponse.SERVING
        server.process.terminate()
        assert next(responses).status == HealthResponse.NOT_SERVING
        assert server.process.wait(60) == 0
