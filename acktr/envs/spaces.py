"""Nested spaces: their leaves, their values, and their description as JSON."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from acktr.errors import InputError

_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_LARGEST_BOX = 2**27
_MOST_OPTIONS = 64  # an integer Box with more values than this is a rounded real number


def leaf_spaces(space: Space, role: str = "space", path: tuple[Any, ...] = ()) -> list[Any]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        return [leaf for key, child in children for leaf in leaf_spaces(child, role, (*path, key))]
    where = f" under {''.join(f'[{key!r}]' for key in path)}" if path else ""
    if not isinstance(space, _LEAVES):
        raise InputError(
            f"The {role} holds {type(space).__name__}{where}, which has no fixed numeric shape for a network. "
            "Use Box, Discrete, MultiDiscrete and MultiBinary, alone or in a Dict or Tuple; a wrapper can convert."
        )
    if (size := _encoded_size(space)) > _LARGEST_BOX:
        raise InputError(
            f"The {role} holds a {type(space).__name__} of {size:,} numbers{where}, and the limit is 2²⁷ "
            f"({_LARGEST_BOX:,}). Make it smaller in a wrapper."
        )
    return [space]


def _encoded_size(leaf: Any) -> int:
    """Return the number of its elements, or of its options if those become one-hot."""
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return int(np.sum(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec, dtype=float))
    return math.prod(leaf.shape)


def check_observation_space(space: Space) -> None:
    """Refuse what no network can read, and name the wrapper that drops it."""
    try:
        leaf_spaces(space, "observation space")
    except InputError as error:
        children: Any = space.spaces if isinstance(space, spaces.Dict | spaces.Tuple) else ()
        keys = children.keys() if isinstance(children, dict) else range(len(children))
        kept = [key for key in keys if _is_numeric(children[key])]
        advice = f' To drop it, use the wrapper "FilterObservation({kept})".' if kept else ""
        raise InputError(f"{error}{advice}") from None


def _is_numeric(space: Space) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(_is_numeric, space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces))
    return isinstance(space, _LEAVES) and _encoded_size(space) <= _LARGEST_BOX


def leaves(space: Space, value: Any) -> list[Any]:
    """Return a value's parts, in the order of `leaf_spaces`."""
    if type(space) in _LEAVES:  # this runs at every step, and the checks below are slow
        return [value]
    if isinstance(space, spaces.Dict):
        return [leaf for key, child in space.spaces.items() for leaf in leaves(child, value[key])]
    if isinstance(space, spaces.Tuple):
        return [leaf for child, part in zip(space.spaces, value, strict=True) for leaf in leaves(child, part)]
    return [value]


def nest(space: Space, parts: Sequence[Any]) -> Any:
    """Undo `leaves`."""
    return parts[0] if type(space) in _LEAVES else _nested(space, iter(parts))


def _nested(space: Space, remaining: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nested(child, remaining) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nested(child, remaining) for child in space.spaces)
    return next(remaining)


def map_leaves(function: Callable[[Any], Any], space: Space, value: Any) -> Any:
    return nest(space, [function(leaf) for leaf in leaves(space, value)])


def row(space: Space, batch: Any, index: Any) -> Any:
    return map_leaves(lambda leaf: leaf[index], space, batch)


def stack(space: Space, values: Sequence[Any]) -> Any:
    """Return the values as one batch, in new arrays."""
    return nest(space, [np.array(parts) for parts in zip(*(leaves(space, value) for value in values), strict=True)])


def options_and_start(space: Any) -> tuple[Any, Any] | None:
    """Return how many values each element of an action's leaf has, and the least. None for real numbers."""
    if isinstance(space, spaces.Discrete):
        return space.n, space.start
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec, space.start
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 2), np.zeros(space.shape)
    if space.dtype.kind != "f" and (space.high.astype(float) - space.low < _MOST_OPTIONS).all():
        return space.high.astype(np.int64) - space.low + 1, space.low
    return None


