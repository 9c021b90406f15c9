"""Sequential I-optimal design: ask, one item at a time, what lowers the predictive variance most."""

import numpy as np

from relfeed_service.methods.arrays import FloatArray, IndexArray
from relfeed_service.methods.deadline import check_deadline


def select_greedily(
    covariance: FloatArray,
    count: int,
    noise: float,
    *,
    cross: FloatArray | None = None,
    test_weights: FloatArray | None = None,
    candidate_weights: FloatArray | None = None,
) -> IndexArray:
    """Return `count` distinct candidates, each the i that maximizes

        u_i sum_j w_j B_ij^2 / (S_ii + noise)

    once S and B are conditioned on the earlier selections. S is the `covariance` of the candidates, B their
    `cross` covariance with the test points (by default themselves), w the `test_weights` and u the
    `candidate_weights`. Neither matrix is rewritten: after t steps they are S - U'U and B - U'V.
    """
    S = covariance
    B = S if cross is None else cross
    if test_weights is not None:
        B = B * np.sqrt(test_weights).astype(B.dtype)
    U, V = np.empty((count, len(S)), S.dtype), np.empty((count, B.shape[1]), B.dtype)
    explained, variance = np.einsum("ij,ij->i", B, B), np.maximum(S.diagonal(), 0)
    selected = np.empty(count, np.intp)
    for t in range(count):
        check_deadline()
        gains = explained / (variance + noise)
        if candidate_weights is not None:
            gains *= candidate_weights
        gains[selected[:t]] = -np.inf
        i = selected[t] = gains.argmax()
        if t + 1 == count:
            break
        scale = float(variance[i] + noise) ** -0.5
        u = U[t] = (S[i] - U[:t, i] @ U[:t]) * scale
        v = V[t] = (B[i] - U[:t, i] @ V[:t]) * scale
        explained += u * (u * (v @ v) - 2 * (B @ v - (V[:t] @ v) @ U[:t]))
        variance = np.maximum(variance - u * u, 0)
    return selected
