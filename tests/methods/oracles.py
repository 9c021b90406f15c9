"""Slow, literal transcriptions of the papers. Points are the columns of X, as they are there."""

import cvxpy as cp
import numpy as np
from sklearn.linear_model import MultiTaskLasso


def compute_squared_distances(X, V):
    return ((X[:, :, None] - V[:, None, :]) ** 2).sum(axis=0)


def compute_gaussian_kernel(X, V, width):
    return np.exp(-compute_squared_distances(X, V) / width)


def build_laplacian(X, p):
    """Equation 13."""
    m = X.shape[1]
    W = np.zeros((m, m))
    for j, distances in enumerate(compute_squared_distances(X, X)):
        for i in [i for i in np.argsort(distances, kind="stable") if i != j][:p]:
            W[i, j] = W[j, i] = 1
    return np.diag(W.sum(axis=1)) - W


def compute_linear_penalty(X, p, alpha, beta):
    return alpha * X @ build_laplacian(X, p) @ X.T + beta * np.eye(len(X))


def compute_kernel_penalty(X, K, p, alpha, beta):
    """M in equation 26."""
    return alpha * K @ build_laplacian(X, p) @ K + beta * K


def solve_regression(X, labeled, y, penalty):
    """Equation 14 at every point; with K for X, equation 24."""
    Z = X[:, labeled]
    return X.T @ np.linalg.solve(Z @ Z.T + penalty, Z @ y)


def compute_variance(X, V, penalty, weights):
    """The objective of problem 18."""
    return np.trace(V.T @ np.linalg.solve(X * weights @ X.T + penalty, V))


def solve_semidefinite_design(X, V, penalty, gamma):
    """Program 21; with K_XX, K_XV and M, program 28. Returns lambda and the optimal value."""
    weights, P = cp.Variable(X.shape[1], nonneg=True), cp.Variable((V.shape[1],) * 2, symmetric=True)
    block = cp.bmat([[X @ cp.diag(weights) @ X.T + penalty, V], [V.T, P]])
    value = cp.Problem(cp.Minimize(cp.trace(P) + gamma * cp.sum(weights)), [block >> 0]).solve(cp.CLARABEL)
    return weights.value, value


def solve_convex_ted(X, gamma):
    """Problem 11. Returns its beta and the optimal value."""
    m = X.shape[1]
    alpha, beta = cp.Variable((m, m)), cp.Variable(m, nonneg=True)
    penalty = sum(cp.quad_over_lin(alpha[j], beta[j]) for j in range(m))
    program = cp.Problem(cp.Minimize(cp.sum_squares(X - X @ alpha) + penalty + gamma * cp.sum(beta)))
    value = program.solve(cp.CLARABEL)
    return beta.value, value


def compute_square_root(C):
    """A with A'A = C."""
    e, U = np.linalg.eigh(C)
    return np.sqrt(np.maximum(e, 0))[:, None] * U.T


def make_group_lasso(A, gamma, **settings):
    """The convex design on C = A'A is a group lasso of A on itself: scikit-learn's model for it."""
    return MultiTaskLasso(gamma**0.5 / len(A), fit_intercept=False, **settings)


def get_lasso_weights(lasso, gamma):
    return np.linalg.norm(lasso.coef_, axis=0) / gamma**0.5


def solve_cone_program(d, Sx, Sy, beta0):
    """The cone program of MPM (beta0 is None) or BMPM. Returns a with a . d = 1, and alpha."""
    a = cp.Variable(len(d))
    sx, sy = (cp.norm(np.linalg.cholesky(S).T @ a) for S in (Sx, Sy))
    if beta0 is None:
        kappa = 1 / cp.Problem(cp.Minimize(sx + sy), [a @ d == 1]).solve(cp.CLARABEL)
    else:
        margin = a @ d - np.sqrt(beta0 / (1 - beta0)) * sy
        kappa = cp.Problem(cp.Maximize(margin), [sx <= 1]).solve(cp.CLARABEL)
    return a.value / (a.value @ d), kappa**2 / (1 + kappa**2)


def make_random_moments(seed, size):
    """d, Sx and Sy of two classes that lie well apart."""
    rng = np.random.default_rng(seed)
    Sx, Sy = (np.cov(rng.normal(size=(size, 3 * size + 2))) + 0.1 * np.eye(size) for _ in range(2))
    d = rng.normal(size=size)
    return 6 * d / np.linalg.norm(d), Sx, Sy