def describe_space(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [[key, describe_space(child)] for key, child in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe_space(child) for child in space.spaces]}
    described: dict[str, Any] = {"dtype": str(space.dtype), "shape": [int(n) for n in space.shape or ()]}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **described, "low": _describe_bound(space.low), "high": _describe_bound(space.high)}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        kind = "Discrete" if isinstance(space, spaces.Discrete) else "MultiDiscrete"
        return {"type": kind, **described, "n": sizes.tolist(), "start": space.start.tolist()}
    return {"type": "MultiBinary", **described, "n": getattr(space, "n", None)}


def build_space(described: dict[str, Any]) -> Space:
    """Undo `describe_space`."""
    kind = described["type"]
    if kind == "Dict":
        return spaces.Dict([(key, build_space(child)) for key, child in described["spaces"]])
    if kind == "Tuple":
        return spaces.Tuple([build_space(child) for child in described["spaces"]])
    dtype, shape = np.dtype(described["dtype"]), tuple(described["shape"])
    if math.prod(shape) > _LARGEST_BOX:
        raise ValueError(f"a space claims the shape {shape}")
    if kind == "Box":
        low, high = (np.resize(np.array(described[side], object).astype(dtype), shape) for side in ("low", "high"))
        return spaces.Box(low, high, shape, dtype.type)
    if kind == "Discrete":
        return spaces.Discrete(described["n"], start=described["start"], dtype=dtype.type)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(described["n"], dtype.type, start=described["start"])
    return spaces.MultiBinary(shape if len(shape) != 1 or isinstance(described.get("n"), list) else shape[0])


def _describe_bound(bound: np.ndarray) -> list[Any]:
    """Return the elements, or only one if they are equal. JSON has no infinity, so that is a string."""
    flat = bound.ravel()
    return [x if math.isfinite(x) else str(x) for x in (flat[:1] if (flat == flat[:1]).all() else flat).tolist()]


def first_not_finite(arrays: list[np.ndarray]) -> tuple[int, ...] | None:
    """Return the index of the first NaN or infinity in any of the arrays."""
    for array in arrays:
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            return tuple(np.argwhere(~np.isfinite(array))[0].tolist())
    return None


def interchangeable(first: Space, second: Space, with_bounds: bool) -> bool:
    """Whether the spaces differ at most in their dtypes and, unless `with_bounds`, in the bounds of a Box.

    The order of a Dict's keys counts only `with_bounds`, that is for actions, whose flat masks follow it.
    """

    def alike(a: Any, b: Any) -> bool:
        names = ("nvec", "start", *(("low", "high") if with_bounds else ()))
        same_kind = all(isinstance(a, kind) == isinstance(b, kind) for kind in _LEAVES)
        same_shape = same_kind and a.shape == b.shape and (not isinstance(a, spaces.Discrete) or a.n == b.n)
        return same_shape and all(_close(getattr(a, name, 0), getattr(b, name, 0)) for name in names)

    if not isinstance(first, spaces.Dict | spaces.Tuple) or not isinstance(second, spaces.Dict | spaces.Tuple):
        return isinstance(first, _LEAVES) and isinstance(second, _LEAVES) and alike(first, second)
    pairs: list[Any] = [s.items() if isinstance(s, spaces.Dict) else enumerate(s) for s in (first, second)]
    ours, theirs = map(dict, pairs)
    same_keys = list(ours) == list(theirs) if with_bounds else ours.keys() == theirs.keys()
    same_kind = isinstance(first, spaces.Dict) == isinstance(second, spaces.Dict)
    return same_kind and same_keys and all(interchangeable(ours[key], theirs[key], with_bounds) for key in ours)


def _close(first: Any, second: Any) -> bool:
    """Whether they are equal but for float32's rounding."""
    is_real = np.result_type(first, second).kind == "f"
    return np.allclose(first, second, rtol=1e-6, atol=0) if is_real else bool(np.all(first == second))
