"""How often statistics and refreshes happen where the user has not said.

Costs are reckoned in multiplications from the blocks' sizes, never from a clock, so that a seed repeats.
"""

import math
from collections.abc import Sequence

from acktr.curvature.blocks.block import Block

_SHARE = 0.1  # of a plain step's cost, that the statistics may add to the mean step, and the refreshes likewise
_CALL = 2e7  # what a call into TensorFlow costs before any arithmetic
_LONGEST = 100
_RAMP = 4  # a period is at most the steps so far over this, as the curvature changes fastest at the start


def affordable_periods(blocks: Sequence[Block], sampled: float) -> tuple[int, int]:
    """Return the periods of statistics and refreshes. `sampled` is the share of the batch in `Block.rows`."""
    full = [[factor for factor in block.factors if not factor.diagonal] for block in blocks]
    weights = [block.factors[0].groups * math.prod(factor.size for factor in block.factors) for block in blocks]
    forward = sum(
        block.rows * size for block, size, own in zip(blocks, weights, full, strict=True) if own == list(block.factors)
    )
    solve = sum(2 * size * factor.size for size, own in zip(weights, full, strict=True) for factor in own)
    step = _CALL + 3 * forward / sampled + solve
    rows = {factor: block.rows for block, own in zip(blocks, full, strict=True) for factor in own}
    statistics = _CALL + forward + sum(count * factor.groups * factor.size**2 for factor, count in rows.items())
    refresh = _CALL + sum(factor.groups * (3 * factor.size + 2500) * factor.size**2 for factor in rows)
    stats_period, refresh_period = (min(math.ceil(cost / (_SHARE * step)), _LONGEST) for cost in (statistics, refresh))
    return stats_period, max(stats_period, refresh_period)


def ramped(period: int, steps: int) -> int:
    return max(1, min(period, steps // _RAMP))
