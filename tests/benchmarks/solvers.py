"""The design solver beside MultiTaskLasso, and BMPM beside its cone program.

Each design is on the 300 nearest neighbours of one item: of scikit-learn's digits, or of a file's `features`.
relfeed's CPU time starts from the covariance. The peer's excludes its factorization, and it is stopped as
early as the gap allows, by its tolerance or by its count of sweeps, whichever is faster.
"""

import argparse
import sys
import time
import timeit
import warnings

import numpy as np
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning

from relfeed_service.methods.design import newton
from relfeed_service.methods.design.objective import Objective
from relfeed_service.methods.priors import LaplacianPrior
from relfeed_service.methods.rankers.minimax import solve_hyperplane
from tests.benchmarks.targets import check_minimum, print_results
from tests.methods import oracles
from tests.methods.problems import make_training_data

CANDIDATE_COUNT = 300
GAP = 1e-6
SWEEP_STEP = 10


def measure_cpu_seconds(function, repeat_count):
    return float(np.median(timeit.repeat(function, timer=time.thread_time, repeat=repeat_count, number=1)))


def build_local_objective(vectors, query_row, **parameters):
    distances = ((vectors - vectors[query_row]) ** 2).sum(axis=1)
    nearest = np.argsort(distances, kind="stable")[1 : CANDIDATE_COUNT + 1]
    data = make_training_data(vectors[nearest], **parameters)
    return LaplacianPrior(data).build_objective(np.arange(CANDIDATE_COUNT))


def time_lasso(objective, gamma, gap, by_tolerance):
    A = np.asfortranarray(oracles.compute_square_root(objective.C))

    def is_within_gap(lasso):
        return (
            objective.evaluate_design(oracles.get_lasso_weights(lasso.fit(A, A), gamma)).compute_gap(gamma)
            <= gap
        )

    warm_started_lasso = oracles.make_group_lasso(A, gamma, tol=0, max_iter=SWEEP_STEP, warm_start=True)
    sweep_count = SWEEP_STEP
    while not is_within_gap(warm_started_lasso):
        sweep_count += SWEEP_STEP
    baselines = [oracles.make_group_lasso(A, gamma, tol=0, max_iter=sweep_count - SWEEP_STEP)]
    if by_tolerance:  # it then also screens out candidates
        lassos_by_tolerance = (
            oracles.make_group_lasso(A, gamma, tol=gap * 2.0**-step, max_iter=10**5) for step in range(-2, 20)
        )
        baselines.append(next(filter(is_within_gap, lassos_by_tolerance)))
    return min(measure_cpu_seconds(lambda lasso=lasso: lasso.fit(A, A), 1) for lasso in baselines)


def compare_design_solvers(objective, gamma, peer_gap):
    def solve_design():
        return newton.solve_design(Objective(objective.C, objective.B, objective.prior_variance), gamma, GAP)

    design = solve_design()
    if design.compute_gap(gamma) > GAP:
        sys.exit(f"the solver stopped at a gap of {design.compute_gap(gamma):.1e}")
    is_sparse = len(design.support) < CANDIDATE_COUNT / 2
    return (
        len(design.support),
        measure_cpu_seconds(solve_design, 25),
        time_lasso(objective, gamma, peer_gap, is_sparse),
    )


def compare_sparse_design(vectors, query_row):
    objective = build_local_objective(vectors, query_row)
    return compare_design_solvers(objective, objective.max_gamma / 8, GAP)


def compare_dense_design(vectors, query_row):
    return compare_design_solvers(
        build_local_objective(vectors, query_row, neighbours=5, alpha=1e-3, beta=1e-6), 1e9, 1e-2
    )


def compare_bmpm(seed, size=21):
    moments = oracles.make_random_moments(seed, size)
    if abs(solve_hyperplane(*moments, 0.5).alpha - oracles.solve_cone_program(*moments, 0.5)[1]) > 1e-6:
        sys.exit("BMPM disagrees with its cone program")
    relfeed_seconds = measure_cpu_seconds(lambda: solve_hyperplane(*moments, 0.5), 100)
    return size, relfeed_seconds, measure_cpu_seconds(lambda: oracles.solve_cone_program(*moments, 0.5), 20)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", help="an .npz file with `features`")
    parser.add_argument("--problems", type=int, default=5, help="sparse designs; half as many are dense")
    args = parser.parse_args()
    vectors = (np.load(args.data)["features"] if args.data else load_digits().data).astype(np.float32)
    warnings.simplefilter("ignore", ConvergenceWarning)
    cases = [
        (
            "sparse design / MultiTaskLasso to 1e-6",
            500,
            (compare_sparse_design(vectors, query_row) for query_row in range(args.problems)),
        ),
        (
            "dense design / MultiTaskLasso to 1e-2",
            200,
            (compare_dense_design(vectors, query_row) for query_row in range(max(args.problems // 2, 1))),
        ),
        ("BMPM / cone program", 10, (compare_bmpm(seed) for seed in range(5))),
    ]
    print(f"{'Means over problems':40}{'support':>8}{'relfeed, ms':>13}{'peer, ms':>10}")
    checks = []
    for name, min_speedup, rows in cases:
        size, relfeed_seconds, peer_seconds = np.mean(list(rows), axis=0)
        print(f"{name:40}{size:8.0f}{relfeed_seconds * 1e3:13.2f}{peer_seconds * 1e3:10.1f}", flush=True)
        checks.append(check_minimum(f"{name}: speedup", peer_seconds / relfeed_seconds, min_speedup))
    return print_results(*checks)


if __name__ == "__main__":
    sys.exit(main())
