"""The statistics of a finished load test, as a table and as JSON, and the thresholds on them."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Self

from relfeed_service.tools.loadtest.config import LoadTestConfig
from relfeed_service.tools.loadtest.counters import OK, CallCounters, CallKey, compute_quantile_ms

_QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999, "max": 1.0}


@dataclass(frozen=True)
class RpcStatistics:
    success_count: int
    throughput: float  # calls per second that succeeded before the end of the test
    latency_ms: dict[str, float | None]  # quantiles of the successful calls
    error_counts: Counter[str]  # by reason

    @classmethod
    def from_calls(cls, calls: dict[CallKey, int], duration: float, interval_count: int) -> Self:
        bucket_counts, error_counts, timely_count = Counter[int](), Counter[str](), 0
        for key, count in calls.items():
            if key.outcome == OK:
                bucket_counts[key.latency_bucket] += count
                timely_count += count * (key.interval_index < interval_count)
            else:
                error_counts[key.outcome] += count
        latency_ms = {name: compute_quantile_ms(bucket_counts, value) for name, value in _QUANTILES.items()}
        return cls(bucket_counts.total(), round(timely_count / duration, 2), latency_ms, error_counts)

    def to_json(self) -> dict[str, object]:
        return {
            "ok": self.success_count,
            "per_second": self.throughput,
            "latency_ms": self.latency_ms,
            "errors": dict(self.error_counts.most_common()),
        }


@dataclass(frozen=True)
class TimelineInterval:
    end_time: float  # seconds from the start
    rpcs: dict[str, RpcStatistics]

    def to_json(self) -> dict[str, object]:
        return {"until": self.end_time, "rpcs": {rpc: value.to_json() for rpc, value in self.rpcs.items()}}


class LoadTestReport:
    """`duration` is in seconds, and is less than `config.duration` if the test was interrupted."""

    def __init__(
        self, config: LoadTestConfig, counters: CallCounters, duration: float, is_interrupted: bool = False
    ) -> None:
        self.config, self.duration, self.is_interrupted = config, duration, is_interrupted
        self.unsent_count = counters.unsent_count
        self.undeleted_session_count = counters.undeleted_session_count
        self.generator_cores = round(counters.cpu_seconds / duration, 3)
        self.rpcs = self._summarize_by_rpc(counters.calls, duration)

        calls_by_interval = defaultdict[int, dict[CallKey, int]](dict)
        for key, count in counters.calls.items():
            calls_by_interval[key.interval_index][key] = count
        width = config.duration / config.interval_count
        self.timeline = [
            TimelineInterval(
                round((index + 1) * width, 3), self._summarize_by_rpc(calls_by_interval[index], width)
            )
            for index in range(int(duration / width + 1e-6))
        ]

    @property
    def primary_statistics(self) -> RpcStatistics:
        """The statistics of the rounds, or of the health checks."""
        return self.rpcs.get(self.config.primary_rpc) or RpcStatistics.from_calls({}, 1, 0)

    @property
    def error_percent(self) -> float:
        failure_count = self.unsent_count + sum(rpc.error_counts.total() for rpc in self.rpcs.values())
        success_count = sum(rpc.success_count for rpc in self.rpcs.values())
        return 100 * failure_count / max(failure_count + success_count, 1)

    @property
    def title(self) -> str:
        config = self.config
        loop = f"open loop at {config.rate:g} calls a second" if config.rate else "closed loop"
        return f"{config.workload}: {config.user_count} users, {loop}, {self.duration:.1f} s"

    def format_table(self) -> str:
        lines = [
            f"{self.title}; latency in ms",
            f"{'RPC':18}" + "".join(f"{name:>10}" for name in ("ok", "a second", *_QUANTILES)) + "  errors",
        ]
        for name, rpc in self.rpcs.items():
            latencies = "".join(
                f"{'-':>10}" if ms is None else f"{ms:10.2f}" for ms in rpc.latency_ms.values()
            )
            errors = ", ".join(f"{count:,} {reason}" for reason, count in rpc.error_counts.most_common())
            lines.append(f"{name:18}{rpc.success_count:10,}{rpc.throughput:10,.1f}{latencies}  {errors or 0}")
        lines.append(
            f"{self.error_percent:.2f}% failed. The generators used {self.generator_cores:.2f} cores."
        )
        if self.unsent_count:
            lines.append(f"{self.unsent_count:,} scheduled calls had no free user, and count as failed.")
        if self.undeleted_session_count:
            lines.append(
                f"{self.undeleted_session_count:,} sessions could not be deleted; "
                f"they expire after {self.config.idle_timeout:.0f} idle seconds."
            )
        return "\n".join(lines)

    def to_json(self, violations: list[str]) -> dict[str, object]:
        return {
            "load": self.config.to_json(),
            "seconds": self.duration,
            "interrupted": self.is_interrupted,
            "rpcs": {name: rpc.to_json() for name, rpc in self.rpcs.items()},
            "unsent": self.unsent_count,
            "sessions_left": self.undeleted_session_count,
            "generator_cores": self.generator_cores,
            "timeline": [interval.to_json() for interval in self.timeline],
            "error_percent": self.error_percent,
            "missed": violations,
        }

    def _summarize_by_rpc(self, calls: dict[CallKey, int], duration: float) -> dict[str, RpcStatistics]:
        calls_by_rpc = defaultdict[str, dict[CallKey, int]](dict)
        for key, count in calls.items():
            calls_by_rpc[key.rpc][key] = count
        return {
            rpc: RpcStatistics.from_calls(rpc_calls, duration, self.config.interval_count)
            for rpc, rpc_calls in calls_by_rpc.items()
        }


@dataclass(frozen=True)
class Thresholds:
    max_error_percent: float = 1.0
    max_p50_ms: float | None = None
    max_p99_ms: float | None = None
    min_throughput: float | None = None

    def list_violations(self, report: LoadTestReport) -> list[str]:
        statistics, rpc, violations = report.primary_statistics, report.config.primary_rpc, []
        if report.error_percent > self.max_error_percent:
            violations.append(
                f"{report.error_percent:.3g}% of calls failed, over --max-errors {self.max_error_percent:g}"
            )
        if not statistics.success_count:
            violations.append(f"no {rpc} call succeeded")
        for name, limit in (("p50", self.max_p50_ms), ("p99", self.max_p99_ms)):
            if limit is not None and (latency := statistics.latency_ms[name] or 0) > limit:
                violations.append(f"{rpc} has a {name} of {latency:g} ms, over --max-{name} {limit:g}")
        if self.min_throughput is not None and statistics.throughput < self.min_throughput:
            violations.append(
                f"{rpc} ran {statistics.throughput:g} times/s, under --min-rate {self.min_throughput:g}"
            )
        return violations
