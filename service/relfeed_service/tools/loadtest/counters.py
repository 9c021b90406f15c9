"""Call counts in logarithmic latency buckets. They merge across processes, and their size is bounded."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

OK = "OK"
_LOG_BUCKET_WIDTH = math.log(1.01)  # a relative error of at most 0.5%


class CallKey(NamedTuple):
    interval_index: int  # in which the call ended; `interval_count` if it ended after the test
    rpc: str
    outcome: str  # OK, or the error reason
    latency_bucket: int


@dataclass
class CallCounters:
    calls: Counter[CallKey] = field(default_factory=Counter)
    unsent_count: int = 0  # scheduled calls that no user was free to send before the end
    undeleted_session_count: int = 0
    cpu_seconds: float = 0.0

    def merge_from(self, other: CallCounters) -> None:
        self.calls.update(other.calls)
        self.unsent_count += other.unsent_count
        self.undeleted_session_count += other.undeleted_session_count
        self.cpu_seconds += other.cpu_seconds


def get_latency_bucket(seconds: float) -> int:
    return round(math.log(max(seconds, 1e-6)) / _LOG_BUCKET_WIDTH)


def compute_quantile_ms(bucket_counts: Counter[int], fraction: float) -> float | None:
    """Return the smallest latency that `fraction` of the calls did not exceed, or None without calls."""
    remaining_count = fraction * bucket_counts.total()
    for bucket in sorted(bucket_counts):
        remaining_count -= bucket_counts[bucket]
        if remaining_count < 1e-6:
            return round(1000 * math.exp(bucket * _LOG_BUCKET_WIDTH), 3)
    return None
