"""The components of the global model. Each is fitted to the vectors of one name."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from relfeed_service.methods.arrays import (
    FloatArray,
    Matrix,
    NamedArrays,
    compute_row_lengths,
    count_values_per_row,
    iterate_slices,
    locate_rows,
    sample_evenly,
    to_dense,
)
from relfeed_service.methods.base import TrainingData
from relfeed_service.methods.dataset import Dataset
from relfeed_service.methods.deadline import check_deadline
from relfeed_service.methods.graph import compute_squared_distances
from relfeed_service.methods.linear.ridge import CenteredMatrix, solve_ridge

# The noise of a relevant and of an irrelevant label. To find the last relevant items, a model must
# discount the irrelevant ones, since they were all near misses.
NOISE_BY_GOAL = {"rank": (0.7, 3.0), "find": (0.5, 12.0)}

MAX_COLD_START_COUNT = 1000  # up to this many examples, a fit is independent of the previous one

MAX_TERM_DENSITY = 0.2
MIN_DOCUMENT_FREQUENCY = 3
TERM_SMOOTHING = 0.3
TERM_PRIOR_WEIGHT = 1.5
TERM_RIDGE_PRIOR_WEIGHT = 0.5  # of the ridge regression on the same vectors

MAX_RADIAL_COLUMN_COUNT = 32
LANDMARK_COUNT = 128
_WIDTH_NEIGHBOR_COUNT = 8


@dataclass(frozen=True, eq=False)
class RadialBasis:
    """Normalized Gaussian features, for vectors with too few columns for a hyperplane to suffice."""

    landmarks: FloatArray
    width: float

    def transform_points(self, points: Matrix) -> FloatArray:
        distances = compute_squared_distances(to_dense(points), self.landmarks)
        distances -= distances.min(axis=1, keepdims=True)
        distances *= -1 / self.width
        features = np.exp(np.maximum(distances, -30, out=distances), out=distances)
        features /= np.sqrt(np.einsum("ij,ij->i", features, features))[:, None]
        return features


@dataclass(frozen=True, eq=False)
class Component:
    """The score of x is direction . x + curvature |x|^2, or direction . basis(x)."""

    name_index: int
    direction: FloatArray
    held_out: FloatArray  # the score of each example when the component is fitted without it
    sample_scores: FloatArray  # of `Dataset.sample_rows`
    basis: RadialBasis | None = None
    curvature: float = 0.0
    prior_weight: float = 1.0  # relative to the other components


def fit_components(data: TrainingData) -> Iterator[Component]:
    dataset = data.dataset
    for index, (X, sample) in enumerate(
        zip(data.example_points.matrices, dataset.sample.matrices, strict=True)
    ):
        counts = dataset.get_derived(f"terms/{index}", partial(_count_documents, dataset, index))
        ridge = _fit_ridge(data, index, X, sample, None)
        yield replace(ridge, prior_weight=TERM_RIDGE_PRIOR_WEIGHT) if counts else ridge
        if X.shape[1] <= MAX_RADIAL_COLUMN_COUNT:
            arrays = dataset.get_derived(f"radial/{index}", partial(_build_radial_basis, sample))
            basis = RadialBasis(arrays["landmarks"], float(arrays["width"]))
            yield _fit_ridge(data, index, basis.transform_points(X), arrays["sample"], basis)
        if not data.examples.is_relevant.any():
            continue
        if dataset.metric == "euclidean":
            yield _fit_centroid(data, index, X, sample)
        if counts:
            yield _fit_terms(data, index, counts["frequencies"])


def _fit_ridge(
    data: TrainingData, index: int, X: Matrix, sample: Matrix, basis: RadialBasis | None
) -> Component:
    check_deadline()
    key, rows = f"ridge/{index}/{basis is None}", data.examples.rows
    moments = data.dataset.get_derived(key, partial(_compute_moments, sample))
    center = moments["center"]
    matrix = CenteredMatrix(X, center, float(moments["variance"]))
    initial_dual = np.zeros(len(rows))
    if len(rows) > MAX_COLD_START_COUNT and (previous := data.warm_starts.get(key)):
        indices, is_present = locate_rows(previous["rows"], rows)
        initial_dual[is_present] = previous["dual"][indices[is_present]]
    dual, direction, held_out = solve_ridge(
        matrix, data.examples, NOISE_BY_GOAL[data.parameters.goal], initial_dual
    )
    order = np.argsort(rows)
    data.warm_starts[key] = {"rows": rows[order], "dual": dual[order]}
    return Component(index, direction, held_out + direction @ center, sample @ direction, basis)


def _fit_centroid(data: TrainingData, index: int, X: Matrix, sample: Matrix) -> Component:
    """Score by the distance from the mean of the relevant examples, which no hyperplane can express."""
    fractions = data.examples.compute_class_fractions(True)
    mean = fractions.astype(np.float32) @ X
    squares = data.dataset.get_derived(
        f"squares/{index}", lambda: {"sample": compute_row_lengths(sample) ** 2}
    )
    sample_scores, maximum = sample @ mean - squares["sample"] / 2, float(mean @ mean) / 2
    distances = maximum - (X @ mean - compute_row_lengths(X) ** 2 / 2)
    held_out = maximum - distances / np.maximum(1 - fractions, 1e-3) ** 2
    held_out[fractions > 0.9] = sample_scores.mean()  # the other relevant examples are negligible
    return Component(index, mean, held_out, sample_scores, curvature=-0.5)


def _compute_moments(sample: Matrix) -> NamedArrays:
    sample = sample.astype(np.float64)
    center = sample.mean(axis=0)
    variance = np.square(compute_row_lengths(sample)).mean() - center @ center
    return {"center": center.astype(np.float32), "variance": np.array(max(variance, 1e-9))}


def _build_radial_basis(sample: Matrix) -> NamedArrays:
    landmarks = to_dense(sample[sample_evenly(np.arange(sample.shape[0]), LANDMARK_COUNT)])
    distances = np.sort(compute_squared_distances(landmarks, landmarks))[:, : _WIDTH_NEIGHBOR_COUNT + 1]
    basis = RadialBasis(landmarks, max(float(distances[:, -1].mean()), 1e-4))
    return {"landmarks": landmarks, "width": np.array(basis.width), "sample": basis.transform_points(sample)}


def _count_documents(dataset: Dataset, index: int) -> NamedArrays:
    """Return each column's item count, if the vectors are term weights: non-negative and mostly zero."""
    sample, (name, space) = dataset.sample.matrices[index], list(dataset.spaces.items())[index]
    if space.origin is not None or sample.min() < 0:
        return {}
    if (sample > 0).sum() > MAX_TERM_DENSITY * sample.shape[0] * sample.shape[1]:
        return {}
    frequencies, rows = np.zeros(sample.shape[1], np.float32), np.arange(dataset.item_count)
    for part in iterate_slices(dataset.item_count, count_values_per_row(sample)):
        vectors = sparse.csr_array(
            dataset.corpus.gather_values(name, lambda stored: stored.vectors, rows[part])
        )
        frequencies += np.bincount(vectors.indices[vectors.data > 0], minlength=len(frequencies))
    return {"frequencies": frequencies}


