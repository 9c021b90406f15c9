"""Seeded vectors, models and design problems for the tests of the methods."""

import time
from contextvars import copy_context

import numpy as np
import pytest

from relfeed_service.methods.corpus import Block, Corpus, Part
from relfeed_service.methods.deadline import Deadline, current_deadline
from relfeed_service.methods.design.objective import Objective
from relfeed_service.methods.fitted_model import RowFilter
from relfeed_service.methods.labels import Labels
from relfeed_service.methods.parameters import Parameters
from relfeed_service.methods.registry import PRESETS, RANKERS, SELECTORS, Method
from relfeed_service.methods.runner import ModelRunner, Query

METRICS = ["cosine", "euclidean", "dot"]
KERNELS = ["gaussian", "linear"]
ALL_ROWS = RowFilter(np.zeros(0, np.intp))

METHODS = sorted(
    {*PRESETS.values()}
    | {(name, "laprls") for name in SELECTORS.keys() - {pair[0] for pair in PRESETS.values()}}
    | {("top", name) for name in RANKERS.keys() - {pair[1] for pair in PRESETS.values()}}
)
every_method = pytest.mark.parametrize("method", METHODS, ids="+".join)
every_ranker = pytest.mark.parametrize("method", [("top", name) for name in RANKERS], ids=list(RANKERS))


def make_clusters(item_count=160, dimensions=12, class_count=4, spread=0.4, seed=0):
    """Return vectors, their classes (row i has the class i % class_count) and the class centers."""
    rng = np.random.default_rng(seed)
    centers, classes = rng.normal(size=(class_count, dimensions)), np.arange(item_count) % class_count
    vectors = centers[classes] + spread * rng.normal(size=(item_count, dimensions))
    return vectors.astype(np.float32), classes, centers.astype(np.float32)


def name_vectors(vectors):
    if isinstance(vectors, list | tuple):
        return {"": np.array(vectors)} if vectors else {}
    return vectors if isinstance(vectors, dict) else {"": vectors}


def make_labels(labels=(), weights=()):
    """`labels` maps rows to grades, and `weights` maps some of those rows to weights."""
    labels, weights = dict(sorted(dict(labels).items())), dict(weights)
    return Labels(
        np.array(list(labels), np.intp),
        np.array(list(labels.values()), float),
        np.array([weights.get(row, 1.0) for row in labels]),
    )


def make_runner(
    vectors,
    positive=(),
    negative=(),
    metric="euclidean",
    method=("auto", "auto"),
    scores=None,
    cache=None,
    **parameters,
):
    """`vectors` is a matrix, named matrices or a corpus, and `method` a selector and a ranker."""
    corpus = vectors if isinstance(vectors, Corpus) else Corpus([Part(Block(name_vectors(vectors)))])
    query = Query(name_vectors(positive), name_vectors(negative), metric)
    return ModelRunner(corpus, query, Method(*method, Parameters(**parameters)), scores, cache)


def fit_model(vectors, labels=(), positive=(), weights=(), **options):
    return make_runner(vectors, positive, **options).fit_labels(make_labels(labels, weights))


def fit_ranker(ranker, vectors, labels=(), positive=(), **options):
    return fit_model(vectors, labels, positive, method=("top", ranker), **options).result


def make_training_data(vectors, labels=(), positive=(), weights=(), **options):
    return make_runner(vectors, positive, **options).prepare_data(make_labels(labels, weights))


def get_ranking(model, count=10**9, include_labeled=False, min_probability=None):
    return model.get_ranking_page(ALL_ROWS, 0, count, include_labeled, min_probability)


def select_questions(model, count=5, test_rows=None):
    return model.select_questions(ALL_ROWS, count, test_rows)[0]


def run_rounds(runner, is_relevant, round_count, batch_size=5, labels=()):
    """Answer the runner's questions truthfully, and return the last model."""
    labels = dict(labels)
    for _ in range(round_count):
        rows = select_questions(runner.fit_labels(make_labels(labels)), batch_size).rows
        labels |= {row: float(is_relevant[row]) for row in rows.tolist()}
    return runner.fit_labels(make_labels(labels))


def make_objective(seed, size=40, test_count=None, rank=None):
    """Return a design on a Gaussian kernel, or with `rank` on a linear one."""
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(size + (test_count or 0), rank or 4))
    joint = points @ points.T if rank else np.exp(-((points[:, None] - points) ** 2).sum(2) / 6)
    joint *= 10 ** rng.uniform(-1, 2)
    V = slice(size, None) if test_count else slice(size)
    return Objective(joint[:size, :size], joint[:size, V], np.trace(joint[V, V]))


def run_with_expired_deadline(function):
    def run():
        current_deadline.set(Deadline(time.monotonic() - 1))
        function()

    copy_context().run(run)
