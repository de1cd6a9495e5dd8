"""The blocks and their statistics, as people read them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from acktr.compute.variables import Variable, name_of
from acktr.curvature.blocks.block import Arrays, Block


@dataclass(frozen=True)
class VariableStats:
    """Copies of the running averages of one variable's block. A diagonal factor is a vector.

    `fprop` is the input side: one covariance, a spatial and a channel one, or none. `bprop` is the output side,
    summed over uses and locations; in a block with no input side it is the block itself.
    """

    op_type: str
    kind: str
    approximation: str
    fprop: tuple[np.ndarray, ...]
    bprop: np.ndarray
    bias: str | None  # the bias or shift in this kernel's or scale's block
    weights: str | None  # the kernel or scale in this bias's or shift's block


def unique_names(variables: Sequence[Variable]) -> list[str]:
    names = [name_of(variable) for variable in variables]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}#{index}" for index, name in enumerate(names)]


def variable_stats(blocks: Sequence[Block], names: Sequence[str], statistics: Arrays) -> dict[str, VariableStats]:
    stats = {}
    for block in blocks:
        *fprop, bprop = (statistics[factor.name] for factor in block.factors)
        pair = [names[index] for index in block.variables]
        partners = [(pair[1], None), (None, pair[0])] if len(pair) == 2 else [(None, None)] * len(pair)
        for name, partner in zip(pair, partners, strict=True):
            stats[name] = VariableStats(block.op_type, block.kind, block.approximation, tuple(fprop), bprop, *partner)
    return {name: stats[name] for name in names}


def summary_table(blocks: Sequence[Block], names: Sequence[str], variables: Sequence[Variable]) -> str:
    home = {index: block for block in blocks for index in block.variables}
    users = Counter(factor.name for block in blocks for factor in block.factors)
    rows = [("variable", "shape", "block", "approximation", "factors", "note")]
    for index, (name, variable) in enumerate(zip(names, variables, strict=True)):
        block = home[index]
        notes = [block.reason] if block.reason else []
        notes += [f"with {names[block.variables[0]]}"] if index != block.variables[0] else []
        notes += [f"{block.num_uses} uses"] if block.num_uses > 1 else []
        notes += ["shares a factor"] if any(users[factor.name] > 1 for factor in block.factors) else []
        shape, factors = "×".join(map(str, variable.shape)) or "scalar", " ⊗ ".join(map(str, block.factors))
        rows.append((name, shape, block.kind, block.approximation, factors, "; ".join(notes)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
