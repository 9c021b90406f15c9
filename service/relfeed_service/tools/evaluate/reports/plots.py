"""Plots summaries, with a panel for each data set and measure."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle, product
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from relfeed_service.tools.evaluate.comparison import BASELINES, PEERS
from relfeed_service.tools.evaluate.protocols import Protocol
from relfeed_service.tools.evaluate.reports.summary import Summary
from relfeed_service.tools.evaluate.reports.text import escape_control_characters

type LineStyles = dict[str, dict[str, Any]]

_RC_PARAMS: Any = {
    "text.parse_math": False,  # a $ in a name is literal
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b", "#999933"]
_MARKERS = "osD^v<>PX"
_Y_LABELS = {
    "map": "mean average precision",
    "ndcg": "nDCG at {ndcg_cutoff}",
    "precision": "precision at {cutoff} of the unjudged",
    "hits": "relevant items in the top {cutoff}",
    "found": "relevant items found",
    "left": "mean absolute error of the items left",
    "refined": "mAP gain of the refined query\nover average_vector",
}
_CURVE_KEYS = {"left": "mean_absolute_error", "refined": "gain"}


@contextmanager
def write_figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of the given size in inches, and save it to `path` on exit."""
    with mpl.rc_context(_RC_PARAMS):
        figure = Figure((width, height), layout="constrained")
        yield figure
        figure.savefig(path, dpi=110, bbox_inches="tight")


def plot_summaries(path: Path, summaries: Mapping[str, Summary], protocol: Protocol) -> None:
    panels = [*protocol.measures, *["scope"] * ("precision" in protocol.measures)]
    if protocol.task == "screening":
        panels = ["recall"]
    cells = list(product(summaries, panels))
    column_count = len(panels) if len(summaries) > 1 and len(panels) > 1 else math.ceil(math.sqrt(len(cells)))
    row_count = math.ceil(len(cells) / column_count)
    names = list(dict.fromkeys(name for summary in summaries.values() for name in summary["methods"]))
    styles = _get_line_styles(names, protocol)
    with write_figure(path, 4.2 * column_count + 2.6, max(3.6 * row_count, 0.23 * len(names))) as figure:
        for index, (name, panel) in enumerate(cells, 1):
            axes = figure.add_subplot(row_count, column_count, index)
            axes.grid()
            if panel == panels[0]:
                axes.set_title(escape_control_characters(name), loc="left", fontweight="bold")
            if panel == "recall":
                _plot_recall(axes, summaries[name], styles, protocol)
            else:
                _plot_measure(axes, panel, summaries[name], styles, protocol)
        handles = [Line2D([], [], **style) for style in styles.values()]
        if protocol.task == "screening":
            handles.append(Line2D([], [], color="grey", marker="o", linestyle=""))
            names.append("mean stop")
        figure.legend(handles, list(map(escape_control_characters, names)), loc="outside right upper")


def _get_line_styles(names: Sequence[str], protocol: Protocol) -> LineStyles:
    """Baselines are black, peers are thin, and relfeed's methods are thick. Many peers are all grey."""
    peers = PEERS[protocol.task]
    colors, dashes = cycle(_COLORS), cycle(("--", ":"))
    styles: LineStyles = {}
    for name in names:
        if name in BASELINES[protocol.task]:
            styles[name] = {"color": "black", "linestyle": next(dashes), "linewidth": 1.2}
        elif name not in peers:
            styles[name] = {"color": next(colors), "linewidth": 2.2, "zorder": 3}
        elif protocol.task == "screening":
            styles[name] = {"color": next(colors), "linewidth": 1.1}
        else:
            repeat_count, marker_index = divmod(list(peers).index(name), len(_MARKERS))
            styles[name] = {
                "color": "0.55",
                "linewidth": 0.8,
                "marker": _MARKERS[marker_index],
                "markersize": 4,
                "markerfacecolor": "white" if repeat_count else "0.55",
                "markevery": max(len(protocol.label_counts) // 5, 1),
            }
    return styles


def _plot_measure(axes: Axes, measure: str, summary: Summary, styles: LineStyles, protocol: Protocol) -> None:
    label_counts = summary["labels"]
    for name, method in summary["methods"].items():
        if (result := method.get(measure)) is None:
            continue
        if measure == "scope":
            axes.plot(summary["scopes"], result[-1], **styles[name])
        elif measure == "calibration":
            bins = {key: np.array(sums[-1]) for key, sums in result["bins"].items()}
            counts = bins["items"]
            means = [bins[key][counts > 0] / counts[counts > 0] for key in ("probability_sum", "relevant")]
            axes.plot(*means, **styles[name])
        else:
            axes.plot(label_counts, result[_CURVE_KEYS.get(measure, "mean")], **styles[name])
    unit = "judge calls" if protocol.task == "judge" else "labels"
    if measure == "scope":
        axes.set(xlabel="scope", ylabel=f"precision after {label_counts[-1]} {unit}")
    elif measure == "calibration":
        axes.plot([0, 1], [0, 1], color="grey", linewidth=0.6)
        axes.set(xlabel=f"probability after {label_counts[-1]} {unit}", ylabel="fraction relevant")
    else:
        y_label = _Y_LABELS[measure].format(cutoff=protocol.cutoff, ndcg_cutoff=protocol.ndcg_cutoff)
        axes.set(xlabel=unit, ylabel=y_label)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))


def _plot_recall(axes: Axes, summary: Summary, styles: LineStyles, protocol: Protocol) -> None:
    for name, method in summary["methods"].items():
        axes.plot(summary["screened"], method["recall"], **styles[name])
        stop = method["screened_at_stop"]["mean"], method["recall_at_stop"]["mean"]
        # A thicker line has a larger marker, which stays visible below a peer's at the same point.
        color, size = styles[name]["color"], 45 * styles[name]["linewidth"]
        axes.scatter(*stop, size, color, edgecolor="white", zorder=4, clip_on=False)
    axes.axhline(protocol.target_recall, color="grey", linewidth=0.6)
    axes.set(xlabel="items screened", ylabel="recall", xlim=(0, 1), ylim=(0, 1.03))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
