"""Atari games with the standard preprocessing: 84×84 grey frames, four to a step, stacked."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from acktr.compute.cores import FEW_CORES, usable_cores
from acktr.envs.base import Envs, Step
from acktr.envs.wrappers import Facts

_PASSED_ON = ("repeat_action_probability", "full_action_space")
# The keywords of an Atari id that ALE's vector environment can follow.
NATIVE_KEYWORDS = frozenset({*_PASSED_ON, "max_num_frames_per_episode", "max_episode_steps"})
_FRAMES = 4  # of a step
_MOST_NOOPS = 30  # frames that pass before a game's first step
_ENDLESS = 2**31 - 1
_LEAST_FOR_GROUPS = 16  # games, since each group calls the network by itself


def register_games() -> None:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def runs_natively(keywords: Mapping[str, Any]) -> bool:
    """Whether ALE's vector environment plays the game that these keywords, the registered ones included, describe."""
    unset = {"mode": None, "difficulty": None, "obs_type": "rgb", "continuous": False, "sound_obs": False}
    others = keywords.keys() - {*NATIVE_KEYWORDS, "game", "frameskip"}
    words = any(isinstance(keywords.get(key), str) for key in _PASSED_ON)
    return not words and all(key in unset and keywords[key] == unset[key] for key in others)


