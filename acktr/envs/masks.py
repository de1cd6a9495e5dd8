"""Action masks, by the conventions in use. A mask has one flag for each option of each discrete choice."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from acktr.envs.spaces import leaf_spaces, leaves, options_and_start
from acktr.errors import InputError

MASK_KEY = "action_mask"

Shape = tuple[int, ...]
# For each option, the entry of the mask that decides it, [..., options], and the value of that which forbids it.
Entries = tuple[np.ndarray, np.ndarray]


class _Misfit(Exception):
    """The mask does not have the structure of the space."""


class MaskReader:
    """Turns masks into flags, [..., options], in the order of the action space's leaves.

    It takes what `space.sample(mask=)` takes, lists in place of tuples, and one array for a whole space or any part
    of it: flat, or of that part's shape with a last axis of options.
    """

    def __init__(self, space: Space) -> None:
        self._space, self.width = space, _width(space)
        self._zeros = np.zeros(self.width, np.int8)

    def read(self, mask: Any, leading: Shape = ()) -> np.ndarray:
        """Return the flags of masks whose arrays start with the axes `leading`, or of one mask that holds for all."""
        return self._flags(self.entries(mask, leading))

    def find(
        self, observation: Any, info: Mapping[str, Any], method: Callable[[], Any] | None = None
    ) -> np.ndarray | None:
        """Return the flags of one environment, from wherever it offers them."""
        if type(observation) is not np.ndarray and (flags := self.observed(observation)) is not None:
            return flags
        mask = info.get(MASK_KEY)
        mask = method() if mask is None and method else mask
        return None if mask is None else self.read(mask)

    def observed(self, observation: Any, leading: Shape = ()) -> np.ndarray | None:
        """Return the flags that observations hold, if they do."""
        if isinstance(observation, Mapping) and MASK_KEY in observation:
            return self._flags(self.entries(observation[MASK_KEY], leading, may_be_stacked=True))
        return None

    def allows(self, flags: np.ndarray | None, action: Any) -> Any:
        """Whether the flags allow an action, or for a batch each of them. With no flags everything is legal."""
        if flags is None:
            return True
        leading, start, chosen = flags.shape[:-1], 0, []
        for leaf, value in zip(leaf_spaces(self._space), leaves(self._space, action), strict=True):
            if (choice := options_and_start(leaf)) is not None:
                sizes, least = map(np.ravel, choice)
                chosen.append(np.reshape(value, (*leading, -1)) - least + start + np.cumsum(sizes) - sizes)
                start += sizes.sum()
        return np.take_along_axis(flags, np.concatenate(chosen, -1).astype(int), -1).all(-1)

    def entries(self, mask: Any, leading: Shape, *, may_be_stacked: bool = False) -> Entries:
        if isinstance(mask, np.ndarray) and mask.dtype != object and mask.shape == (*leading, self.width):
            return mask, self._zeros  # the usual form, which this runs on at every step
        for read in (_entries, _newest) if may_be_stacked else (_entries, _shared, _listed):
            with contextlib.suppress(_Misfit):
                return read(self._space, mask, leading)
        raise self.misfit(mask)

    def misfit(self, mask: Any) -> InputError:
        return InputError(
            f"An action mask has shape {_map(np.shape, mask)}. {self._space} needs one flag for each of its "
            f"{self.width} discrete options, in one array or laid out as for its sample(mask=)."
        )

    def _flags(self, entries: Entries) -> np.ndarray:
        values, forbidding = entries
        if values.dtype != bool and not values.min(initial=0) >= 0:
            raise InputError("An action mask holds a negative number or NaN. Give 1 for legal and 0 for illegal.")
        return values != forbidding


def _width(space: Space) -> int:
    choices = map(options_and_start, leaf_spaces(space, "action space"))
    return sum(int(np.sum(choice[0])) for choice in choices if choice is not None)


def _entries(space: Any, mask: Any, leading: Shape) -> Entries:
    if mask is None:
        width = _width(space)
        return np.ones((*leading, width), np.int8), np.zeros(width, np.int8)
    if isinstance(mask, Mapping):
        if not isinstance(space, spaces.Dict) or mask.keys() - space.spaces.keys():
            raise InputError(f"An action mask has the keys {list(mask)}, which do not fit {space}.")
        return _joined([_entries(child, mask.get(key), leading) for key, child in space.spaces.items()])
    if isinstance(mask, np.ndarray) and mask.dtype == object and mask.ndim:
        mask = list(mask)
    if isinstance(mask, tuple) or (isinstance(mask, list) and not leading):
        children = _children(space)
        if children and len(children) == len(mask):
            with contextlib.suppress(_Misfit):
                return _joined([_entries(child, part, leading) for child, part in zip(children, mask, strict=True)])
    try:
        array = np.asarray(mask)
    except ValueError:
        raise _Misfit from None
    if array.dtype.kind not in "biuf" or array.shape[: len(leading)] != leading:
        raise _Misfit
    return _array_entries(space, array, leading)


def _children(space: Any) -> list[Space]:
    if isinstance(space, spaces.Tuple | spaces.Dict):
        return list(space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces)
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary) and space.shape:
        sizes = space.nvec if isinstance(space, spaces.MultiDiscrete) else np.full(space.shape, 2)
        return [spaces.MultiDiscrete(n) if np.ndim(n) else spaces.Discrete(n) for n in sizes]
    return []


def _array_entries(space: Any, array: np.ndarray, leading: Shape) -> Entries:
    shape, width = array.shape[len(leading) :], _width(space)
    flat = array.reshape(*leading, math.prod(shape))
    if isinstance(space, spaces.MultiBinary) and shape == space.shape and array.dtype != bool:
        # Gymnasium's form: 0 and 1 fix the bit, and 2 leaves it free.
        return np.repeat(flat, 2, -1), np.tile(np.array([1, 0], np.int8), flat.shape[-1])
    if width and (shape == (width,) or (isinstance(space, spaces.Discrete) and math.prod(shape) == width)):
        return flat, np.zeros(width, np.int8)
    if isinstance(space, spaces.Tuple) and shape[:1] == (len(space),):
        parts = zip(space.spaces, np.moveaxis(array, len(leading), 0), strict=True)
        return _joined([_entries(child, part, leading) for child, part in parts])
    choice = None if isinstance(space, spaces.Tuple | spaces.Dict) else options_and_start(space)
    if choice is None or shape != (*space.shape, np.max(choice[0])):
        raise _Misfit
    used = np.arange(shape[-1]) < np.reshape(choice[0], (-1, 1))  # the rows of the shorter choices are padded
    return flat[..., used.ravel()], np.zeros(width, np.int8)


def _shared(space: Space, mask: Any, leading: Shape) -> Entries:
    """Read one mask for a whole batch."""
    if isinstance(space, spaces.Discrete) and _map(np.shape, mask) not in ((space.n,), (1, space.n)):
        raise _Misfit
    values, forbidding = _entries(space, mask, ())
    return np.broadcast_to(values, (*leading, len(values))), forbidding


def _listed(space: Space, mask: Any, leading: Shape) -> Entries:
    """Read a list with one mask for each observation."""
    size = math.prod(leading)
    if not isinstance(mask, list | tuple | np.ndarray) or getattr(mask, "ndim", 1) == 0 or len(mask) != size:
        raise _Misfit
    rows = [_entries(space, row, ()) for row in mask]
    flags = np.array([np.where(values >= 0, values != forbidding, -1) for values, forbidding in rows])
    return flags.reshape(*leading, -1), np.zeros(flags.shape[-1], np.int8)


def _newest(space: Space, mask: Any, leading: Shape) -> Entries:
    """Read the last of the masks that frame stacking has piled up."""
    try:
        return _entries(space, _map(lambda stack: np.take(stack, -1, len(leading)), mask), leading)
    except ValueError:
        raise _Misfit from None


def _joined(parts: list[Entries]) -> Entries:
    values, forbidding = zip(*parts, strict=True)
    return np.concatenate(values, -1), np.concatenate(forbidding)


def _map(function: Callable[[Any], Any], mask: Any) -> Any:
    if isinstance(mask, Mapping):
        return {key: _map(function, part) for key, part in mask.items()}
    if isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        return tuple(_map(function, part) for part in mask)
    return None if mask is None else function(mask)


def mask_method(env: gymnasium.Env) -> Callable[[], Any] | None:
    """Return what asks the environment for its `action_masks`, be that a method or an attribute. Reset it first."""
    if not env.has_wrapper_attr("action_masks"):
        return None
    return lambda: found() if callable(found := env.get_wrapper_attr("action_masks")) else found


def or_waiting(masks: np.ndarray) -> np.ndarray:
    """A player with no legal action waits for its turn. It takes the first, as Gymnasium's `sample` would."""
    return masks | (~masks.any(-1, keepdims=True) & (np.arange(masks.shape[-1]) == 0))


def stack_masks(masks: list[np.ndarray | None]) -> np.ndarray | None:
    """Return the masks as one array. Where one is missing, everything is legal."""
    given = next((mask for mask in masks if mask is not None), None)
    return None if given is None else np.array([np.ones_like(given) if mask is None else mask for mask in masks])
