"""Plots throughput and latency over the duration of a load test."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from relfeed_service.tools.loadtest.report import LoadTestReport


def save_plot(report: LoadTestReport, path: Path) -> None:
    figure = Figure((10, 6.5), layout="constrained")
    rate_axes, latency_axes = figure.subplots(2, sharex=True)
    times = [interval.end_time for interval in report.timeline]
    for index, name in enumerate(report.rpcs):
        series, colour = [interval.rpcs.get(name) for interval in report.timeline], f"C{index}"
        rate_axes.plot(
            times, [rpc.throughput if rpc else 0 for rpc in series], ".-", color=colour, label=name
        )
        for quantile, line_style in (("p50", ".-"), ("p99", ".:")):
            latencies = np.array([rpc and rpc.latency_ms[quantile] for rpc in series], float)
            latency_axes.plot(times, latencies, line_style, color=colour)
    width = report.config.duration / report.config.interval_count
    error_rates = [
        sum(rpc.error_counts.total() for rpc in interval.rpcs.values()) / width
        for interval in report.timeline
    ]
    rate_axes.plot(times, error_rates, "kx--", label="failed")
    rate_axes.set(title=report.title, ylabel="calls a second", ylim=(0, None))
    latency_axes.set(xlabel="seconds", ylabel="ms: p50 solid, p99 dotted")
    if any(rpc.success_count for interval in report.timeline for rpc in interval.rpcs.values()):
        latency_axes.set_yscale("log")
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path)
