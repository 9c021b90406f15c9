"""The objective that problems 11, 18, 19 and 27 of the CLapRID paper share.

Candidates X have the covariance C, and the covariance B with the test points V. Observing candidate i
with precision lambda_i, for i in a support A, leaves the test points the total variance

    v(lambda) = tr C_VV - <M, G[A, A]>,    M = (diag(1 / lambda_A) + C[A, A])^-1,    G = B B'

The discrete design minimizes v over k weights of 1. The convex one minimizes v + gamma sum(lambda).
"""

import numpy as np

from relfeed_service.methods import linalg
from relfeed_service.methods.arrays import FloatArray, IndexArray


class Objective:
    def __init__(self, C: FloatArray, B: FloatArray, prior_variance: float) -> None:
        self.C, self.B, self.G = C, B, B @ B.T
        self.prior_variance = prior_variance  # tr C_VV

    @property
    def max_gamma(self) -> float:
        """From this gamma up, the convex design is empty."""
        return float(self.G.diagonal().max())

    def evaluate_design(self, weights: FloatArray) -> DesignState:
        support = weights.nonzero()[0]
        return DesignState(self, support, weights[support])


class DesignState:
    """C and G conditioned on one design.

    With Z = M C[A, :] and Y = G[A, A] Z / 2 - G[A, :], they become S = C - Z'C[A, :] and Q = G + Z'Y + Y'Z.
    The gradient of v is -q, where q = diag Q, and its Hessian is 2 S o Q.
    """

    def __init__(self, objective: Objective, support: IndexArray, weights: FloatArray) -> None:
        self.objective, self.support, self.weights = objective, support, weights
        self.C_A, self.G_A = objective.C.take(support, axis=0), objective.G.take(support, axis=0)
        self.G_AA, root = self.G_A.take(support, axis=1), np.sqrt(weights)
        scaling = root * root[:, None]
        self.M = (
            linalg.invert_cholesky(linalg.factor_cholesky(self.C_A.take(support, axis=1) * scaling, 1.0))
            * scaling
        )
        self.variance = objective.prior_variance - float(np.vdot(self.M, self.G_AA))
        self.Z = self.M @ self.C_A
        self.Y = (0.5 * self.G_AA) @ self.Z
        self.Y -= self.G_A
        self.q: FloatArray = np.maximum(objective.G.diagonal() + 2 * np.einsum("ai,ai->i", self.Z, self.Y), 0)

    def get_dense_weights(self) -> FloatArray:
        """Return lambda for every candidate."""
        weights = np.zeros(len(self.q))
        weights[self.support] = self.weights
        return weights

    def compute_hessian(self, rows: IndexArray) -> FloatArray:
        block = rows + len(self.q) * rows[:, None]
        Z = self.Z.take(rows, axis=1).T
        S, ZY = self.objective.C.take(block), Z @ self.Y.take(rows, axis=1)
        S -= Z @ self.C_A.take(rows, axis=1)
        H = self.objective.G.take(block)
        H += ZY
        H += ZY.T
        H *= S
        H *= 2
        return np.asarray(H)

    def compute_value(self, gamma: float) -> float:
        return self.variance + gamma * float(self.weights.sum())

    def compute_gap(self, gamma: float) -> float:
        """Return an upper bound on the relative distance of `compute_value` from the optimum.

        With s = min(1, sqrt(gamma / max q)), the dual value  2 s v - s^2 (v - lambda . q)  is a lower bound.
        """
        s = (gamma / max(float(self.q.max()), gamma)) ** 0.5
        excess = (1 - s) ** 2 * self.variance + float(self.weights @ (gamma - s * s * self.q[self.support]))
        return min(excess / max(self.compute_value(gamma), excess), 1.0) if excess > 0 else 0.0
