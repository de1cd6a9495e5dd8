"""A block of the curvature as a Kronecker product of one, two or three factors.

A block's variables are stacked into one tensor with an axis for each factor. For a dense layer that is
V (inputs × outputs) with the bias as its last row, and the block A ⊗ G maps V to A V G. A grouped
layer has such a block for each group, and its factors and its stacked tensor have the groups as a first axis.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

Arrays = dict[str, np.ndarray]
Eigensolver = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Factor:
    """A covariance. Blocks that name the same factor share it."""

    name: str
    size: int
    diagonal: bool = False
    unit_trace: bool = False  # whether it enters the product divided by its trace
    groups: int = 1

    def __str__(self) -> str:
        return f"{self.groups} × " * (self.groups > 1) + "diag " * self.diagonal + str(self.size)

    def decompose(self, covariance: np.ndarray, eigh: Eigensolver) -> Arrays:
        """Return its eigenvalues, floored at zero, and unless it is diagonal its eigenvectors."""
        values, vectors = (covariance, None) if self.diagonal else eigh(covariance)
        values = np.maximum(values, 0)
        if self.unit_trace and values.sum() > 0:
            values = values / values.sum()
        return {f"{self.name}.values": values} | ({} if vectors is None else {f"{self.name}.vectors": vectors})


@dataclass(frozen=True)
class Block:
    """`variables` are positions in the optimiser's list. `kind`, `approximation` and `reason` are for people."""

    variables: tuple[int, ...]
    factors: tuple[Factor, ...]
    kind: str
    approximation: str
    reason: str = ""
    op_type: str = ""
    num_uses: int = 1
    rows: int = 0  # that the kernel was multiplied with in the first statistics
    swapped: tuple[int, int] | None = None  # the kernel's last two axes, if they are outputs × inputs
    output_damping: float = 0.0  # added to the last factor, which is the output side's

    @property
    def corrected(self) -> str:
        """The name of its measured eigenvalues, if the basis has any."""
        return f"{self.variables[0]}.corrected"

    @property
    def shape(self) -> list[int]:
        """Of the stacked variables."""
        groups = self.factors[0].groups
        return [groups] * (groups > 1) + [factor.size for factor in self.factors]

    def derive(self, statistics: Arrays, basis: Arrays, damping: float, eigh: Eigensolver) -> Arrays:
        """Return what the block needs beyond its factors' eigenbases. Runs on the host."""
        return {}

    def solve(
        self, vectors: Sequence[tf.Tensor], basis: Mapping[str, tf.Tensor], damping: tf.Tensor, factored: bool
    ) -> list[tf.Tensor]:
        """Return the damped block's inverse times the vectors, one for each variable."""
        if self._inverse_name(0) in basis:
            inputs, outputs = basis[self._inverse_name(0)], basis[self._inverse_name(1)]
            return self.unstack(inputs @ self.stack(vectors) @ outputs, vectors)
        stacked = self.rotate(self.stack(vectors), basis) / self.damped_values(basis, damping, factored)
        return self.unstack(self.rotate(stacked, basis, back=True), vectors)

    def inverses(self, basis: Mapping[str, tf.Tensor], damping: tf.Tensor) -> dict[str, tf.Tensor]:
        """Under factored damping, return two full factors' inverses for `solve`.

        Where their product would fall below the floor, each factor's least eigenvalues are raised alike.
        """
        if len(self.factors) != 2 or any(factor.diagonal for factor in self.factors):
            return {}
        spectra, inverses = self._spectra(basis, damping, True), {}
        rise = tf.sqrt(_floor(spectra) / math.prod(tf.reduce_min(values) for values in spectra))
        for axis, (factor, values) in enumerate(zip(self.factors, spectra, strict=True)):
            # Rounding in an inverse is relative to its largest eigenvalue, and must not drown its least.
            least = 100 * np.finfo(values.dtype.as_numpy_dtype).eps * tf.reduce_max(values)
            values = tf.maximum(values, tf.maximum(least, rise * tf.reduce_min(values)))
            vectors = basis[f"{factor.name}.vectors"]
            inverses[self._inverse_name(axis)] = tf.matmul(vectors / values[..., None, :], vectors, transpose_b=True)
        return inverses

    def _inverse_name(self, axis: int) -> str:
        return f"{self.variables[0]}.inverse{axis}"

    def squared_norm(
        self, vectors: Sequence[tf.Tensor], basis: Mapping[str, tf.Tensor], damping: tf.Tensor, factored: bool
    ) -> tf.Tensor:
        """Return xᵀ (damped block) x."""
        rotated = self.rotate(self.stack(vectors), basis)
        return tf.reduce_sum(tf.square(rotated) * self.damped_values(basis, damping, factored))

    def damped_values(self, basis: Mapping[str, tf.Tensor], damping: tf.Tensor, factored: bool) -> tf.Tensor:
        """Return the damped block's eigenvalues, in the shape of the stacked variables."""
        if self.corrected in basis:
            *inputs, outputs = (basis[f"{factor.name}.values"] for factor in self.factors)
            values = tf.reshape(basis[self.corrected], self.shape)
            if self.output_damping:
                values += _outer_product([*inputs, self.output_damping * tf.ones_like(outputs)])
            return tf.maximum(values + damping, np.finfo(values.dtype.as_numpy_dtype).eps * tf.reduce_max(values))
        spectra = self._spectra(basis, damping, factored)
        product = _outer_product(spectra)
        damped = product if factored else product + damping
        return damped if all(factor.diagonal for factor in self.factors) else tf.maximum(damped, _floor(spectra))

    def _spectra(self, basis: Mapping[str, tf.Tensor], damping: tf.Tensor, factored: bool) -> list[tf.Tensor]:
        """Return each factor's eigenvalues, with whatever damping is its own."""
        *inputs, outputs = (basis[f"{factor.name}.values"] for factor in self.factors)
        spectra = [*inputs, outputs + self.output_damping if self.output_damping else outputs]
        if not factored:
            return spectra
        return [values + share for values, share in zip(spectra, damping_shares(spectra, damping), strict=True)]

    def rotate(self, stacked: tf.Tensor, basis: Mapping[str, tf.Tensor], back: bool = False) -> tf.Tensor:
        """Turn each axis into its factor's eigenbasis, or back."""
        shape = stacked.shape
        for axis, factor in enumerate(self.factors):
            if factor.diagonal:
                continue
            vectors = basis[f"{factor.name}.vectors"]
            before = [factor.groups] * (factor.groups > 1)
            if axis == len(self.factors) - 1:
                stacked = tf.matmul(tf.reshape(stacked, [*before, -1, factor.size]), vectors, transpose_b=back)
            else:
                before += [math.prod(shape[:axis])] if axis else []
                stacked = tf.matmul(vectors, tf.reshape(stacked, [*before, factor.size, -1]), transpose_a=not back)
        return tf.reshape(stacked, shape)

    def stack(self, vectors: Sequence[tf.Tensor]) -> tf.Tensor:
        if self.swapped:
            vectors = [tf.linalg.matrix_transpose(tf.reshape(vectors[0], [-1, *self.swapped])), *vectors[1:]]
        flat = tf.concat([tf.reshape(vector, [-1]) for vector in vectors], 0)
        if self.factors[0].groups > 1:
            flat = tf.transpose(tf.reshape(flat, [-1, self.shape[0], self.shape[-1]]), [1, 0, 2])
        return tf.reshape(flat, self.shape)

    def unstack(self, stacked: tf.Tensor, like: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if self.factors[0].groups > 1:
            stacked = tf.transpose(tf.reshape(stacked, [self.shape[0], -1, self.shape[-1]]), [1, 0, 2])
        parts = list(tf.split(tf.reshape(stacked, [-1]), [vector.shape.num_elements() for vector in like]))
        if self.swapped:
            parts[0] = tf.linalg.matrix_transpose(tf.reshape(parts[0], [-1, *self.swapped[::-1]]))
        return [tf.reshape(part, vector.shape) for part, vector in zip(parts, like, strict=True)]


def _floor(spectra: Sequence[tf.Tensor]) -> tf.Tensor:
    """Below this, an eigenvalue of the product is rounding error, and dividing by it would only magnify noise."""
    return np.finfo(spectra[0].dtype.as_numpy_dtype).eps * math.prod(tf.reduce_max(values) for values in spectra)


def _outer_product(spectra: Sequence[tf.Tensor]) -> tf.Tensor:
    product = spectra[0]
    for values in spectra[1:]:
        product = product[..., None] * (values if values.shape.rank == 1 else values[:, None])
    return product


def damping_shares(spectra: Sequence[tf.Tensor], damping: tf.Tensor) -> list[tf.Tensor]:
    """Return what factored damping adds to each of k factors: λ^(1/k) tᵢ / (t₁⋯t_k)^(1/k), t the mean eigenvalue.

    If any factor is zero, each gets λ^(1/k).
    """
    means = tf.stack([tf.reduce_mean(values) for values in spectra])
    logs = tf.math.log(tf.where(tf.reduce_all(means > 0), means, tf.ones_like(means)))
    return tf.unstack(damping ** (1 / len(spectra)) * tf.exp(logs - tf.reduce_mean(logs)))
