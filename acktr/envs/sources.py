"""Whatever the user gives as the environment, and how to make one or many of it."""

import contextlib
import functools
import importlib.util
import json
import pickle
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.vector import VectorEnv

from acktr.config.settings import Settings
from acktr.envs import atari, pixels
from acktr.envs.base import Envs
from acktr.envs.legacy import modernized
from acktr.envs.processes import ProcessEnvs
from acktr.envs.registry import family_of, find_spec, find_wrapper
from acktr.envs.serial import SerialEnvs
from acktr.envs.stacking import StackedEnvs
from acktr.envs.vector import VectorEnvs, is_envpool, open_envpool
from acktr.errors import InputError


@dataclass(frozen=True)
class Source:
    """An id or a factory makes new environments. A `given` one, single or vector, is trained on as it is."""

    env_id: str | None = None
    keywords: dict[str, Any] = field(default_factory=dict)  # those that a given environment was made with
    factory: Callable[[], Any] | None = None
    given: Any = None
    raw: bool = False  # the id describes a given environment, so it gets no Atari preprocessing
    missing: str = "This agent has no environment. Pass env= to ACKTR or ACKTR.load."

    @classmethod
    def of(cls, env: Any) -> "Source":
        if env is None or isinstance(env, str):
            return cls(env)
        if isinstance(env, VectorEnv):
            return cls(given=env, missing="A vector environment cannot be copied. Pass a single one as env=.")
        if is_envpool(env):
            raise InputError("Make the pool with envpool.make_gymnasium.")
        if isinstance(env, type) or (callable(env) and not hasattr(env, "step")):
            return cls(factory=env)
        given, spec = modernized(env), getattr(env, "spec", None)
        if given is env and spec and spec.id in gymnasium.registry and not spec.additional_wrappers:
            keywords = {**spec.kwargs, "max_episode_steps": spec.max_episode_steps or -1}
            keywords.pop("render_mode", None)
            with contextlib.suppress(TypeError):
                return cls(spec.id, json.loads(json.dumps(keywords)), given=given, raw=True)
        try:
            return cls(factory=functools.partial(pickle.loads, cloudpickle.dumps(env)), given=given)
        except Exception as error:
            return cls(given=given, missing=f"The environment cannot be copied ({error}). Pass another as env=.")

    @property
    def name(self) -> str:
        made_by = (
            type(self.given.unwrapped).__name__ if self.given is not None else getattr(self.factory, "__name__", "")
        )
        return self.env_id or (made_by if made_by.isidentifier() else "the environment")

    @property
    def family(self) -> str:
        """Return "atari", "mujoco" or "control", which is also the default preset."""
        if self.env_id is not None:
            family = family_of(find_spec(self.env_id))
            return "control" if self.raw and family == "atari" else family
        if self.given is None:
            return "control"
        inner = self.given if is_envpool(self.given) else self.given.unwrapped
        modules = " ".join(kind.__module__ for kind in type(getattr(inner, "envs", [inner])[0].unwrapped).__mro__)
        frames = len(getattr(self.given, "single_observation_space", self.given.observation_space).shape or ()) > 2
        return (
            "mujoco"
            if "mujoco" in modules
            else "atari"
            if frames and ("ale_py" in modules or "atari" in modules)
            else "control"
        )

    @property
    def fixed_count(self) -> int | None:
        """The number of environments, unless any number can be made."""
        return None if self.given is None else getattr(self.given, "num_envs", 1)

    def choose_backend(self, settings: Settings) -> str:
        """Return the backend asked for, or for "auto" the fastest that gives the same environment."""
        plain = (
            self.env_id
            and self.given is None
            and not (self.raw or settings.wrappers or settings.pixels or settings.workers)
        )
        possible = {"gymnasium"}
        if plain and self.family == "atari" and settings.env_kwargs.keys() <= atari.NATIVE_KEYWORDS:
            possible.add("ale")
        unchanged = plain and self.family == "mujoco" and not settings.env_kwargs
        if unchanged and settings.backend != "gymnasium" and importlib.util.find_spec("envpool"):
            import envpool

            possible |= {"envpool"} if self.env_id in envpool.list_all_envs() else set()
        if settings.backend not in possible | {"auto"}:
            wanted = {"ale": "an Atari id", "envpool": "EnvPool installed (the extra `envpool`) and a MuJoCo id"}
            raise InputError(
                f"The backend {settings.backend} needs {wanted[settings.backend]}, with no wrappers, workers or "
                "unusual keywords. Set backend to gymnasium."
            )
        return settings.backend if settings.backend != "auto" else min(possible)  # "gymnasium" sorts last

    def make_one(self, settings: Settings, render_mode: str | None = None) -> gymnasium.Env:
        """Return a new environment with the run's wrappers and preprocessing."""
        if self.env_id is None:
            if self.factory is None:
                raise InputError(self.missing)
            return _wrapped(modernized(self.factory()), settings)
        keywords = {**self.keywords, **settings.env_kwargs}
        if render_mode or settings.pixels:
            pixels.prepare_offscreen_rendering(self.family)
            keywords["render_mode"] = "rgb_array" if settings.pixels else render_mode
        is_game = self.family == "atari" and keywords.get("obs_type") != "ram"
        if is_game and keywords.setdefault("frameskip", 1) != 1:
            raise InputError("A step is always four Atari frames. Leave frameskip out of env_kwargs.")
        with _making(self.env_id, keywords):
            env = gymnasium.make(find_spec(self.env_id).id, disable_env_checker=True, **keywords)
        if is_game:
            return _wrapped(atari.preprocess(env, settings.frame_stack), settings, stacked=True)
        env = _wrapped(env, settings)
        return gymnasium.wrappers.HumanRendering(env) if settings.pixels and render_mode == "human" else env

    def open(self, settings: Settings, count: int, seed: int) -> Envs:
        """Return `count` environments on the backend that the settings name."""
        if settings.env_kwargs and (self.env_id is None or self.given is not None):
            raise InputError("env_kwargs go with an id. Give your own environment its keywords where you make it.")
        if self.given is not None:
            return self._open_given(settings)
        if settings.backend == "ale" and self.env_id:
            with _making(self.env_id, settings.env_kwargs):
                return atari.AtariEnvs(find_spec(self.env_id), settings.env_kwargs, count, settings.frame_stack)
        if settings.backend == "envpool" and self.env_id:
            pool = open_envpool(self.env_id, count, seed)
            return StackedEnvs(pool, settings.frame_stack) if settings.frame_stack > 1 else pool
        lives = self.family == "atari"
        if not settings.workers:
            return SerialEnvs(functools.partial(self.make_one, settings), count, lives_end_returns=lives)
        spec = find_spec(self.env_id) if self.env_id else None
        make = functools.partial(_make_in_worker, self, settings, spec)
        return ProcessEnvs(make, count, min(settings.workers, count), settings.env_timeout, lives_end_returns=lives)

    def _open_given(self, settings: Settings) -> Envs:
        if settings.workers:
            raise InputError("An existing environment cannot move to a worker. Pass a function that makes one.")
        if not isinstance(self.given, VectorEnv):
            return SerialEnvs(lambda: _wrapped(_Borrowed(self.given), settings), 1)
        if settings.wrappers or settings.pixels:
            raise InputError("wrappers and pixels do not apply to a vector environment. Wrap it yourself.")
        return VectorEnvs(self.given, owned=False)