def step_limit(keywords: Mapping[str, Any], most_steps: int | None) -> int | None:
    """Return the steps after which a game is cut. The frames before its first step do not count."""
    frames = keywords.get("max_num_frames_per_episode") or 0
    return min((int(limit) for limit in (-(-frames // _FRAMES), most_steps or 0) if limit > 0), default=None)


def open_games(keywords: Mapping[str, Any], most_steps: int | None, count: int, frame_stack: int) -> Envs:
    """With a few cores they come in two groups. Acting keeps only one core busy, and the other group fills the rest."""
    if count < _LEAST_FOR_GROUPS or not 1 < len(usable_cores()) <= FEW_CORES:
        return AtariEnvs(keywords, most_steps, count, frame_stack)
    return GroupedEnvs(
        [AtariEnvs(keywords, most_steps, size, frame_stack) for size in (count // 2, count - count // 2)]
    )


class AtariEnvs(Envs):
    """ALE's native vector environment. Rewards are unclipped, and a lost life ends the return but not the game."""

    facts = Facts("atari")

    def __init__(self, keywords: Mapping[str, Any], most_steps: int | None, count: int, frame_stack: int) -> None:
        from ale_py.vector_env import AtariVectorEnv

        # The single game's defaults, which the vector environment does not share.
        options: dict[str, Any] = {"repeat_action_probability": 0.25}
        options |= {key: keywords[key] for key in _PASSED_ON if key in keywords}
        self._env = AtariVectorEnv(
            keywords["game"],
            count,
            num_threads=min(count, len(usable_cores())),
            stack_num=frame_stack,
            autoreset_mode="SameStep",
            reward_clipping=False,
            noop_max=_MOST_NOOPS,
            max_num_frames_per_episode=min(_FRAMES * (most_steps or _ENDLESS), _ENDLESS),
            life_loss_info=True,  # `episodic_life` would restart the whole game at the first lost life
            **options,
        )
        self.num_envs, self._depth = count, frame_stack
        self.observation_space, self.action_space = self._env.single_observation_space, self._env.single_action_space

    def reset(self, seed: int) -> tuple[Any, None]:
        observations, info = self._env.reset(seed=seed)
        self._remember(info)
        self._blanks = np.full(self.num_envs, self._depth - 1)  # frames of each stack from before its game began
        return self._padded(observations), None

    def step(self, actions: Any) -> Step:
        observations, rewards, terminated, truncated, info = self._env.step(actions)
        # The info is from after any reset, so a new game shows as one that began at a later frame.
        over = (terminated | truncated) & (info["frame_number"] - info["episode_frame_number"] != self._began)
        infos = {int(index): self._last_info(info, index, terminated[index]) for index in over.nonzero()[0]}
        self._remember(info)
        truncated = truncated & ~terminated
        finals = {int(index): info["final_obs"][index].copy() for index in truncated.nonzero()[0]}
        for index, final in finals.items():
            blanks = max(self._blanks[index] - 1, 0)
            final[:blanks] = final[blanks]
        self._blanks = np.where(over, self._depth, np.maximum(self._blanks, 1)) - 1
        flags = terminated.copy(), truncated
        return Step(self._padded(observations), None, rewards.astype(float), *flags, finals, over, None, infos)

    def _remember(self, info: Mapping[str, np.ndarray]) -> None:
        self._frames, self._lives = info["episode_frame_number"].copy(), info["lives"].copy()
        self._began = info["frame_number"] - self._frames

    def _last_info(self, info: Mapping[str, np.ndarray], index: int, terminated: bool) -> dict[str, float]:
        end = float(info["frame_number"][index] - info["episode_frame_number"][index])
        lives = 0.0 if terminated else float(self._lives[index])
        return {"lives": lives, "episode_frame_number": end - float(self._began[index]), "frame_number": end}

    def _padded(self, stacks: np.ndarray) -> np.ndarray:
        """Repeat a game's first frame in place of ALE's black ones, which are far outliers once centred."""
        for index in self._blanks.nonzero()[0]:
            stacks[index, : self._blanks[index]] = stacks[index, self._blanks[index]]
        return stacks

    def close(self) -> None:
        self._env.close()


class _Started(gymnasium.Wrapper):
    """Presses FIRE for the games that wait for it, and lets a random number of frames pass, as ALE's does.

    It works the console itself, since not every action space has those two moves.
    """

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        from ale_py import Action

        observation, info = self.env.reset(seed=seed, options=options)
        game: Any = self.unwrapped
        if "FIRE" in game.get_action_meanings():
            game.ale.act(Action.FIRE)
        for _ in range(game.np_random.integers(1, _MOST_NOOPS + 1) if _MOST_NOOPS else 0):
            game.ale.act(Action.NOOP)
            if game.ale.game_over():
                game.ale.reset_game()
        frames = {"episode_frame_number": game.ale.getEpisodeFrameNumber(), "frame_number": game.ale.getFrameNumber()}
        return observation, {**info, **frames, "lives": game.ale.lives()}


def preprocess(env: gymnasium.Env, frame_stack: int, most_steps: int | None) -> gymnasium.Env:
    """Give one raw game, made with `frameskip=1` and no limits, the observations and the end of `AtariEnvs`."""
    env = gymnasium.wrappers.AtariPreprocessing(_Started(env), noop_max=0, frame_skip=_FRAMES)
    env = gymnasium.wrappers.TimeLimit(env, most_steps) if most_steps else env
    return gymnasium.wrappers.FrameStackObservation(env, frame_stack)


class GroupedEnvs(Envs):
    """Any thread can step a group. Its observations are one array, it has no masks, and its steps are all valid."""

    def __init__(self, groups: Sequence[Envs]) -> None:
        ends = np.cumsum([group.num_envs for group in groups]).tolist()
        self._groups = [(slice(end - group.num_envs, end), group) for end, group in zip(ends, groups, strict=True)]
        self.num_envs, self.facts = ends[-1], groups[0].facts
        self.observation_space, self.action_space = groups[0].observation_space, groups[0].action_space

    def groups(self) -> list[tuple[slice, Envs]]:
        return self._groups

    def reset(self, seed: int) -> tuple[Any, None]:
        return np.concatenate([group.reset(seed + rows.start)[0] for rows, group in self._groups]), None

    def step(self, actions: Any) -> Step:
        steps = {rows.start: group.step(actions[rows]) for rows, group in self._groups}

        def arrays(name: str) -> np.ndarray:
            return np.concatenate([getattr(step, name) for step in steps.values()])

        def by_row(name: str) -> dict[int, Any]:
            return {first + row: item for first, step in steps.items() for row, item in getattr(step, name).items()}

        joined: dict[str, Any] = {name: by_row(name) for name in ("final_observations", "infos", "successes")}
        joined |= {
            name: arrays(name) for name in ("observations", "rewards", "terminated", "truncated", "episode_over")
        }
        return Step(masks=None, **joined)

    def close(self) -> None:
        for _, group in self._groups:
            group.close()
