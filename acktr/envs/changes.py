"""Noticing that the user has changed or stepped an environment that they own, from digests of its attributes.

Unnoticed, a change would have the agent evaluated on another task, and a step would join two episodes into one.
"""

import itertools
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from gymnasium import Space

from acktr.envs.wrappers import layers, members

Digests = dict[str, Any]  # by dotted name. None stands for what cannot be compared.

_NOT_THE_TASK = {"spec", "metadata", "render_mode", "render", "close", "mujoco_renderer", "_np_random_seed"}
_DEEPEST = 4  # as in point_env.model.opt.gravity
# These change only when an environment is stepped or reset.
_CLOCKS = {"_elapsed_steps", "_np_random", "_observations", "observations", "state"}


def digests_of(thing: Any, budget: int = 50_000, prefix: str = "") -> Digests:
    """Digest each attribute from at most `budget` of its elements."""
    found: Digests = {}
    for name, value in _attributes(thing).items():
        if name in _NOT_THE_TASK or str(name).startswith("_ezpickle"):
            continue
        try:
            found[f"{prefix}{name}"] = hash(tuple(itertools.islice(_atoms(value, budget), budget)))
        except (TypeError, RecursionError):
            found[f"{prefix}{name}"] = None
            if prefix.count(".") < _DEEPEST - 1:
                found |= digests_of(value, budget, f"{prefix}{name}.")
    return found


def _attributes(thing: Any) -> Mapping[str, Any]:
    kind = type(thing).__name__
    if kind in ("MjModel", "MjOption"):
        values = {name: getattr(thing, name) for name in dir(thing) if not name.startswith("_")}
        return {name: value for name, value in values.items() if not callable(value) and not isinstance(value, bytes)}
    if kind == "b2World":
        return {"gravity": tuple(thing.gravity)}
    return {} if isinstance(thing, ModuleType) else getattr(thing, "__dict__", {})


def _atoms(value: Any, budget: int) -> Iterator[Any]:
    if value is None or isinstance(value, int | float | str | bytes | np.generic | Enum | Space | type):
        yield repr(value)
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield value.shape, zlib.crc32(value.flat[:: value.size // (16 * budget) + 1].tobytes())
    elif isinstance(value, np.random.Generator):
        yield repr(value.bit_generator.state)
    elif isinstance(value, FunctionType | MethodType):
        yield value.__qualname__
    elif isinstance(value, list | tuple | deque | set | frozenset | dict):
        yield len(value)
        for item in value.items() if isinstance(value, dict) else value:
            yield from _atoms(item, budget)
    else:
        raise TypeError


def differing(first: Digests, second: Digests) -> set[str]:
    """Return the names whose values differ. The inside of an object that only one side has does not count."""

    def comparable(name: str) -> bool:
        owner = name.rpartition(".")[0]
        in_both = not owner or (first.get(owner, 0) is None and second.get(owner, 0) is None)
        return in_both and first.get(name, 0) is not None and second.get(name, 0) is not None

    return {name for name in first.keys() | second.keys() if first.get(name) != second.get(name) and comparable(name)}


class Watch:
    """Notices when an environment that we step is stepped or reset by somebody else between our turns.

    `moving` holds the attributes that our own steps have changed. They are its state, and the rest describe its task.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._last = env, None
        self.moving: set[str] = set()

    def resume(self) -> bool:
        """Begin a turn. Return whether the environment is as the last one left it."""
        last, self._last = self._last, self._digests()
        changed: set[Any] = differing(last, self._last) & self.moving if last else set()
        return not (changed & _CLOCKS or len(changed) > max(len(self.moving) / 2, 1))

    def pause(self) -> None:
        last, self._last = self._last, self._digests()
        self.moving |= differing(last, self._last) if last else set()

    def _digests(self) -> Any:
        *wrappers, core = layers(self._env)
        elapsed = repr([getattr(wrapper, "_elapsed_steps", None) for wrapper in wrappers])
        return {"_elapsed_steps": elapsed} | digests_of(core, 64)


_DRIVERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def take_over(env: Any, driver: Any) -> Callable[[], bool]:
    """Record that `driver` steps the environment from now on. Return a test of whether it still does."""
    keys, ours = [id(layers(part)[-1]) for part in [env, *members(env)]], weakref.ref(driver)
    _DRIVERS.update(dict.fromkeys(keys, driver))
    return lambda: all(_DRIVERS.get(key) is ours() for key in keys)
