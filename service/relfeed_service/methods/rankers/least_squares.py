"""Laplacian regularized least squares (Belkin et al. 2006; equations 14 and 24) and ridge regression (5)."""

from relfeed_service.methods.arrays import FloatArray
from relfeed_service.methods.base import RankerResult, TrainingData
from relfeed_service.methods.points import Points
from relfeed_service.methods.priors import LaplacianPrior, RidgePrior
from relfeed_service.methods.rankers.fallbacks import keep_order
from relfeed_service.methods.rankers.scoring import score_corpus

BASE_RATE = 0.05  # the expected grade of an item that resembles no labeled one


def fit_laprls(data: TrainingData) -> RankerResult:
    return _fit_regression(data, LaplacianPrior(data))


def fit_ridge(data: TrainingData) -> RankerResult:
    return _fit_regression(data, RidgePrior(data))


def _fit_regression(data: TrainingData, prior: RidgePrior) -> RankerResult:
    examples = data.kernel_examples[0]
    if not len(examples):
        return keep_order(data, prior.parameters)
    mean, pool_values = prior.fit_mean(examples.grades - BASE_RATE)

    def score_points(points: Points) -> FloatArray:
        return BASE_RATE + mean.compute_values(points)

    scores = BASE_RATE + score_corpus(data, mean.compute_values, mean.basis_size, pool_values)
    return RankerResult(scores, score_points, boundary=0.5, parameters=prior.parameters)
