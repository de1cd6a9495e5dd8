"""Atari games with the standard preprocessing: 84×84 grey frames, four to a step, stacked."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from acktr.compute.cores import usable_cores
from acktr.envs.base import Envs, Step

# The keywords of an Atari id that ALE's vector environment also takes.
NATIVE_KEYWORDS = frozenset({"repeat_action_probability", "full_action_space", "max_num_frames_per_episode"})


def register_games() -> None:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


class AtariEnvs(Envs):
    """ALE's native vector environment. Rewards are unclipped, and a lost life ends the return but not the game."""

    def __init__(self, spec: EnvSpec, keywords: Mapping[str, Any], count: int, frame_stack: int) -> None:
        from ale_py.vector_env import AtariVectorEnv

        options = {key: value for key, value in {**spec.kwargs, **keywords}.items() if key in NATIVE_KEYWORDS}
        self._env = AtariVectorEnv(
            spec.kwargs["game"],
            count,
            num_threads=min(count, len(usable_cores())),
            stack_num=frame_stack,
            autoreset_mode="SameStep",
            reward_clipping=False,
            life_loss_info=True,  # `episodic_life` would restart the whole game at the first lost life
            **options,
        )
        self.num_envs, self._depth = count, frame_stack
        self.observation_space, self.action_space = self._env.single_observation_space, self._env.single_action_space

    def reset(self, seed: int) -> tuple[Any, None]:
        observations, info = self._env.reset(seed=seed)
        self._frames = info["episode_frame_number"].copy()
        self._blanks = np.full(self.num_envs, self._depth - 1)  # frames of each stack from before its game began
        return self._padded(observations), None

    def step(self, actions: Any) -> Step:
        observations, rewards, terminated, truncated, info = self._env.step(actions)
        # The info is from after any reset, so a new game shows as a frame count that did not rise.
        over = (terminated | truncated) & (info["episode_frame_number"] <= self._frames)
        self._frames = info["episode_frame_number"].copy()
        truncated = truncated & ~terminated
        finals = {int(index): info["final_obs"][index].copy() for index in truncated.nonzero()[0]}
        self._blanks = np.where(over, self._depth, np.maximum(self._blanks, 1)) - 1
        return Step(self._padded(observations), None, rewards.astype(float), terminated.copy(), truncated, finals, over)

    def _padded(self, stacks: np.ndarray) -> np.ndarray:
        """Repeat a game's first frame in place of ALE's black ones, which are far outliers once centred."""
        for index in self._blanks.nonzero()[0]:
            stacks[index, : self._blanks[index]] = stacks[index, self._blanks[index]]
        return stacks

    def close(self) -> None:
        self._env.close()


class _FireOnReset(gymnasium.Wrapper):
    """Presses FIRE to start the games that wait for it, as the native environment does."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        meanings = self.get_wrapper_attr("get_action_meanings")()
        if "FIRE" in meanings:
            observation, _, _, _, info = self.env.step(meanings.index("FIRE"))
        return observation, info


def preprocess(env: gymnasium.Env, frame_stack: int) -> gymnasium.Env:
    """Give one raw game, made with `frameskip=1`, the observations of `AtariEnvs`."""
    env = gymnasium.wrappers.AtariPreprocessing(_FireOnReset(env))
    return gymnasium.wrappers.FrameStackObservation(env, frame_stack)
