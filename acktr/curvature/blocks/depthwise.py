"""Depthwise convolutions: grouped ones with a group for each input channel."""

from typing import ClassVar

from acktr.curvature.blocks.conv import Convolution
from acktr.curvature.blocks.linear import CHEAPER


class Depthwise(Convolution):
    approximations: ClassVar = {"depthwise": ("kron", "kron_reduce", *CHEAPER)}
    op_types: ClassVar = ("DepthwiseConv2dNative",)

    @staticmethod
    def count_groups(channels: int, kernel_channels: int) -> int:
        return channels
