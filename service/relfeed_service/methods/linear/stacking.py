"""Combines the components by logistic regression on their leave-one-out scores.

Each component is standardized over the items, so its scale is irrelevant. The labels then decide how much
each one counts, and the result is a log-odds of relevance.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from relfeed_service.methods.arrays import (
    FloatArray,
    compute_probabilities,
    iterate_slices,
    locate_rows,
)
from relfeed_service.methods.base import TrainingData
from relfeed_service.methods.dataset import Dataset
from relfeed_service.methods.deadline import check_deadline
from relfeed_service.methods.labels import Labels
from relfeed_service.methods.linalg import factor_cholesky, invert_cholesky
from relfeed_service.methods.linear.components import LANDMARK_COUNT, Component, fit_components
from relfeed_service.methods.points import LinearFunction, Points

# The Gaussian prior of the logistic regression.
PRIOR_SLOPE = 1.5  # log-odds for a standard deviation of all components together
PRIOR_SLOPE_DEVIATION = 1.0
PRIOR_WEIGHT_DEVIATION = 0.2  # of one component, apart from the others
PRIOR_RELEVANT_COUNT = 10
PRIOR_INTERCEPT_DEVIATION = 2.5
PRIOR_FIRST_STAGE_WEIGHT = 0.5
PRIOR_INCLUSION_LOG_ODDS = 2.0  # that a name is informative

_MIN_WEIGHT_FRACTION = 0.01  # of a component's prior weight
_MAX_NEWTON_STEPS = 50
_LOG_ODDS_TOLERANCE = 0.005


@dataclass(frozen=True, eq=False)
class GlobalModel:
    dataset: Dataset
    function: LinearFunction
    radial_terms: list[tuple[Component, float]]
    first_stage_weight: float
    inclusions: FloatArray  # the probability that each name is informative
    held_out: FloatArray  # the log-odds of each labeled item, without its own label

    def score_points(self, points: Points) -> FloatArray:
        return self.function.compute_values(points) + self._evaluate_radial_terms(points)

    def score_corpus(self) -> FloatArray:
        dataset = self.dataset
        scores = dataset.evaluate_function(self.function)
        if self.radial_terms:
            rows = np.arange(dataset.item_count)
            for part in iterate_slices(dataset.item_count, LANDMARK_COUNT + dataset.sample.values_per_row):
                scores[part] += self._evaluate_radial_terms(dataset.take_points(rows[part]))
        if dataset.first_stage_prior is not None:
            scores += self.first_stage_weight * dataset.first_stage_prior
        return scores

    def _evaluate_radial_terms(self, points: Points) -> FloatArray | float:
        return sum(
            weight * (term.basis.transform_points(points.matrices[term.name_index]) @ term.direction)
            for term, weight in self.radial_terms
            if term.basis
        )


def fit_global_model(data: TrainingData) -> GlobalModel:
    """Fit the model. There must be a query or a label."""
    dataset, labels, components = data.dataset, data.labels, list(fit_components(data))
    held_out = np.column_stack([component.held_out[len(dataset.queries) :] for component in components])
    means, deviations = _compute_score_moments(data, components, held_out)
    first_stage = (
        np.zeros(len(labels)) if dataset.first_stage_prior is None else dataset.first_stage_prior[labels.rows]
    )
    features = np.vstack([((held_out - means) / deviations).T, first_stage, np.ones(len(labels))]).T
    coefficients, inclusions = _fit_coefficients(data, features, components)

    weights = coefficients[:-2]
    directions = [np.zeros(matrix.shape[1], np.float32) for matrix in dataset.queries.matrices]
    curvatures = [0.0] * len(directions)
    terms = list(zip(components, (weights / deviations).tolist(), strict=True))
    for component, weight in terms:
        if not component.basis:
            directions[component.name_index] += weight * component.direction
            curvatures[component.name_index] += weight * component.curvature
    offset = float(coefficients[-1] - weights @ (means / deviations))
    return GlobalModel(
        dataset,
        LinearFunction(tuple(directions), tuple(curvatures), offset),
        [(component, weight) for component, weight in terms if component.basis],
        float(coefficients[-2]),
        inclusions,
        features @ coefficients,
    )


def _compute_score_moments(
    data: TrainingData, components: list[Component], held_out: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each component's mean and standard deviation on the sample. The latter is never 0."""
    scores = np.array([component.sample_scores for component in components], np.float64)
    if len(data.labels):
        order = np.argsort(data.labels.rows)
        indices, is_labeled = locate_rows(data.labels.rows[order], data.dataset.sample_rows)
        scores[:, is_labeled] = held_out[order[indices[is_labeled]]].T
    sizes = np.array([np.linalg.norm(component.direction) - component.curvature for component in components])
    deviations = scores.std(axis=1)
    return scores.mean(axis=1), np.where(deviations > 1e-6 * sizes, deviations, np.inf)


