"""Figure 1 of the CLapRID paper: the six points of two noisy circles that each design selects."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import relfeed
from relfeed_service.methods.arrays import FloatArray
from relfeed_service.tools.evaluate.reports.plots import write_figure

_OUTER_POINT_COUNT, _INNER_POINT_COUNT, _QUESTION_COUNT = 20, 10, 6
_PAPER_PARAMETERS = relfeed.Method(alpha=1e-3, beta=1e-6, neighbours=5)
# The paper omits these. The result depends on the kernel width, so several are shown.
_RADII, _NOISE_SCALE, _KERNEL_WIDTHS = (1.0, 0.3), 0.03, (0.05, 0.2, 1.0)

type Selections = dict[str, dict[float, list[int]]]
"""The selected rows, by preset and kernel width."""


def generate_points(seed: int) -> FloatArray:
    """Return the points of the outer circle, then those of the inner one."""
    circles = [
        radius * np.exp(2j * np.pi * np.arange(count) / count)
        for radius, count in zip(_RADII, (_OUTER_POINT_COUNT, _INNER_POINT_COUNT), strict=True)
    ]
    points: FloatArray = np.concatenate(circles).view(float).reshape(-1, 2)
    return points + np.random.default_rng(seed).normal(scale=_NOISE_SCALE, size=points.shape)


def select_points(client: relfeed.Client, points: FloatArray) -> Selections:
    def select_rows(preset: str, width: float) -> list[int]:
        method = replace(_PAPER_PARAMETERS, preset=preset, kernel_width=width)
        session = client.create_session(points, metric="euclidean", method=method)
        try:
            return list(map(int, session.select_informative(_QUESTION_COUNT).ids))
        finally:
            session.delete()

    return {
        preset: {width: select_rows(preset, width) for width in _KERNEL_WIDTHS}
        for preset in ("covted", "claprid")
    }


def describe_selections(selections: Selections) -> Iterator[str]:
    for preset, rows_by_width in selections.items():
        for width, rows in rows_by_width.items():
            outer_count = sum(row < _OUTER_POINT_COUNT for row in rows)
            yield f"{preset}, kernel width {width:g}: {outer_count} of {_QUESTION_COUNT} on the big circle"


def plot_selections(path: Path, points: FloatArray, selections: Selections) -> None:
    panel_rows = [rows for rows_by_width in selections.values() for rows in rows_by_width.values()]
    with write_figure(path, 3 * len(_KERNEL_WIDTHS), 3.2 * len(selections)) as figure:
        panels = figure.subplots(len(selections), len(_KERNEL_WIDTHS)).flat
        for axes, title, rows in zip(panels, describe_selections(selections), panel_rows, strict=True):
            axes.scatter(*points.T, color="grey", s=14)
            axes.scatter(*points[rows].T, color="#d55e00", s=60)
            for rank, row in enumerate(rows, 1):
                axes.annotate(str(rank), points[row], xytext=(6, 4), textcoords="offset points")
            axes.set(title=title.replace(": ", "\n"), aspect="equal", xlim=(-1.25, 1.25), ylim=(-1.2, 1.25))
            axes.set_axis_off()
