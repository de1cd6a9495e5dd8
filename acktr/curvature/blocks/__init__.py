"""The kinds of layer. To add one, subclass `Kind` or `Linear` in a file of its own, and list it here."""

from acktr.curvature.blocks.conv import Convolution
from acktr.curvature.blocks.dense import Dense
from acktr.curvature.blocks.depthwise import Depthwise
from acktr.curvature.blocks.embedding import Embedding
from acktr.curvature.blocks.generic import Generic
from acktr.curvature.blocks.kind import Kind
from acktr.curvature.blocks.scale_shift import ScaleShift
from acktr.curvature.blocks.tied import TiedEmbedding
from acktr.errors import check_choice

# The search offers each op to them in this order.
KINDS: tuple[type[Kind], ...] = (Dense, Convolution, Embedding, TiedEmbedding, Depthwise, ScaleShift, Generic)
BY_NAME = {name: kind for kind in KINDS for name in kind.approximations}
APPROXIMATIONS = {name: kind.approximations[name] for name, kind in BY_NAME.items()}


def check_approximation(kind: str, approximation: str, owner: str = "") -> None:
    check_choice("A kind of layer", kind, APPROXIMATIONS)
    check_choice(f"The approximation for {owner or kind}", approximation, APPROXIMATIONS[kind])