def _fit_coefficients(
    data: TrainingData, features: FloatArray, components: list[Component]
) -> tuple[FloatArray, FloatArray]:
    """Also return the probability that each name is informative, from the evidence with and without it."""

    def fit_names(inclusions: FloatArray, initial: FloatArray | None) -> tuple[FloatArray, float]:
        mean, covariance = _make_prior(data, components, inclusions)
        return _fit_logistic_regression(
            features, data.labels, mean, covariance, mean if initial is None else initial
        )

    inclusions: FloatArray = np.ones(len(data.dataset.spaces))
    coefficients, evidence = fit_names(inclusions, None)
    if len(inclusions) == 1:
        return coefficients, inclusions
    evidences = np.array([fit_names(others, coefficients)[1] for others in 1 - np.eye(len(inclusions))])
    inclusions = compute_probabilities(PRIOR_INCLUSION_LOG_ODDS + evidence - evidences)
    return fit_names(inclusions, coefficients)[0], inclusions


def _make_prior(
    data: TrainingData, components: list[Component], inclusions: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the mean and covariance of the component weights, the first-stage weight and the intercept."""
    examples = data.examples
    relevant_weight = float(examples.weights @ examples.grades)
    # Standardization makes any evidence look equally strong, so weak evidence gets a lower slope.
    strength = (relevant_weight + 0.05) / (relevant_weight + 0.5)
    intercept = np.log(PRIOR_RELEVANT_COUNT / (data.dataset.item_count + 10 * PRIOR_RELEVANT_COUNT))
    inclusions = np.maximum(inclusions / inclusions.max(), _MIN_WEIGHT_FRACTION)
    inclusions = inclusions[[component.name_index for component in components]]
    weights = inclusions * [component.prior_weight for component in components]
    weights *= strength / weights.sum()
    deviations = [
        *(strength * PRIOR_WEIGHT_DEVIATION * inclusions),
        PRIOR_WEIGHT_DEVIATION,
        PRIOR_INTERCEPT_DEVIATION,
    ]
    covariance = np.diag(np.square(deviations))
    covariance[:-2, :-2] += PRIOR_SLOPE_DEVIATION**2 * np.outer(weights, weights)
    return np.array([*(PRIOR_SLOPE * weights), PRIOR_FIRST_STAGE_WEIGHT, intercept]), covariance


def _fit_logistic_regression(
    features: FloatArray, labels: Labels, mean: FloatArray, covariance: FloatArray, initial: FloatArray
) -> tuple[FloatArray, float]:
    """Return the posterior mode, and Laplace's approximation of the log evidence.

    All coefficients but the last stay positive.
    """
    precision = invert_cholesky(factor_cholesky(covariance))
    minima = np.append(_MIN_WEIGHT_FRACTION * mean[:-1], -np.inf)
    coefficients = np.maximum(initial, minima)
    weighted, log_odds = features.T * labels.weights, features @ coefficients
    for _ in range(_MAX_NEWTON_STEPS):
        check_deadline()
        p = compute_probabilities(log_odds)
        gradient = weighted @ (p - labels.grades) + precision @ (coefficients - mean)
        hessian = (weighted * (p - p * p)) @ features + precision
        # A high curvature holds a coefficient at its bound while the gradient points beyond it.
        barrier = np.diag(1e12 * ((coefficients <= minima) & (gradient > 0)))
        step = lapack.dposv(hessian + barrier, gradient)[1]
        # This damping guarantees a descent on the logistic loss.
        change = float(np.abs(features @ step).max(initial=1e-9))
        coefficients = np.maximum(coefficients - math.log1p(change) / change * step, minima)
        log_odds = features @ coefficients
        if change < _LOG_ODDS_TOLERANCE:
            break
    loss = labels.weights @ (np.logaddexp(0, log_odds) - labels.grades * log_odds)
    loss += (coefficients - mean) @ precision @ (coefficients - mean) / 2
    return coefficients, -loss - np.linalg.slogdet(hessian @ covariance)[1] / 2