def _fit_terms(data: TrainingData, index: int, frequencies: FloatArray) -> Component:
    """Weight each term by the log-ratio of its smoothed frequency in the relevant items to that in all.

    Unlike ridge regression, it gives a rare term a high weight after a single relevant item that has it.
    """
    examples, X = data.examples, data.example_points.matrices[index]
    members = np.flatnonzero(examples.is_relevant)
    relevant, weights = sparse.csr_array(X[members]), (examples.weights * examples.grades)[members]
    columns, weights = relevant.indices.astype(np.intp), weights.astype(np.float32)
    entry_weights = np.repeat(weights, np.diff(relevant.indptr)) * (relevant.data > 0)
    counts, entry_frequencies = (
        np.bincount(columns, entry_weights)[columns].astype(np.float32),
        frequencies[columns],
    )
    baseline = math.log1p(weights.sum() / (TERM_SMOOTHING * data.dataset.item_count))
    smoothing, is_frequent = (
        TERM_SMOOTHING * np.maximum(entry_frequencies, 1),
        entry_frequencies >= MIN_DOCUMENT_FREQUENCY,
    )

    def compute_log_ratios(counts: FloatArray) -> FloatArray:
        return np.asarray((np.log(1 + counts / smoothing) - baseline) * is_frequent)

    direction = np.float32(-baseline) * (frequencies >= MIN_DOCUMENT_FREQUENCY)
    direction[columns] = compute_log_ratios(counts)
    held_out, held_out_values = X @ direction, relevant.data * compute_log_ratios(counts - entry_weights)
    relevant.data = held_out_values
    held_out[members] = relevant.sum(axis=1)
    sample_scores = data.dataset.sample.matrices[index] @ direction
    return Component(index, direction, held_out, sample_scores, prior_weight=TERM_PRIOR_WEIGHT)
