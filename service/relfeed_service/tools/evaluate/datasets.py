"""Validated data sets: item vectors with either class labels or judged queries."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from relfeed_service.methods.arrays import FloatArray, IndexArray

METRICS = ("cosine", "euclidean", "dot")


class EvaluationError(ValueError):
    """The data or the options are invalid. The message names the cause."""


@dataclass(frozen=True, eq=False)
class ClassLabels:
    """One class for each item. An item is relevant to a query of its class."""

    codes: IndexArray  # indices into `names`
    names: list[str]  # in order of first appearance, so that renaming a class changes no result

    @classmethod
    def from_values(cls, values: ArrayLike, item_count: int) -> Self:
        labels = np.asarray(values)
        if labels.shape not in ((item_count,), (item_count, 1)):
            raise EvaluationError(
                f"{item_count:,} items need one label each, but the labels have the shape {labels.shape}"
            )
        if len(missing_rows := np.flatnonzero(np.isin(labels.astype(str), ("", "nan", "NaN", "<NA>")))):
            raise EvaluationError(f"the label of row {missing_rows[0]} (counting from 0) is empty or NaN")
        code_by_label: dict[Any, int] = {}
        codes = [code_by_label.setdefault(label, len(code_by_label)) for label in labels.ravel().tolist()]
        if len(code_by_label) == 1:
            raise EvaluationError("every item has the same label, so no item is irrelevant")
        return cls(np.array(codes), list(map(str, code_by_label)))


@dataclass(frozen=True, eq=False)
class Qrels:
    """The relevant items of one query."""

    rows: IndexArray
    gains: FloatArray  # positive, one for each row
    ideal_gains: FloatArray  # descending; includes the relevant documents that have no vector

    @classmethod
    def from_rows(cls, rows: IndexArray) -> Self:
        """Return binary judgments: each of `rows` has the gain 1."""
        gains = np.ones(len(rows))
        return cls(rows, gains, gains)


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """A first-stage result: ascending item rows, and a score for each. Higher is better."""

    rows: IndexArray
    scores: FloatArray


@dataclass(frozen=True, eq=False)
class JudgedQuery:
    """A user's query. It has a vector, an engine result, or both."""

    vector: FloatArray | None
    qrels: Qrels
    engine_result: ScoredRows | None


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    features: FloatArray  # has no columns if the items have only `tfidf`
    relevance: ClassLabels | list[JudgedQuery]
    metric: str = "cosine"
    load_summary: str = ""  # which columns or arrays were used and which were not
    tfidf: sparse.csr_array | None = None  # loaded for the screening protocol only

    def __post_init__(self) -> None:
        if self.metric not in METRICS:
            raise EvaluationError(f"the metric is {self.metric!r}: choose from {', '.join(METRICS)}")

    @classmethod
    def from_arrays(cls, name: str, features: ArrayLike, labels: ArrayLike, metric: str) -> Self:
        vectors = validate_vectors(features, "features")
        return cls(name, vectors, ClassLabels.from_values(labels, len(vectors)), metric)


def validate_vectors(values: ArrayLike, array_name: str) -> FloatArray:
    """Return `values` as a finite floating-point matrix, with all axes after the first flattened."""
    array = np.asarray(values)
    if array.dtype.kind not in "fiub" or array.ndim < 2 or not array.size:
        raise EvaluationError(
            f"the {array_name} must be rows of numbers, not {array.dtype} of shape {array.shape}"
        )
    matrix = array.reshape(len(array), -1).astype(np.result_type(array, np.float32), copy=False)
    if len(invalid_rows := np.flatnonzero(~np.isfinite(matrix).all(axis=1))):
        raise EvaluationError(
            f"row {invalid_rows[0]} (counting from 0) of the {array_name} contains NaN or infinity"
        )
    squares_fit_float32 = 1e-15 < max(matrix.max(), -matrix.min()) < 1e15
    return matrix if squares_fit_float32 else matrix.astype(np.float64)


def load_digits_dataset() -> Dataset:
    """Return Alpaydin and Kaynak's 1,797 handwritten digits of 8 x 8 pixels, from scikit-learn."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    return Dataset.from_arrays("digits", pixels.astype(np.float32), labels, "cosine")


def generate_synthetic_dataset() -> Dataset:
    """Return the BMPM paper's data set: nine Gaussian classes of 100 points and one of 30.

    The paper gives no dimension, means or covariances. These values make the classes overlap.
    """
    rng, dimension = np.random.default_rng(0), 10
    class_sizes = [30] + [100] * 9
    clusters = [
        rng.normal(size=dimension)
        + rng.normal(size=(size, dimension)) @ rng.normal(scale=0.4, size=(dimension, dimension))
        for size in class_sizes
    ]
    labels = np.repeat(range(len(class_sizes)), class_sizes)
    return Dataset.from_arrays("synthetic", np.vstack(clusters), labels, "euclidean")


BUILT_IN_DATASETS = {"digits": load_digits_dataset, "synthetic": generate_synthetic_dataset}
