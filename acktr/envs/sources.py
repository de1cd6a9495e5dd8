"""Whatever the user gives as the environment, and how to make one or many of it."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from acktr.config.settings import Settings
from acktr.envs import atari
from acktr.envs.base import Envs
from acktr.envs.copies import Original, registration_of
from acktr.envs.layers import facts_of, is_envpool, layers
from acktr.envs.legacy import modernized
from acktr.envs.pixels import prepare_offscreen_rendering
from acktr.envs.processes import ProcessEnvs
from acktr.envs.recipe import Recipe, only_gymnasium, wrapped
from acktr.envs.registry import TeamSpec, family_of, find_spec
from acktr.envs.serial import SerialEnvs
from acktr.envs.statistics import Statistics, freeze, statistics_of
from acktr.envs.vector import VectorEnvs, check_synchronous
from acktr.errors import InputError

_MADE: weakref.WeakValueDictionary[tuple[int, int], Any] = (
    weakref.WeakValueDictionary()
)  # by its source's id and its own
_SINGLE_FORMS = {
    gymnasium.wrappers.vector.NormalizeObservation: (gymnasium.wrappers.NormalizeObservation, ("epsilon",)),
    gymnasium.wrappers.vector.NormalizeReward: (gymnasium.wrappers.NormalizeReward, ("gamma", "epsilon")),
}


def is_factory(env: Any) -> bool:
    return isinstance(env, type) or (callable(env) and not hasattr(env, "step"))


@dataclass(frozen=True)
class Source:
    """An id or a factory makes new environments. A `given` one, single or vector, is trained on as it is."""

    env_id: str | None = None
    keywords: dict[str, Any] = field(default_factory=dict)  # those that a given environment was made with
    factory: Callable[[], Any] | None = None
    given: Any = None
    raw: bool = False  # the id describes a given environment, so it gets no Atari preprocessing
    missing: str = "This agent has no environment. Pass env= to ACKTR or ACKTR.load."
    original: Original | None = None  # follows the given one
    statistics: Statistics = field(default_factory=dict, compare=False)  # of the wrappers, after the last batch

    @classmethod
    def of(cls, env: Any) -> "Source":
        if env is None or isinstance(env, str):
            return cls(env)
        if isinstance(env, VectorEnv):
            check_synchronous(env)
            inner = next(layer for layer in layers(env) if type(layer) not in _SINGLE_FORMS)
            return cls(given=env, original=Original(inner, inner))
        if is_envpool(env):
            raise InputError("Make the pool with envpool.make_gymnasium.")
        if is_factory(env):
            return cls(factory=env)
        given = modernized(env)
        env_id, keywords = registration_of(given) or (None, {})
        return cls(env_id, keywords, given=given, raw=env_id is not None, original=Original(given, env))

    def detached(self) -> "Source":
        """Return what makes the given environment again, with the changes that it has had until now."""
        if self.original is None:
            return self
        if (registration := self.original.registration()) is not None:
            inner, outer = Source(*registration, raw=True), _single_forms(self.given)
            return Source(factory=functools.partial(_rewrapped, inner, outer)) if outer else inner
        try:
            return Source(factory=self.original.factory())
        except InputError as error:
            return Source(missing=f"{error}. Pass it, or another like it, as env=.")

    @property
    def name(self) -> str:
        core = getattr(self.given, "unwrapped", self.given)
        made_by = getattr(self.factory, "__name__", "") if core is None else type(core).__name__
        return self.env_id or (made_by if made_by.isidentifier() else "the environment")

    @property
    def family(self) -> str:
        """Return "atari", "mujoco" or "control", as far as that is known before any environment is made."""
        if self.env_id is not None:
            family = family_of(find_spec(self.env_id))
            return "control" if self.raw and family == "atari" else family
        return "control" if self.given is None else facts_of(self.given).family

    @property
    def lives_end_returns(self) -> bool:
        return self.env_id is not None and self.family == "atari"

    @property
    def fixed_count(self) -> int | None:
        """The number of environments, unless any number can be made."""
        return None if self.given is None else getattr(self.given, "num_envs", 1)

    def choose_backend(self, settings: Settings) -> str:
        return only_gymnasium(settings) if self.env_id is None else self._recipe(settings).backend()

    def latest_statistics(self) -> Statistics:
        """Return the wrappers' running statistics. The owner of a given environment may have added to them."""
        return self.statistics | statistics_of([] if self.given is None else [self.given])

    def make_one(self, settings: Settings, render_mode: str | None = None) -> Any:
        """Return a new environment with the run's wrappers and preprocessing, and their statistics frozen."""
        env = self._make(settings, render_mode)
        freeze(env, self.latest_statistics())
        _MADE[id(self), id(env)] = env
        return env

    def owns(self, env: Any) -> bool:
        """Whether it is the given environment, or came from `make_one`."""
        return env is self.given or (id(self), id(env)) in _MADE

    def open(self, settings: Settings, count: int, seed: int) -> Envs:
        """Return `count` environments on the backend that the settings name."""
        if settings.env_kwargs and (self.env_id is None or self.given is not None):
            raise InputError("env_kwargs go with an id. Give your own environment its keywords where you make it.")
        envs = self._open_new(settings, count, seed) if self.given is None else self._open_given(settings)
        copied = facts_of(self.given).normalizers if isinstance(self.given, gymnasium.Env) else ()
        try:
            if lost := envs.facts.normalizers[: len(envs.facts.normalizers) - len(copied)]:
                raise InputError(
                    f"The running statistics of {' and '.join(lost)} cannot reach evaluation or a saved agent. Leave "
                    "that out, since the agent scales observations and rewards itself, or use Gymnasium's own wrapper, "
                    "in a factory or around the whole vector environment."
                )
            envs.resume_statistics(self.statistics)
            self.statistics.update(envs.read_statistics())
        except BaseException:
            envs.close()
            raise
        envs.statistics = self.statistics
        return envs

    def _make(self, settings: Settings, render_mode: str | None = None) -> Any:
        if render_mode or settings.pixels:
            prepare_offscreen_rendering()
        source = self.detached()
        if source.env_id is not None:
            return source._recipe(settings).make(render_mode)
        if source.factory is None:
            raise InputError(source.missing)
        return wrapped(modernized(source.factory()), settings)

    def _recipe(self, settings: Settings) -> Recipe:
        if settings.pixels:
            prepare_offscreen_rendering()
        return Recipe(find_spec(str(self.env_id)), {**self.keywords, **settings.env_kwargs}, settings, self.raw)

    def _open_new(self, settings: Settings, count: int, seed: int) -> Envs:
        if self.env_id is not None and (envs := self._recipe(settings).open_batched(count, seed)) is not None:
            return envs
        lives = self.lives_end_returns
        if not settings.workers:
            return SerialEnvs(functools.partial(self._make, settings), count, lives_end_returns=lives)
        spec = find_spec(self.env_id) if self.env_id else None
        spec = None if isinstance(spec, TeamSpec) else spec
        make = functools.partial(_make_in_worker, self, settings, spec)
        return ProcessEnvs(make, count, min(settings.workers, count), settings.env_timeout, lives_end_returns=lives)

    def _open_given(self, settings: Settings) -> Envs:
        if settings.workers:
            raise InputError("An existing environment cannot move to a worker. Pass a function that makes one.")
        if isinstance(self.given, VectorEnv) and (settings.wrappers or settings.pixels):
            raise InputError("wrappers and pixels do not apply to a vector environment. Wrap it yourself.")
        if isinstance(self.given, VectorEnv):
            envs: Envs = VectorEnvs(self.given, owned=False)
        else:
            envs = SerialEnvs(lambda: wrapped(self.given, settings), 1, owned=False)
        envs.watch = self.original.watch if self.original else None
        return envs


def _make_in_worker(source: Source, settings: Settings, spec: Any) -> gymnasium.Env:
    if spec is not None and ":" not in str(source.env_id):
        if family_of(spec) == "atari":
            atari.register_games()
        gymnasium.registry[spec.id] = spec  # the script that registered it does not run here
    return source._make(settings)


def _single_forms(env: Any) -> list[Callable[[Any], Any]]:
    """Return what does to one environment what a vector environment's outer normalisers do, from the inside out."""
    if type(env) not in _SINGLE_FORMS:
        return []
    kind, names = _SINGLE_FORMS[type(env)]
    return [*_single_forms(env.env), functools.partial(kind, **{name: getattr(env, name) for name in names})]


def _rewrapped(source: Source, wrappers: list[Callable[[Any], Any]]) -> Any:
    return functools.reduce(lambda env, wrap: wrap(env), wrappers, source._make(Settings()))
