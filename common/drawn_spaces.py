"""Hypothesis strategies for Gymnasium's spaces."""

from typing import Any

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

_SHAPES = st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple)
_REAL_BOUNDS = [-np.inf, float(np.finfo(np.float32).min), -3e6, -1, -1e-6, 0, 0.1, 7, 3e6, 1e12, 3.4e38, np.inf]


@st.composite
def _multi_discrete(draw: Any) -> spaces.MultiDiscrete:
    rng, shape = np.random.default_rng(draw(st.integers(0, 99))), draw(_SHAPES)
    return spaces.MultiDiscrete(rng.integers(1, 5, shape), start=rng.integers(-3, 3, shape))


@st.composite
def _box(draw: Any) -> spaces.Box:
    dtype = draw(st.sampled_from([np.float32, np.float64, np.uint8, np.int16, np.int32, np.int64, np.uint64]))
    bounds: list[Any] = _REAL_BOUNDS
    if np.issubdtype(dtype, np.integer):
        bounds = [np.iinfo(dtype).min, 1, 5, 100, np.iinfo(dtype).max]
    low, high = sorted(draw(st.lists(st.sampled_from(bounds), min_size=2, max_size=2, unique=True)))
    shape = draw(_SHAPES | st.just(()))
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)


DISCRETE = (
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-3, 3))
    | _multi_discrete()
    | st.builds(spaces.MultiBinary, _SHAPES)
)
BOXES = _box()


def nested(leaves: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
    """Return leaves alone, and inside Tuples and Dicts whose keys are in no order."""

    def containers(children: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
        some = st.lists(children, min_size=1, max_size=3)
        return some.map(spaces.Tuple) | some.map(lambda parts: spaces.Dict(list(zip("mza", parts, strict=False))))

    return st.recursive(leaves, containers, max_leaves=4)
