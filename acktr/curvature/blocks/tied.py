"""An embedding whose table, transposed, is also the kernel of an output layer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import tensorflow as tf

from acktr.curvature.blocks.block import Block
from acktr.curvature.blocks.embedding import lookup_counts
from acktr.curvature.blocks.kind import Kind, Moment, Signals, outer_sum
from acktr.curvature.examples import Examples


class TiedEmbedding(Kind):
    """The lookups and the output layer each have a block Vᵢ ⊗ Dᵢ, over the vocabulary and the features.

    Their sum is taken as (Σ Vᵢ tr Dᵢ) ⊗ (Σ Dᵢ tr Vᵢ) over its trace, which has the same two partial traces.
    V is diagonal. The search gives this kind to a variable that is matched as both an embedding and a dense layer.
    """

    approximations: ClassVar = {"tied_embedding": ("kron_in_diag", "kron_both_diag")}

    def blocks(self) -> Iterator[Block]:
        block, (vocabulary, width) = self.bare, self.layer.variables[0].shape
        if width > self.settings.max_factor_size:
            block = replace(block, approximation="kron_both_diag", reason=self.too_wide("the output factor", width))
        diagonal = block.approximation == "kron_both_diag"
        words = self.factor("input", vocabulary, True, partial(self._measure, 0, True))
        features = self.factor("output", width, diagonal, partial(self._measure, 1, diagonal))
        yield replace(block, factors=(replace(words, unit_trace=True), features))

    def _measure(
        self, side: int, diagonal: bool, uses: list[Any], examples: Examples, passes: Sequence[Signals]
    ) -> Moment:
        (vocabulary, width), terms = self.layer.variables[0].shape, []
        for is_lookup in (True, False):
            own = [use for use in uses if use.inputs.dtype.is_integer == is_lookup]
            rows = [examples.joined([(signals(u.outputs), u) for u in own], own[0].width) for signals in passes]
            outputs = tf.add_n([outer_sum(examples.masked(r), diagonal or not is_lookup) for r in rows])
            active = examples.reached(rows) if self.settings.skip_padding else examples
            inputs = examples.joined([(use.inputs, use) for use in own], 1 if is_lookup else width)
            total = (
                lookup_counts(inputs, vocabulary, active) if is_lookup else outer_sum(active.masked(inputs), diagonal)
            )
            mean = tf.math.divide_no_nan(total, active.count_rows(inputs))
            sides = (mean, outputs) if is_lookup else (outputs, mean)
            terms.append(sides[side] * tf.reduce_sum(sides[1 - side]))  # the other side is diagonal
        return tf.add_n(terms), examples.count()
