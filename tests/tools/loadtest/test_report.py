from collections import Counter

import pytest

from relfeed_service.tools.loadtest.config import LoadTestConfig
from relfeed_service.tools.loadtest.counters import OK, CallCounters, CallKey, get_latency_bucket
from relfeed_service.tools.loadtest.plot import save_plot
from relfeed_service.tools.loadtest.report import LoadTestReport, Thresholds

CALLS = {
    CallKey(0, "SubmitFeedback", OK, get_latency_bucket(0.002)): 80,
    CallKey(1, "SubmitFeedback", OK, get_latency_bucket(0.05)): 8,
    CallKey(2, "SubmitFeedback", OK, get_latency_bucket(1)): 2,  # ended after the test
    CallKey(1, "SubmitFeedback", "OVERLOADED", get_latency_bucket(0.0001)): 5,
    CallKey(0, "CreateSession", OK, get_latency_bucket(5)): 2,
}
COUNTERS = CallCounters(Counter(CALLS), unsent_count=3, undeleted_session_count=1, cpu_seconds=0.5)
REPORT = LoadTestReport(LoadTestConfig(duration=2, rate=50), COUNTERS, 2)


def test_report_late_calls_count_for_latency_but_not_throughput():
    rounds = REPORT.primary_statistics
    assert (rounds.success_count, rounds.throughput) == (90, 44)
    assert rounds.latency_ms["max"] == pytest.approx(1000, rel=0.01)
    timeline = [
        (interval.end_time, interval.rpcs["SubmitFeedback"].throughput) for interval in REPORT.timeline
    ]
    assert timeline == [(1, 80), (2, 8)]


def test_report_rejected_and_unsent_calls_count_as_failures():
    assert REPORT.error_percent == 8
    for text in ("5 OVERLOADED", "3 scheduled calls", "1 sessions could not be deleted"):
        assert text in REPORT.format_table()


def test_report_json_has_released_keys():
    report = REPORT.to_json(["a violation"])
    assert " ".join(report.pop("load")) == (
        "workload users duration rate think processes timeout items dimensions method rounds"
    )
    assert list(report.pop("rpcs")) == ["SubmitFeedback", "CreateSession"]
    latency_ms = dict.fromkeys(["p50", "p90", "p99", "p99.9", "max"], pytest.approx(50, rel=0.01))
    rounds = {"ok": 8, "per_second": 8, "latency_ms": latency_ms, "errors": {"OVERLOADED": 5}}
    assert report.pop("timeline")[1] == {"until": 2, "rpcs": {"SubmitFeedback": rounds}}
    assert report == {
        "seconds": 2,
        "interrupted": False,
        "unsent": 3,
        "sessions_left": 1,
        "generator_cores": 0.25,
        "error_percent": 8,
        "missed": ["a violation"],
    }


@pytest.mark.parametrize(
    ("field", "flag", "passing_limit", "failing_limit"),
    [
        ("max_error_percent", "--max-errors", 8, 7.9),
        ("max_p50_ms", "--max-p50", 2.1, 1.9),
        ("max_p99_ms", "--max-p99", 1010, 990),
        ("min_throughput", "--min-rate", 44, 45),
    ],
)
def test_thresholds_violation_names_its_flag(field, flag, passing_limit, failing_limit):
    assert Thresholds(**{"max_error_percent": 100, field: passing_limit}).list_violations(REPORT) == []
    [violation] = Thresholds(**{"max_error_percent": 100, field: failing_limit}).list_violations(REPORT)
    assert flag in violation


def test_report_without_successful_calls_fails_and_is_plotted(tmp_path):
    counters = CallCounters(Counter({CallKey(0, "CreateSession", "UNREACHABLE", 0): 1}))
    report = LoadTestReport(LoadTestConfig(), counters, 10)
    assert Thresholds(100, max_p99_ms=1).list_violations(report) == ["no SubmitFeedback call succeeded"]
    save_plot(report, tmp_path / "plot.svg")
    assert "CreateSession" in (tmp_path / "plot.svg").read_text()


def test_report_long_test_has_bounded_timeline():
    assert len(LoadTestReport(LoadTestConfig(duration=86_400), CallCounters(), 86_400).timeline) == 120
