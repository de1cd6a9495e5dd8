"""Gymnasium's vector environments under each autoreset mode, and EnvPool's."""

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from acktr.compute.chatter import without_chatter
from acktr.compute.cores import usable_cores
from acktr.envs.base import Envs, Step
from acktr.envs.masks import MASK_KEY, find_mask, flat_mask
from acktr.envs.spaces import map_leaves


def is_envpool(env: Any) -> bool:
    return any(kind.__module__.startswith("envpool") for kind in type(env).__mro__)


class VectorEnvs(Envs):
    """The vector environment is closed with this one only if it is `owned`."""

    def __init__(self, env: Any, *, owned: bool) -> None:
        self._env, self._owned, self._is_pool = env, owned, is_envpool(env)
        self.num_envs = env.num_envs
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        inner = env if self._is_pool else env.unwrapped
        # The attribute comes first, because `metadata` can be shared between instances and overwritten.
        mode = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(mode)
        self._mask_method = getattr(env, "action_masks", None)
        call = getattr(inner, "call", None)
        if self._mask_method is None and call and all(call("has_wrapper_attr", "action_masks")):
            self._mask_method = lambda: [flat_mask(mask) for mask in call("action_masks")]

    def reset(self, seed: int) -> tuple[Any, np.ndarray | None]:
        observations, info = (
            self._env.reset() if self._is_pool else self._env.reset(seed=seed)
        )  # a pool is seeded when made
        self._resetting = np.zeros(self.num_envs, bool)
        return observations, self._masks(observations, info)

    def step(self, actions: Any) -> Step:
        observations, rewards, terminated, truncated, info = self._env.step(actions)
        terminated = np.array(terminated, bool)
        done = terminated | np.asarray(truncated, bool)
        truncated = done & ~terminated
        finals = {int(i): self._final(observations, info, i) for i in truncated.nonzero()[0]}
        valid = None
        if self._mode is AutoresetMode.NEXT_STEP:
            valid, self._resetting = ~self._resetting, done
        masks = self._masks(observations, info)
        if self._mode is AutoresetMode.DISABLED and done.any():
            observations, info = self._env.reset(options={"reset_mask": done.copy()})
            fresh = self._masks(observations, info)
            if masks is not None:
                masks = np.where(done[:, None], True if fresh is None else fresh, masks)
        return Step(observations, masks, np.array(rewards, float), terminated, truncated, finals, done, valid)

    def close(self) -> None:
        if self._owned:
            self._env.close()

    def _final(self, observations: Any, info: dict[str, Any], index: int) -> Any:
        if self._mode is AutoresetMode.SAME_STEP:
            return map_leaves(np.array, self.observation_space, info["final_obs"][index])
        return map_leaves(lambda leaf: np.array(leaf[index]), self.observation_space, observations)

    def _masks(self, observations: Any, info: dict[str, Any]) -> np.ndarray | None:
        given = info.get(MASK_KEY)
        if isinstance(given, np.ndarray) and given.dtype == object:  # each environment gave a list or a tuple
            width = next(len(flat_mask(mask)) for mask in given if mask is not None)
            info = {**info, MASK_KEY: [np.ones(width) if mask is None else flat_mask(mask) for mask in given]}
        masks = find_mask(observations, info, self._mask_method)
        if masks is not None:
            # An action that will be ignored, or for which no mask came, may be anything.
            masks[self._resetting | ~info.get(f"_{MASK_KEY}", np.True_)] = True
        return masks


def open_envpool(env_id: str, count: int, seed: int) -> VectorEnvs:
    import envpool

    with without_chatter():
        pool = envpool.make_gymnasium(env_id, num_envs=count, num_threads=min(count, len(usable_cores())), seed=seed)
    envs = VectorEnvs(pool, owned=True)
    # As in Gymnasium's own version of the task, on which the agent is evaluated.
    box = envs.action_space
    assert isinstance(box, spaces.Box)
    envs.action_space = spaces.Box(box.low.astype(np.float32), box.high.astype(np.float32))
    return envs
