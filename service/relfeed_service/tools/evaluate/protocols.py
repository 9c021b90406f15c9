"""The settings of an experiment, and the named presets of `--protocol`. `--help` imports this module."""

from dataclasses import dataclass
from typing import Any, Literal

type Task = Literal["feedback", "judge", "screening"]


@dataclass(frozen=True)
class Protocol:
    """The settings of an experiment.

    Attributes:
        start: The source of the queries in a data set with class labels. "held_out": a held-out fifth of
            the items. "per_class": up to 20 held-out items of each class. "examples": no query, but
            `example_counts` labeled items, of the target class and of the others.
        query_count: The number of trials; 0 uses every available query.
        pool_size: The number of first-stage results that a method receives; 0 passes all.
        cutoff: The k of precision and hits.
        is_hybrid: Whether the first stage is the sum of the standardized engine score and similarity.
        budgets: The numbers of judge calls to compare, in ascending order.
    """

    task: Task = "feedback"
    methods: tuple[str, ...] = ("auto", "claprid", "svm_active", "rocchio")
    measures: tuple[str, ...] = ("map", "precision", "found")
    include_peers: bool = False
    start: Literal["held_out", "per_class", "examples"] = "held_out"
    example_counts: tuple[int, int] = (3, 8)
    query_count: int = 100
    pool_size: int = 1000
    batch_size: int = 5
    round_count: int = 4
    cutoff: int = 20
    ndcg_cutoff: int = 10
    error_rate: float = 0.0
    skip_rate: float = 0.0
    is_off_manifold: bool = False
    is_hybrid: bool = False
    seed: int = 0
    budgets: tuple[int, ...] = (10, 20, 40)
    target_class: str | None = None
    target_recall: float = 0.95
    confidence: float = 0.95
    is_dense_only: bool = False

    @property
    def label_counts(self) -> list[int]:
        """The number of labels, or of judge calls, at each measurement."""
        if self.task == "judge":
            return [0, *self.budgets]
        return [self.batch_size * round_index for round_index in range(self.round_count + 1)]

    def to_json(self) -> dict[str, Any]:
        return {
            "task": self.task,
            "methods": self.methods,
            "measures": self.measures,
            "start": self.start,
            "queries": self.query_count,
            "pool": self.pool_size,
            "batch": self.batch_size,
            "rounds": self.round_count,
            "at": self.cutoff,
            "ndcg_at": self.ndcg_cutoff,
            "wrong": self.error_rate,
            "skip": self.skip_rate,
            "off_manifold": self.is_off_manifold,
            "hybrid": self.is_hybrid,
            "seed": self.seed,
            "budgets": self.budgets,
            "target_recall": self.target_recall,
            "confidence": self.confidence,
            "dense_only": self.is_dense_only,
        }

    def format_measure_title(self, measure: str) -> str:
        return MEASURE_TITLES[measure].format(
            cutoff=self.cutoff, ndcg_cutoff=self.ndcg_cutoff, target_recall=100 * self.target_recall
        )


PROTOCOLS = {
    "standard": Protocol(),
    "mining": Protocol(methods=("auto:goal=find", "auto"), measures=("found",), round_count=20),
    "judge": Protocol(task="judge", methods=("auto",), measures=("ndcg",), pool_size=200, error_rate=0.1),
    "screening": Protocol(
        task="screening",
        methods=("auto:goal=find",),
        measures=("screened_at_target", "screened_at_stop", "recall_at_stop"),
        include_peers=True,
        start="examples",
        example_counts=(1, 1),
        query_count=3,
        pool_size=0,
        batch_size=10,
    ),
    # Zhang et al. 2009, section 5.3
    "claprid": Protocol(
        methods=("claprid", "covted", "laprls", "svm_active", "svm"),
        measures=("precision", "map"),
        start="per_class",
        query_count=0,
        pool_size=0,
    ),
    # Peng and King, section 4
    "bmpm": Protocol(
        methods=("bmpm", "mpm", "svm"),
        measures=("hits", "map"),
        start="examples",
        query_count=30,
        pool_size=0,
        batch_size=10,
        round_count=10,
        cutoff=50,
    ),
}

MEASURE_TITLES = {
    "map": "Mean average precision",
    "ndcg": "nDCG at {ndcg_cutoff}",
    "precision": "Precision at {cutoff}, judged items excluded",
    "hits": "Relevant items in the top {cutoff}, confirmed ones included",
    "found": "Relevant items found among the questions",
    "calibration": "Calibration of the top 100 probabilities",
    "left": "Estimate of the relevant items left in the pool",
    "refined": "Plain search of the whole database, by mean average precision",
    "screened_at_target": "Fraction screened at {target_recall:g}% recall",
    "screened_at_stop": "Fraction screened at the stop",
    "recall_at_stop": "Recall at the stop",
}

TASK_MEASURES: dict[Task, tuple[str, ...]] = {
    "feedback": ("map", "ndcg", "precision", "hits", "found", "calibration", "left", "refined"),
    "judge": ("map", "ndcg", "hits", "calibration"),
    "screening": PROTOCOLS["screening"].measures,
}
