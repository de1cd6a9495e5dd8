"""Variables of no known structure."""

from typing import Any, ClassVar

import tensorflow as tf

from acktr.curvature.blocks.kind import Kind, Signals
from acktr.curvature.examples import Examples


class Generic(Kind):
    approximations: ClassVar = {"generic": ("diagonal", "full")}

    def gradients(self, uses: list[Any], examples: Examples, signals: Signals) -> tf.Tensor:
        """Only Σₙ jₙ is known. Its square has the right mean when the signals are sampled."""
        return tf.concat([tf.reshape(tf.cast(signals(v), examples.dtype), [1, -1]) for v in self.layer.variables], 1)
