"""Convolutions, also transposed ones: a dense layer on the patch under each output location."""

from dataclasses import replace
from typing import Any, ClassVar

import tensorflow as tf

from acktr.curvature.blocks.linear import CHEAPER, Linear
from acktr.curvature.blocks.patches import Geometry, patches
from acktr.curvature.examples import Examples, count_steps_outside
from acktr.curvature.layers import LinearUse, Operand, UnsupportedOp

_TRANSPOSED = ("Conv2DBackpropInput", "Conv3DBackpropInputV2")


class Convolution(Linear):
    approximations: ClassVar = {
        "conv": ("kron", "kron_reduce", *CHEAPER),
        "repeated_conv": ("kron_indep", "kron_reduce", *CHEAPER),
    }
    op_types: ClassVar[tuple[str, ...]] = ("Conv2D", "Conv3D", *_TRANSPOSED)

    @classmethod
    def match(cls, op: tf.Operation, operand: Operand, batch_size: int | None) -> LinearUse | None:
        if op.type not in cls.op_types or op.inputs[1] is not operand.tensor or not operand.plain:
            return None
        inputs, outputs, geometry = _undilated(op)
        *_, rows, columns = operand.tensor.shape
        use = LinearUse(inputs, outputs, count_steps_outside(inputs, batch_size), geometry)
        if not geometry.transposed:
            return replace(use, groups=cls.count_groups(inputs.shape[-1], rows))
        if outputs.shape[-1] != rows:
            raise UnsupportedOp("a grouped, transposed convolution. Use one convolution for each group")
        return replace(use, swapped=(rows, columns))

    @staticmethod
    def count_groups(channels: int, kernel_channels: int) -> int:
        return channels // kernel_channels

    def input_rows(self, use: LinearUse, examples: Examples) -> tf.Tensor:
        rows, channels = patches(use.inputs, use.outputs, use.geometry), use.inputs.shape[-1] // self.groups
        if self.groups > 1:
            rows = tf.transpose(tf.reshape(rows, [-1, self.height // channels, self.groups, channels]), [0, 2, 1, 3])
        if use.outputs.shape[1:].is_fully_defined() and use.inputs.shape[0]:  # the gather hides the static shape
            locations = use.outputs.shape[1:-1].num_elements()
            rows = tf.reshape(rows, [use.inputs.shape[0], locations, self.groups * self.height])
        return examples.rows(rows, self.groups * self.height, use.steps_outside)

    def reads_whole_map(self) -> bool:
        return self.use.outputs.shape[1:-1].num_elements() == 1

    def sampled_inputs(self, uses: list[LinearUse], examples: Examples) -> tuple[tf.Tensor, Examples]:
        """Each example has many patches, so a few examples can be enough."""
        size = self.settings.conv_stats_examples
        if self.reads_whole_map() or size is None or size >= examples.size:
            return super().sampled_inputs(uses, examples)
        kept, chosen = examples.sample(size)

        def cut(use: LinearUse) -> LinearUse:  # before taking patches, which is where the time goes
            some = tf.gather(examples.rows(use.inputs, 1, use.steps_outside), chosen)
            shape: list[Any] = [length or tf.shape(use.inputs)[axis] for axis, length in enumerate(use.inputs.shape)]
            return replace(use, inputs=tf.reshape(some, [-1, *shape[1:]]), steps_outside=1)

        return self.inputs([cut(use) for use in uses], kept), kept


def _undilated(op: tf.Operation) -> tuple[tf.Tensor, tf.Tensor, Geometry]:
    """Return the convolution's input, output and geometry."""
    if op.get_attr("data_format") not in (b"NHWC", b"NDHWC"):
        raise UnsupportedOp("a channels-first convolution. Use channels last")
    transposed, kernel = op.type in _TRANSPOSED, tuple(op.inputs[1].shape[:-2])
    inputs, padding = op.inputs[2 if transposed else 0], op.get_attr("padding").decode()
    if padding == "EXPLICIT":
        amounts = op.get_attr("explicit_paddings")
        padding = (tuple(amounts[2:4]), tuple(amounts[4:6]))
    strides, dilations = (tuple(op.get_attr(name)[1:-1]) for name in ("strides", "dilations"))
    geometry = Geometry(kernel, strides, padding, dilations, transposed)

    # TensorFlow writes a dilated convolution as a plain one between SpaceToBatchND and BatchToSpaceND.
    before = inputs.op.inputs[0].op if inputs.op.type == "ExpandDims" else inputs.op
    if before.type != "SpaceToBatchND":
        return inputs, op.outputs[0], geometry
    after = op.outputs[0].consumers()[0]
    after = after.outputs[0].consumers()[0] if after.type == "Squeeze" else after
    rates = tf.get_static_value(before.inputs[1])
    if after.type != "BatchToSpaceND" or rates is None:
        raise UnsupportedOp("a convolution after SpaceToBatchND that is not a dilation. Pass `dilations` instead")
    inputs, outputs = before.inputs[0], after.outputs[0]
    padding = "SAME" if inputs.shape[1:-1] == outputs.shape[1:-1] else "VALID"
    return inputs, outputs, replace(geometry, padding=padding, dilations=(1, *map(int, rates))[-len(kernel) :])
