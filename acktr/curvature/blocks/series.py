"""Blocks of a recurrent layer that allow for correlation between time steps.

Each side has a covariance C₀ and a lag-one covariance C₁. With R = (damped C₀)^(−1/2) and Ψ = R C₁ R, lag d
is taken to have the whitened correlation (Ψ_A ⊗ Ψ_G)ᵈ. The output side's statistics hold the factor T.
Damping is always factored, and a new value takes effect at the next decomposition.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from acktr.curvature.blocks.block import Arrays, Block, Eigensolver


def lagged_outer_sum(rows: tf.Tensor) -> tf.Tensor:
    """Return Σₙ Σₜ x_{t+1} x_tᵀ, with the later step on the left."""
    later, earlier = (tf.reshape(part, [-1, rows.shape[-1]]) for part in (rows[:, 1:], rows[:, :-1]))
    return tf.matmul(later, earlier, transpose_a=True)


def lag_weights(correlations: np.ndarray, steps: int) -> np.ndarray:
    """Return h(x)/T, where h(x) = T + 2 Σ_{d=1}^{T−1} (T−d) xᵈ. The polynomial is safe at x = 1, and keeps signs."""
    return np.polyval([2 * d / steps for d in range(1, steps)] + [1], correlations)


@dataclass(frozen=True)
class SeriesBlock(Block):
    """`kron_series_1` symmetrises C₁ and is exact in T. `kron_series_2` keeps C₁ and takes T to be large."""

    def _key(self, part: str) -> str:
        return f"{self.variables[0]}.series.{part}"

    def derive(self, statistics: Arrays, basis: Arrays, damping: float, eigh: Eigensolver) -> Arrays:
        spectra = [basis[f"{factor.name}.values"].astype(np.float64) for factor in self.factors]
        spectra[1] += self.output_damping
        ratio = np.sqrt(spectra[0].mean() / spectra[1].mean()) if all(values.any() for values in spectra) else 1.0
        shares = np.sqrt(damping) * np.array([ratio, 1 / ratio])
        derived, sides = {}, []
        for side, factor, values, share in zip("ag", self.factors, spectra, shares, strict=True):
            vectors = basis[f"{factor.name}.vectors"]
            root = (
                vectors / np.sqrt(np.maximum(values + share, values.max() * np.finfo(vectors.dtype).eps))
            ) @ vectors.T
            psi = root @ statistics[f"{factor.name}.lag"] @ root
            if self.approximation == "kron_series_1":
                correlations, rotation = eigh((psi + psi.T) / 2)
                derived[f"{side}.first"] = root @ rotation
            else:
                correlations, rotation = eigh(psi.T @ psi)
                # Whitening, the lag term and the rotation, folded into two matrices a side.
                derived[f"{side}.first"], derived[f"{side}.second"] = root @ rotation, root @ psi @ rotation
            sides.append(np.clip(correlations, -1, 1))
        products = np.outer(*sides)
        divisors = lag_weights(products, self.num_uses) if self.approximation == "kron_series_1" else 1 - products
        derived["divisors"] = np.where(divisors > 0, divisors, 1)
        return {self._key(part): array.astype(vectors.dtype) for part, array in derived.items()}

    def solve(
        self, vectors: Sequence[tf.Tensor], basis: Mapping[str, tf.Tensor], damping: tf.Tensor, factored: bool
    ) -> list[tf.Tensor]:
        """Return Σᵢ ± Aᵢ Z Gᵢᵀ with Z = (Σᵢ ± Aᵢᵀ V Gᵢ) ⊘ divisors. Option 1 has only the first term."""
        terms = [("first", 1.0), ("second", -1.0)][: 1 if self.approximation == "kron_series_1" else 2]
        sides = [(sign, basis[self._key(f"a.{term}")], basis[self._key(f"g.{term}")]) for term, sign in terms]
        stacked = self.stack(vectors)
        inner = sum(sign * tf.matmul(a, stacked, transpose_a=True) @ g for sign, a, g in sides)
        inner /= basis[self._key("divisors")]
        return self.unstack(sum(sign * tf.matmul(a @ inner, g, transpose_b=True) for sign, a, g in sides), vectors)

    def squared_norm(
        self, vectors: Sequence[tf.Tensor], basis: Mapping[str, tf.Tensor], damping: tf.Tensor, factored: bool
    ) -> tf.Tensor:
        """Only the inverse has a cheap form, so this takes the uses as independent."""
        return super().squared_norm(vectors, basis, damping, True)
