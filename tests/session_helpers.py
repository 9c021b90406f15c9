"""Synthetic vectors and simulated feedback rounds for the tests."""

import numpy as np

PRESETS = ["auto", "claprid", "covted", "svm_active", "bmpm", "mpm", "svm", "laprls", "rocchio"]


def make_clustered_vectors(row_count=120, dimensions=8, seed=0, class_count=4):
    """Return float32 vectors in which row i belongs to class `i % class_count`."""
    rng = np.random.default_rng(seed)
    centroids = rng.normal(size=(class_count, dimensions))
    noise = 0.7 * rng.normal(size=(row_count, dimensions))
    return (centroids[np.arange(row_count) % class_count] + noise).astype(np.float32)


def run_rounds(session, round_count=2, is_relevant=lambda item_id: item_id % 4 == 0):
    """Answer `round_count` rounds with `is_relevant`, and return the questions and ranking of each step."""
    steps = [session.step()]
    for _ in range(round_count):
        question_ids = steps[-1].questions.ids
        relevant_ids = [item_id for item_id in question_ids if is_relevant(item_id)]
        irrelevant_ids = [item_id for item_id in question_ids if not is_relevant(item_id)]
        steps.append(session.step(relevant_ids, irrelevant_ids))
    return [(step.questions, step.ranking) for step in steps]


def list_session_ids(client):
    """On a shared server, other tests' sessions may expire between two calls."""
    return {info.id for info in client.list_sessions()}


def get_session_snapshot(session):
    """Return the session's next questions, full ranking and labels."""
    return session.select_informative(5), session.rank(None, include_labeled=True), session.feedback()