class _Borrowed(gymnasium.Wrapper):
    def close(self) -> None:
        """Whoever made the environment closes it."""


def _make_in_worker(source: Source, settings: Settings, spec: Any) -> gymnasium.Env:
    if spec is not None and ":" not in str(source.env_id):
        if family_of(spec) == "atari":
            atari.register_games()
        gymnasium.registry.setdefault(spec.id, spec)  # the script that registered it does not run here
    return source.make_one(settings)


def _wrapped(env: gymnasium.Env, settings: Settings, stacked: bool = False) -> gymnasium.Env:
    for text in settings.wrappers:
        env = find_wrapper(text)(env)
    if settings.pixels and not stacked:
        env = pixels.observe_pixels(env)
    if settings.frame_stack > 1 and not stacked:
        env = gymnasium.wrappers.FrameStackObservation(env, settings.frame_stack)
    return env


@contextlib.contextmanager
def _making(env_id: str, keywords: dict[str, Any]) -> Iterator[None]:
    """Blame the input for what it can cause, and silence notices about versions and MuJoCo's model files."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=DeprecationWarning)
            warnings.filterwarnings("ignore", module="gymnasium.envs.mujoco|mujoco")
            yield
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise InputError(f"Cannot make {env_id}: {error}") from None
    except (TypeError, ValueError, KeyError, AssertionError, OSError) as error:
        if not keywords:
            raise
        raise InputError(f"Cannot make {env_id} with {keywords}: {str(error).split(' was raised from')[0]}") from None
