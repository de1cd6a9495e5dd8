"""Convolutions: a dense layer on the patch under each output location."""

from dataclasses import dataclass, replace
from typing import ClassVar

import tensorflow as tf

from acktr.curvature.blocks.linear import CHEAPER, Linear
from acktr.curvature.examples import Examples, count_steps_outside
from acktr.curvature.layers import LinearUse, Operand, UnsupportedOp


@dataclass(frozen=True)
class Geometry:
    """How a 2-D convolution reads its channels-last input. A 1-D one has a height of 1."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str | tuple[tuple[int, ...], ...]  # "SAME", "VALID" or ((top, bottom), (left, right))
    dilations: tuple[int, ...] = (1, 1)


class Convolution(Linear):
    approximations: ClassVar = {"conv": ("kron", *CHEAPER), "repeated_conv": ("kron_indep", *CHEAPER)}
    op_type = "Conv2D"

    @classmethod
    def match(cls, op: tf.Operation, operand: Operand, batch_size: int | None) -> LinearUse | None:
        if op.type != cls.op_type or op.inputs[1] is not operand.tensor or not operand.plain:
            return None
        inputs, outputs, geometry = _convolution(op)
        return LinearUse(inputs, outputs, count_steps_outside(inputs, batch_size), geometry)

    def input_rows(self, use: LinearUse, examples: Examples) -> tf.Tensor:
        return examples.rows(patches(use.inputs, use.geometry), self.height, use.steps_outside)

    def reads_whole_map(self) -> bool:
        return self.use.outputs.shape[1:-1].num_elements() == 1

    def sampled_inputs(self, uses: list[LinearUse], examples: Examples) -> tuple[tf.Tensor, Examples]:
        """Each example has many patches, so a few examples can be enough."""
        kept = examples.head(None if self.reads_whole_map() else self.settings.conv_stats_examples)

        def cut(use: LinearUse) -> LinearUse:  # before taking patches, which is where the time goes
            first = examples.rows(use.inputs, 1, use.steps_outside)[: kept.size]
            return replace(
                use, inputs=tf.reshape(first, tf.concat([[-1], tf.shape(use.inputs)[1:]], 0)), steps_outside=1
            )

        return self.inputs(uses if kept is examples else [cut(use) for use in uses], kept), kept


def patches(images: tf.Tensor, geometry: Geometry) -> tf.Tensor:
    """Return the patch under each output location, ordered (row, column, channel), padding zeros included."""
    if images.shape.rank == 3:
        images = images[:, None]
    padding = geometry.padding
    if not isinstance(padding, str):
        images, padding = tf.pad(images, [(0, 0), *padding, (0, 0)]), "VALID"
    sizes, strides, rates = ([1, *pair, 1] for pair in (geometry.kernel, geometry.strides, geometry.dilations))
    return tf.image.extract_patches(images, sizes, strides, rates, padding)


def _convolution(op: tf.Operation) -> tuple[tf.Tensor, tf.Tensor, Geometry]:
    inputs, kernel = op.inputs
    if op.get_attr("data_format") != b"NHWC":
        raise UnsupportedOp("a channels-first convolution. Use channels last")
    if inputs.shape[-1] != kernel.shape[2]:
        raise UnsupportedOp("a grouped convolution. Use one convolution for each group")
    padding = op.get_attr("padding").decode()
    if padding == "EXPLICIT":
        amounts = op.get_attr("explicit_paddings")
        padding = (tuple(amounts[2:4]), tuple(amounts[4:6]))
    strides, dilations = (tuple(op.get_attr(name)[1:3]) for name in ("strides", "dilations"))
    geometry = Geometry(tuple(kernel.shape[:2]), strides, padding, dilations)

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
    return inputs, outputs, replace(geometry, padding=padding, dilations=(1, *map(int, rates))[-2:])
