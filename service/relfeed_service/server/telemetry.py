"""Logs, metrics and traces. Prometheus and OpenTelemetry are imported only if they are enabled."""

import json
import logging
import sys
import time
from datetime import UTC, datetime
from functools import cache

from relfeed_service.rpc.dispatch import SERVICE, CallObserver, CallRecord
from relfeed_service.rpc.error_mapping import SERVER_FAULTS

_DURATION_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_STANDARD_LOG_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message"}
_SPAN_ERROR_OUTCOMES = SERVER_FAULTS | {"DEADLINE_EXCEEDED"}

logger = logging.getLogger(__name__)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "pid": record.process,
        } | {name: value for name, value in vars(record).items() if name not in _STANDARD_LOG_ATTRIBUTES}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def configure_logging(level: str) -> None:
    """Log to standard error: one JSON object on each line, or plain text on a terminal."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter("relfeed: %(message)s") if sys.stderr.isatty() else _JsonFormatter()
    )
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, logging.getLevelNamesMapping()[level]))
    logging.getLogger("relfeed_service").setLevel(level)


def log_call(call: CallRecord) -> None:
    attributes = {"rpc": call.rpc_name, "outcome": call.outcome, "ms": round(1000 * call.seconds, 2)}
    logger.debug("%s: %s", call.rpc_name, call.outcome, extra=attributes)


class WorkerMetrics:
    """Written to files in PROMETHEUS_MULTIPROC_DIR, which the admin server aggregates."""

    def __init__(self) -> None:
        from prometheus_client import Counter, Gauge, Histogram

        self._get_counter = cache(Counter("relfeed_calls", "Finished calls", ["rpc", "outcome"]).labels)
        self._get_histogram = cache(
            Histogram("relfeed_call_seconds", "Call duration", ["rpc"], buckets=_DURATION_BUCKETS).labels
        )
        self.cached_bytes = Gauge("relfeed_cache_bytes", "Size of the caches", multiprocess_mode="livesum")
        self.stored_bytes = Gauge(
            "relfeed_tenant_stored_bytes",
            "Bytes that count toward the tenant's quota",
            ["tenant"],
            multiprocess_mode="livemostrecent",
        )

    def record_call(self, call: CallRecord) -> None:
        self._get_counter(call.rpc_name, call.outcome).inc()
        self._get_histogram(call.rpc_name).observe(call.seconds)


def create_trace_observer(endpoint: str) -> CallObserver:
    """Return an observer that exports a span for each call, as a child of the caller's `traceparent`."""
    from opentelemetry import propagate, trace
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    # The detector reads OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES, which take precedence.
    resource = Resource.create({"service.name": "relfeed"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=2)))
    tracer = provider.get_tracer("relfeed")

    def export_span(call: CallRecord) -> None:
        span = tracer.start_span(
            f"{SERVICE.full_name}/{call.rpc_name}",
            propagate.extract(call.headers),
            trace.SpanKind.SERVER,
            {
                "rpc.system": call.transport,
                "rpc.service": SERVICE.full_name,
                "rpc.method": call.rpc_name,
                "relfeed.outcome": call.outcome,
            },
            start_time=time.time_ns() - int(call.seconds * 1e9),
        )
        if call.outcome in _SPAN_ERROR_OUTCOMES:
            span.set_status(trace.StatusCode.ERROR)
        span.end()

    return export_span
