"""The running statistics of Gymnasium's NormalizeObservation and NormalizeReward, which are part of an agent's task."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from acktr.envs.wrappers import RUNNING_STATISTICS, can_freeze, layers, members
from acktr.errors import InputError

# The count, mean and variance, stacked, by the wrapper's attribute and its place from the inside, as in "obs_rms/0".
Statistics = dict[str, np.ndarray]


def statistics_of(envs: Iterable[Any]) -> Statistics:
    """Return those of all that the environments have seen together."""
    return pooled({name: _read(wrapper, name)} for env in envs for name, wrapper in _wrappers(env))


def pooled(parts: Iterable[Mapping[str, np.ndarray]]) -> Statistics:
    listed, statistics = list(parts), {}
    for name in dict.fromkeys(name for part in listed for name in part):
        counts, means, variances = np.stack([part[name] for part in listed if name in part], 1)
        shares = counts / counts.sum(0)
        mean = (shares * means).sum(0)
        statistics[name] = np.array([counts.sum(0), mean, (shares * (variances + (means - mean) ** 2)).sum(0)])
    return statistics


def resume(env: Any, statistics: Statistics, copies: int) -> None:
    """Have the wrappers of one of `copies` training environments go on from the statistics, unless they know more."""
    wrappers = _fitting(env, statistics)
    for name, wrapper in wrappers:
        count, mean, variance = statistics[name]
        share = count.max() / copies / sum(name == other for other, _ in wrappers)
        if _read(wrapper, name)[0].max() < share:
            _write(wrapper, name, share, mean, variance)


def freeze(env: Any, statistics: Statistics) -> None:
    for name, wrapper in _fitting(env, statistics):
        count, mean, variance = statistics[name]
        _write(wrapper, name, count.max(), mean, variance)
        wrapper.update_running_mean = False


@contextlib.contextmanager
def frozen(env: Any, statistics: Statistics) -> Iterator[None]:
    """`freeze`, for an environment that its owner gets back as it was."""
    before = [
        (wrapper, attribute, getattr(wrapper, attribute))
        for name, wrapper in _wrappers(env)
        for attribute in (_attribute(name), "update_running_mean")
    ]
    try:
        freeze(env, statistics)
        yield
    finally:
        for wrapper, attribute, value in before:
            setattr(wrapper, attribute, value)


def _wrappers(env: Any) -> list[tuple[str, Any]]:
    """A vector environment's own wrappers count as lying outside its first member's."""
    chains = [layers(member) for member in members(env)] or [[]]
    chains[0] = layers(env) + chains[0]
    return [
        (f"{attribute}/{place}", wrapper)
        for chain in chains
        for attribute in RUNNING_STATISTICS
        for place, wrapper in enumerate(each for each in reversed(chain) if can_freeze(each, attribute))
    ]


def _fitting(env: Any, statistics: Statistics) -> list[tuple[str, Any]]:
    """Return the wrappers that the statistics are for. The policy cannot do without those of the observations."""
    wrappers = [(name, wrapper) for name, wrapper in _wrappers(env) if name in statistics]
    shapes = {name: _read(wrapper, name).shape for name, wrapper in wrappers}
    for name, moments in statistics.items():
        if _attribute(name) == "obs_rms" and shapes.get(name) != moments.shape:
            raise InputError(
                f"The agent was trained inside NormalizeObservation, on observations of shape {moments.shape[1:]}, and "
                "this environment is not. Wrap it in the same way, and it gets the agent's statistics."
            )
    return wrappers


def _attribute(name: str) -> str:
    return name.partition("/")[0]


def _read(wrapper: Any, name: str) -> np.ndarray:
    moments = getattr(wrapper, _attribute(name))
    return np.array(np.broadcast_arrays(moments.count, moments.mean, moments.var), np.float64)


def _write(wrapper: Any, name: str, count: float, mean: np.ndarray, variance: np.ndarray) -> None:
    moments = copy.copy(getattr(wrapper, _attribute(name)))  # another wrapper may share the old one
    moments.count, moments.mean, moments.var = float(count), np.array(mean), np.array(variance)
    setattr(wrapper, _attribute(name), moments)
