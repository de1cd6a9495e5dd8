"""How to make again an environment that the user built, as it is now, or why that cannot be done."""

import contextlib
import functools
import pickle
import time
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium
from gymnasium import wrappers
from gymnasium.vector import VectorEnv

from acktr.config.keywords import from_plain, same_types, to_plain
from acktr.envs.changes import Digests, Watch, differing, digests_of
from acktr.envs.registry import quietly
from acktr.envs.wrappers import is_multi_agent, layers, members
from acktr.errors import InputError

_ADDED_BY_MAKE = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)
_PROBE_STEPS, _PROBE_SECONDS = 2000, 3.0


def registration_of(env: Any) -> tuple[str, dict[str, Any]] | None:
    """Return the id and keywords with which `gymnasium.make`, or `make_vec` for a native one, made all of it."""
    *outer, core = layers(env)
    spec = getattr(core, "spec", None)
    registered = gymnasium.registry.get(getattr(spec, "id", ""))
    if spec is None or registered is None or registered.entry_point != spec.entry_point:
        return None
    if registered.additional_wrappers or any(type(layer) not in _ADDED_BY_MAKE for layer in outer):
        return None
    keywords = {key: value for key, value in spec.kwargs.items() if key not in ("render_mode", "num_envs")}
    if not isinstance(core, VectorEnv):
        limits = [layer._max_episode_steps for layer in outer if isinstance(layer, wrappers.TimeLimit)]
        keywords["max_episode_steps"] = min(limits, default=-1)
    elif keywords.get("vectorization_mode") != "vector_entry_point":
        return None
    with contextlib.suppress(TypeError):
        if same_types(keywords, copied := from_plain(to_plain(keywords))):
            return spec.id, copied
    return None


class _Rebuilt:
    """A newly built environment, to tell what the user has changed in another."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build
        self._digests: Digests | None = None
        self._moving: set[str] = set()
        self._fixed: set[str] = set()

    def lacks(self, env: Any, moving: set[str]) -> set[str]:
        """Return the attributes in which `env` differs, apart from those that playing changes."""
        if self._digests is None:
            with quietly(), contextlib.closing(self._build()) as new:
                self._digests = digests_of(layers(new)[-1])
        changed = differing(digests_of(layers(env)[-1]), self._digests) - moving - self._moving
        if changed - self._fixed:
            with contextlib.suppress(Exception), quietly(), contextlib.closing(self._build()) as new:
                self._play(new, changed, self._digests)
            self._fixed |= changed
        return changed - self._moving

    def _play(self, env: Any, suspects: set[str], start: Digests) -> None:
        deadline, over = time.monotonic() + _PROBE_SECONDS, True
        for step in range(_PROBE_STEPS):
            if over:
                env.reset(seed=step)
            over = _random_step(env)
            if step & (step - 1) == 0 or (over and step < _PROBE_STEPS / 4):  # looking costs more than stepping
                self._moving |= differing(start, digests_of(layers(env)[-1]))
            if suspects <= self._moving or time.monotonic() > deadline:
                return


def _random_step(env: Any) -> bool:
    """Return whether the environment then needs a reset."""
    if is_multi_agent(env):
        env.step({agent: env.action_space(agent).sample() for agent in env.agents})
        return not env.agents
    _, _, terminated, truncated, _ = env.step(env.action_space.sample())
    return not isinstance(env, VectorEnv) and bool(terminated or truncated)


class Original:
    """An environment that the user built and may go on changing."""

    def __init__(self, env: Any, pickled_as: Any) -> None:
        self._env, self._pickled_as, self.watch = env, pickled_as, Watch(env)
        self._registered: dict[str, _Rebuilt] = {}
        self._unpickled: _Rebuilt | None = None
        self._payload: bytes | None = None
        if not isinstance(env, VectorEnv) and registration_of(env) is None:
            with contextlib.suppress(Exception):  # once it has run, it may hold a window or a connection
                self._payload = cloudpickle.dumps(pickled_as)
        self._first_digests = [digests_of(layer, 64) for layer in layers(env)] if self._payload else []

    def registration(self) -> tuple[str, dict[str, Any]] | None:
        """Return the id and keywords that make the same task, if there are any."""
        parts = members(self._env) if len(layers(self._env)) == 1 and members(self._env) else [self._env]
        found = [registration_of(part) for part in parts]
        if found[0] is None or len({repr(to_plain(each)) for each in found}) > 1:
            return None
        env_id, keywords = found[0]
        make: Any = functools.partial(gymnasium.make, env_id, disable_env_checker=True, **keywords)
        if isinstance(parts[0], VectorEnv):
            make = functools.partial(gymnasium.make_vec, env_id, parts[0].num_envs, **keywords)
        rebuilt = self._registered.setdefault(repr(to_plain(found[0])), _Rebuilt(make))
        try:
            return None if any(rebuilt.lacks(part, self.watch.moving) for part in parts) else found[0]
        except Exception:  # some simulators allow only one instance
            return found[0]

    def factory(self) -> Callable[[], Any]:
        """Return a function that unpickles a copy, with whatever its wrappers have learnt so far."""
        if isinstance(self._env, VectorEnv):
            raise InputError("This vector environment cannot be copied")
        try:
            payload = cloudpickle.dumps(self._pickled_as)
        except Exception as error:
            if self._payload is None or (name := self._changed_since_given()):
                cause = f"its {name} has changed, and " if self._payload else ""
                raise InputError(f"The environment cannot be copied ({cause}{error})") from None
            payload = self._payload
        factory = functools.partial(pickle.loads, payload)
        if isinstance(getattr(self._env, "unwrapped", None), gymnasium.utils.EzPickle):  # keeps only its arguments
            self._unpickled = self._unpickled or _Rebuilt(factory)
            try:
                lost = self._unpickled.lacks(self._env, self.watch.moving)
            except Exception as error:
                raise InputError(f"The environment cannot be copied ({error})") from None
            if lost:
                raise InputError(f"The environment's {min(lost)} was changed, and a copy would not have that")
        return factory

    def _changed_since_given(self) -> str | None:
        """Return a wrapper's running statistics, or an attribute of the task, that the first pickle lacks."""
        chain = layers(self._env)
        for layer, first in zip(chain, self._first_digests, strict=True):
            changed = differing(first, digests_of(layer, 64))
            changed = changed - self.watch.moving if layer is chain[-1] else {n for n in changed if "_rms." in n}
            if changed := {name for name in changed if name in first and not name.startswith("env.")}:
                return f"{type(layer).__name__}.{min(changed)}"
        return None
