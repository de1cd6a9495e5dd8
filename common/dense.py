"""Dense curvature matrices, worked out from Jacobians with none of the optimiser's code."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def flat(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.asarray(array, np.float64).ravel() for array in arrays])


def jacobian(function: Callable[[], tf.Tensor], variables: Sequence[Any], step: float = 1e-5) -> np.ndarray:
    """Return ∂outputs/∂θ as [outputs, parameters], by central differences on float64 variables."""
    columns = []
    for variable in variables:
        start = np.array(variable.numpy())
        for unit in np.eye(start.size).reshape(-1, *start.shape):
            sides = []
            for sign in (1, -1):
                variable.assign(start + sign * step * unit)
                sides.append(np.ravel(function()))
            columns.append((sides[0] - sides[1]) / (2 * step))
        variable.assign(start)
    return np.stack(columns, 1)


def normal_fisher(function: Callable[[], tf.Tensor], variables: Sequence[Any], examples: int) -> np.ndarray:
    """Return JᵀJ / N, the Fisher of a unit normal whose mean is the function's value."""
    matrix = jacobian(function, variables)
    return matrix.T @ matrix / examples


def softmax_fisher(function: Callable[[], tf.Tensor], variables: Sequence[Any]) -> np.ndarray:
    """Return the mean over examples of Jᵀ (diag p − ppᵀ) J, for [N, classes] logits."""
    p = tf.nn.softmax(function()).numpy()
    matrix = jacobian(function, variables).reshape(*p.shape, -1)
    inner = np.einsum("ni,ij->nij", p, np.eye(p.shape[1])) - np.einsum("ni,nj->nij", p, p)
    return np.einsum("nia,nij,njb->ab", matrix, inner, matrix) / len(p)


def series_fisher(inputs: np.ndarray, signals: np.ndarray, damping: float, option: int) -> np.ndarray:
    """Return the damped series block as a matrix. `inputs` is [N, T, d] and `signals` is [passes, N, T, k]."""
    size, steps, _ = inputs.shape
    sides = []
    for rows in (inputs[None], signals):
        lagged = np.einsum("pnti,pntj->ij", rows[:, :, 1:], rows[:, :, :-1]) / (size * steps)
        sides.append((np.einsum("pnti,pntj->ij", rows, rows) / (size * steps), lagged))
    pi = np.sqrt(np.diag(sides[0][0]).mean() / np.diag(sides[1][0]).mean())
    roots, correlations = [], []
    for (same, lagged), share in zip(sides, np.sqrt(damping / steps) * np.array([pi, 1 / pi]), strict=True):
        values, vectors = np.linalg.eigh(same + share * np.eye(len(same)))
        roots.append(vectors * np.sqrt(values) @ vectors.T)
        whiten = np.linalg.inv(roots[-1])
        correlations.append(whiten @ ((lagged + lagged.T) / 2 if option == 1 else lagged) @ whiten)
    root, psi = np.kron(*roots), np.kron(*correlations)
    identity = np.eye(len(psi))
    if option == 1:
        bracket = steps * identity + sum(2 * (steps - d) * np.linalg.matrix_power(psi, d) for d in range(1, steps))
    else:
        bracket = steps * (np.linalg.inv(identity - psi) + np.linalg.inv(identity - psi.T) - identity)
    return root @ bracket @ root
