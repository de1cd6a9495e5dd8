"""How an id and its keywords become one environment, or many on the fastest backend that gives the same task."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from acktr.config.settings import Settings
from acktr.envs import pixels
from acktr.envs.action_repeat import with_action_repeat
from acktr.envs.backends import atari, pool
from acktr.envs.backends.pool import StackedEnvs
from acktr.envs.backends.vector import OnlyMember, VectorEnvs
from acktr.envs.base import Envs
from acktr.envs.registry import ForeignSpec, PoolSpec, family_of, find_wrapper, install_advice, quietly
from acktr.envs.wrappers import is_multi_agent
from acktr.errors import InputError

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NEEDS = {
    "ale": "an Atari id and no action_repeat",
    "envpool": "`pip install 'acktr[envpool]'`, and a MuJoCo id or one of EnvPool's own",
}


@dataclass(frozen=True)
class RegisteredEnv:
    spec: EnvSpec
    keywords: Mapping[str, Any]  # on top of the registered ones
    settings: Settings
    raw: bool = False  # it describes an environment that the user made, which gets no preprocessing and no camera

    @property
    def is_game(self) -> bool:
        """Whether it gets the Atari preprocessing."""
        return family_of(self.spec) == "atari" and not self.raw and self._all_keywords.get("obs_type") != "ram"

    @property
    def is_vector(self) -> bool:
        """Whether it stands for a native vector environment, which may differ from the id's single one."""
        return "vectorization_mode" in self.keywords

    def backend(self) -> str:
        """Return the backend asked for, or for "auto" the fastest that gives the same environment as `make`."""
        settings, family = self.settings, family_of(self.spec)
        plain = not (self.raw or settings.wrappers or settings.pixels or settings.workers)
        if settings.backend == "gymnasium" or not plain:
            return only_gymnasium(settings)
        if isinstance(self.spec, PoolSpec):
            return "envpool" if settings.backend in ("auto", "envpool") else only_gymnasium(settings)
        if family == "atari" and self.keywords.keys() <= atari.NATIVE_KEYWORDS and settings.action_repeat == 1:
            fast, same = "ale", atari.runs_natively(self._all_keywords)
        elif family == "mujoco" and not self.keywords and self.spec.id in pool.task_ids():
            fast, same = "envpool", not self.spec.kwargs
        else:
            return only_gymnasium(settings)
        if settings.backend not in ("auto", fast):
            return only_gymnasium(settings)
        if same and not self.spec.additional_wrappers:
            lacks_info = fast == "envpool" and not pool.reports(self.spec, settings.info_keys)
            return "gymnasium" if lacks_info and settings.backend == "auto" else fast
        if settings.backend == fast:
            warnings.warn(f"The backend {fast} cannot run {self.spec.id} as registered. Gymnasium does.", stacklevel=2)
        return "gymnasium"

    def open_batched(self, count: int, seed: int) -> Envs | None:
        """Return environments that are stepped outside Python, if the backend has such."""
        backend, depth, repeats = self.backend(), self.settings.frame_stack, self.settings.action_repeat
        if self.is_vector and repeats == 1:
            with self._making():
                return VectorEnvs(gymnasium.make_vec(self.spec.id, count, **self.keywords), owned=True)
        if backend == "ale":
            with self._making():
                return atari.open_games(self._all_keywords, self._game_steps(), count, depth)
        if backend != "envpool":
            return None
        if isinstance(self.spec, PoolSpec):
            keywords = self._with_truth_values()
            with self._making():
                envs = pool.open_task(self.spec.id, keywords, count, seed, repeats)
        else:
            if (self.spec.version or 0) < 5:  # EnvPool has kept old tasks that Gymnasium can no longer play
                self.make().close()
            envs = pool.open_gymnasium_task(self.spec, count, seed, repeats)
        return StackedEnvs(envs, depth) if depth > 1 else envs

    def make(self, render_mode: str | None = None) -> Any:
        """Return one new environment with the run's wrappers and preprocessing."""
        settings, keywords = self.settings, self._with_truth_values()
        only_frames = settings.pixels or isinstance(self.spec, PoolSpec)  # EnvPool's own window needs OpenCV's GUI
        if render_mode or settings.pixels:
            keywords["render_mode"] = "rgb_array" if only_frames else render_mode
            if isinstance(self.spec, PoolSpec) and pool.package_of(self.spec.id) == pool.DM_CONTROL and self._follows:
                keywords["render_camera_id"] = 0
        if self.is_game:
            if keywords.get("frameskip", 1) != 1:
                raise InputError("A step is always four Atari frames. Leave frameskip out of env_kwargs.")
            keywords |= {"frameskip": 1, "max_episode_steps": -1, "max_num_frames_per_episode": 0}
        with self._making():
            env = self._bare(keywords)
            env = atari.preprocess(env, settings.frame_stack, self._game_steps()) if self.is_game else env
        if render_mode == "rgb_array" or settings.pixels:
            pixels.prepare_drawing(env, follow=self._follows)
        env = wrapped(env, settings, stacked=self.is_game)
        return gymnasium.wrappers.HumanRendering(env) if only_frames and render_mode == "human" else env

    @property
    def _follows(self) -> bool:
        """Whether the camera is ours to move with the robot."""
        own = self._all_keywords.keys() & {"camera_id", "camera_name", "default_camera_config", "render_camera_id"}
        observed_as_before = self.settings.pixels and (self.raw or not self.settings.tracking_camera)
        return not own and not observed_as_before

    @property
    def _all_keywords(self) -> dict[str, Any]:
        return {**self.spec.kwargs, **self.keywords}

    def _bare(self, keywords: dict[str, Any]) -> Any:
        if self.is_vector:
            return OnlyMember(gymnasium.make_vec(self.spec.id, 1, **keywords))
        if isinstance(self.spec, ForeignSpec) and callable(self.spec.entry_point):
            return self.spec.entry_point(**keywords)
        return gymnasium.make(self.spec.id, **{"disable_env_checker": True, **keywords})

    def _game_steps(self) -> int | None:
        steps = self.keywords.get("max_episode_steps")
        return atari.step_limit(self._all_keywords, self.spec.max_episode_steps if steps is None else steps)

    def _with_truth_values(self) -> dict[str, Any]:
        """Return the keywords, with words such as "no" as False where the environment takes true or false."""
        keywords = dict(self.keywords)
        words = {key: text for key, text in keywords.items() if isinstance(text, str)}
        defaults = self._defaults() if words and not self.raw else {}
        for key, text in words.items():
            if isinstance(defaults.get(key), bool) and text.strip().lower() in _TRUTH:
                keywords[key] = _TRUTH[text.strip().lower()]
            elif isinstance(defaults.get(key), bool):
                raise InputError(
                    f"env_kwargs: {key} is true or false, but gets {text!r}, which Python would take for true. "
                    "If the environment does take that text, give a function that makes it."
                )
        return keywords

    def _defaults(self) -> dict[str, Any]:
        entry_point = self.spec.entry_point
        with self._making():
            if isinstance(self.spec, PoolSpec):
                return pool.default_keywords(self.spec.id)
            creator: Any = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
            parameters = inspect.signature(creator).parameters.values()
        return {parameter.name: parameter.default for parameter in parameters} | self.spec.kwargs

    @contextlib.contextmanager
    def _making(self) -> Iterator[None]:
        """Blame the input for what it can cause."""
        try:
            with quietly():
                yield
        except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
            advice = install_advice(error)
            cause = f"{error.__cause__ or error}. {advice}" if advice else error
            raise InputError(f"Cannot make {self.spec.id}: {cause}") from None
        except InputError:
            raise
        except (TypeError, ValueError, KeyError, AssertionError, OSError, RuntimeError, gymnasium.error.Error) as error:
            if not self.keywords:
                raise
            cause = str(error).split(" was raised from")[0]
            raise InputError(f"Cannot make {self.spec.id} with {dict(self.keywords)}: {cause}") from None


def only_gymnasium(settings: Settings) -> str:
    if settings.backend in _NEEDS:
        raise InputError(
            f"The backend {settings.backend} needs {_NEEDS[settings.backend]}, with no wrappers, workers or "
            "unusual keywords. Set backend to gymnasium."
        )
    return "gymnasium"


def wrapped(env: Any, settings: Settings, stacked: bool = False) -> Any:
    """Apply the settings that wrap an environment. A `stacked` one has its frames already."""
    if is_multi_agent(env):
        if settings.wrappers or settings.pixels or settings.frame_stack > 1:
            raise InputError(
                "wrappers, pixels and frame_stack do not apply to PettingZoo. SuperSuit has such wrappers."
            )
        return with_action_repeat(env, settings.action_repeat)
    for text in settings.wrappers:
        env = find_wrapper(text)(env)
    env = with_action_repeat(env, settings.action_repeat)  # inside pixels, so that a step is drawn once
    if settings.pixels and not stacked:
        env = pixels.observe_pixels(env)
    if settings.frame_stack > 1 and not stacked:
        env = gymnasium.wrappers.FrameStackObservation(env, settings.frame_stack)
    return pixels.with_own_gl_context(env)
