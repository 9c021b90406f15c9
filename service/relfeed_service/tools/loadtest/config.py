"""The parameters of a load test."""

from dataclasses import dataclass

PRIMARY_RPCS = {"sessions": "SubmitFeedback", "rounds": "SubmitFeedback", "health": "Check"}
"""Each value of `--workload`, and the RPC that the thresholds apply to."""

_MAX_INTERVAL_COUNT = 120


@dataclass(frozen=True)
class LoadTestConfig:
    workload: str = "sessions"
    user_count: int = 8
    duration: float = 10.0
    rate: float | None = None  # calls per second of all users together; None is a closed loop
    think_time: float = 0.0  # seconds between a user's calls in a closed loop
    process_count: int = 2
    timeout: float = 10.0
    item_count: int = 1000
    dimensions: int = 384
    method: str = "auto"
    round_count: int = 10

    @property
    def primary_rpc(self) -> str:
        return PRIMARY_RPCS[self.workload]

    @property
    def interval_count(self) -> int:
        """The number of intervals in the timeline: one per second, up to a limit."""
        return min(max(round(self.duration), 1), _MAX_INTERVAL_COUNT)

    @property
    def idle_timeout(self) -> float:
        """Seconds after which the server deletes a session that the test could not."""
        return self.duration + 600

    def to_json(self) -> dict[str, object]:
        return {
            "workload": self.workload,
            "users": self.user_count,
            "duration": self.duration,
            "rate": self.rate,
            "think": self.think_time,
            "processes": self.process_count,
            "timeout": self.timeout,
            "items": self.item_count,
            "dimensions": self.dimensions,
            "method": self.method,
            "rounds": self.round_count,
        }
