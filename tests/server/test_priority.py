"""When a long call pauses for short ones, on a simulated clock."""

import pytest

from relfeed_service.rpc import priority


class SimulatedClock:
    def __init__(self):
        self.cpu_seconds = self.paused_seconds = 0.0

    def monotonic(self):
        return self.cpu_seconds + self.paused_seconds

    def thread_time(self):
        return self.cpu_seconds

    def sleep(self, seconds):
        self.paused_seconds += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(priority, "time", clock := SimulatedClock())
    return clock


def run_computation(clock, deadline, seconds, before_step=lambda: None):
    for _ in range(round(seconds / 0.01)):
        before_step()
        deadline.raise_if_expired()
        clock.cpu_seconds += 0.01


def test_long_call_alone_never_pauses(clock):
    tracker = priority.CallTracker()
    tracker.add_call()
    run_computation(clock, priority.YieldingDeadline(tracker), 5)
    assert clock.paused_seconds < 0.01


def test_short_call_never_pauses(clock):
    tracker = priority.CallTracker()
    run_computation(clock, priority.YieldingDeadline(tracker), 0.1, tracker.add_call)
    assert clock.paused_seconds == 0


def test_long_call_among_short_ones_keeps_a_quarter_of_the_time(clock):
    tracker = priority.CallTracker()
    run_computation(clock, priority.YieldingDeadline(tracker), 10, tracker.add_call)
    assert clock.paused_seconds == pytest.approx(30, abs=0.5)


def test_long_call_resumes_when_the_other_call_is_long_too(clock):
    tracker = priority.CallTracker()
    run_computation(clock, deadline := priority.YieldingDeadline(tracker), 1)
    tracker.add_call()
    run_computation(clock, deadline, 1)
    assert clock.paused_seconds == pytest.approx(0.1, abs=0.01)


def test_cancelled_call_raises_without_pausing(clock):
    tracker = priority.CallTracker()
    run_computation(clock, deadline := priority.YieldingDeadline(tracker), 1)
    tracker.add_call()
    deadline.expire_now()
    with pytest.raises(TimeoutError):
        deadline.raise_if_expired()
    assert clock.paused_seconds == 0
