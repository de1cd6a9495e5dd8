"""Depthwise convolutions: each channel has kernels of its own."""

from typing import Any, ClassVar

import tensorflow as tf

from acktr.curvature.blocks.conv import Convolution, patches
from acktr.curvature.blocks.kind import Signals, outer_sum
from acktr.curvature.examples import Examples


class Depthwise(Convolution):
    approximations: ClassVar = {"depthwise": ("diagonal",)}
    op_type = "DepthwiseConv2dNative"

    def moment(self, uses: list[Any], examples: Examples, signals: Signals, diagonal: bool) -> tf.Tensor:
        channels, rows = self.use.inputs.shape[-1], self.signals(uses, examples, signals)
        inputs = [examples.rows(patches(u.inputs, u.geometry), self.height * channels, u.steps_outside) for u in uses]
        by_channel = tf.reshape(tf.concat(inputs, 1), [examples.size, -1, self.height, channels])
        by_filter = tf.reshape(rows, [examples.size, -1, channels, self.width // channels])
        kernel = tf.reshape(tf.einsum("nlkc,nlcm->nkcm", by_channel, by_filter), [examples.size, -1])
        return outer_sum(tf.concat([kernel, tf.reduce_sum(rows, 1)], 1) if self.has_bias else kernel, diagonal)
