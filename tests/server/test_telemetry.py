"""Probes, metrics, logs and traces."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

import relfeed
from relfeed.v1 import relfeed_pb2 as pb
from relfeed.v1.relfeed_pb2_grpc import FeedbackServiceStub
from tests.server.helpers import get_metrics, get_probe_status
from tests.server.http_client import HttpClient, send_request
from tests.servers import Redis, Server, wait_until
from tests.session_helpers import make_clustered_vectors

VECTORS = make_clustered_vectors()


def test_metrics_sum_over_workers_and_transports_and_logs_are_json(tmp_path):
    flags = ["--workers", 2, "--admin-port", 0, "--http-port", 0, "--log-level", "debug"]
    with Server(tmp_path, *flags) as server:
        for _ in range(12):
            with relfeed.Client(server.address) as client:
                client.create_session(VECTORS).rank()
            HttpClient(server.http_address).create_session(VECTORS).rank()
        with pytest.raises(relfeed.NotFound):
            HttpClient(server.http_address).session("0" * 32).rank()
        metrics = get_metrics(server)
        assert metrics["relfeed_calls_total", "Rank", "SESSION_NOT_FOUND"] == 1
        assert metrics["relfeed_calls_total", "CreateSession", "OK"] == 24
        assert metrics["relfeed_call_seconds_count", "CreateSession"] == 24
        assert metrics[("relfeed_ready_workers",)] == 2
        wait_until(lambda: get_metrics(server)[("relfeed_cache_bytes",)] > 24 * VECTORS.nbytes)
    records = [json.loads(line) for line in server.log.splitlines()]
    assert len({record["pid"] for record in records if record.get("rpc") == "CreateSession"}) == 2


def test_stored_bytes_metric_follows_each_tenant(tmp_path):
    def get_stored_bytes(tenant):
        return get_metrics(server).get(("relfeed_tenant_stored_bytes", tenant), -1)

    vectors, keys = make_clustered_vectors(1000, 100), {"RELFEED_API_KEYS": f"a:{'a' * 16},b:{'b' * 16}"}
    with (
        Server(tmp_path, "--workers", 2, "--admin-port", 0, env=keys) as server,
        relfeed.Client(server.address, api_key="a" * 16) as client,
    ):
        collection = client.create_collection("items", vectors)
        wait_until(lambda: vectors.nbytes <= get_stored_bytes("a") < 1.5 * vectors.nbytes)
        wait_until(lambda: get_stored_bytes("b") == 0)
        collection.delete()
        wait_until(lambda: get_stored_bytes("a") == 0)


def test_server_without_its_store_is_alive_but_not_ready(tmp_path):
    with (
        Redis(tmp_path / "redis") as redis,
        Server(tmp_path, "--redis-url", f"{redis.url}?socket_timeout=600", "--admin-port", 0) as server,
    ):
        assert [get_probe_status(server, path) for path in ("/livez", "/readyz", "/other")] == [200, 200, 404]
        for break_store, restore_store in ((redis.kill, redis.start), (redis.pause, redis.resume)):
            break_store()
            wait_until(lambda: get_probe_status(server, "/readyz") == 503)
            assert get_probe_status(server, "/livez") == 200
            restore_store()
            wait_until(lambda: get_probe_status(server, "/readyz") == 200)
        assert get_metrics(server)[("relfeed_worker_restarts_total",)] == 0


class TraceCollector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.service_names = [], set()

    def Export(self, request, context):
        for source in request.resource_spans:
            self.spans += [span for scope in source.scope_spans for span in scope.spans]
            attributes = {attribute.key: attribute.value for attribute in source.resource.attributes}
            self.service_names.add(attributes["service.name"].string_value)
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.mark.parametrize("service_name", ["", "search-feedback"])
def test_calls_are_spans_of_the_callers_trace(tmp_path, service_name):
    collector, collector_server = TraceCollector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, collector_server)
    flags = ["--otlp-endpoint", f"http://127.0.0.1:{collector_server.add_insecure_port('127.0.0.1:0')}"]
    collector_server.start()
    trace_id = "ab" * 16
    headers = [("traceparent", f"00-{trace_id}-{'cd' * 8}-01")]
    with (
        Server(tmp_path, *flags, "--http-port", 0, env={"OTEL_SERVICE_NAME": service_name}) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        FeedbackServiceStub(channel).ListSessions(pb.ListSessionsRequest(), metadata=headers)
        assert (
            send_request(server.http_address, "GET", "/v1/collections/missing", None, headers).status == 404
        )
        assert server.stop() == 0
    collector_server.stop(0).wait()
    assert [(span.name, span.trace_id.hex(), span.status.code) for span in collector.spans] == [
        ("relfeed.v1.FeedbackService/ListSessions", trace_id, 0),
        ("relfeed.v1.FeedbackService/GetCollection", trace_id, 0),  # the caller's mistake is no span error
    ]
    assert collector.service_names == {service_name or "relfeed"}
