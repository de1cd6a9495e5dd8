"""An agent's environments: where they come from, the settings that fit them, and those that are open for training."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np

from acktr.config.files import resolve_settings
from acktr.config.settings import Settings, family_of_preset
from acktr.envs.base import Envs
from acktr.envs.pixels import prepare_offscreen_rendering
from acktr.envs.sources import Source
from acktr.envs.spaces import interchangeable
from acktr.errors import InputError


class Supply:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._envs: Envs | None = None
        self._count = 0  # that they were opened with
        self._seeds: set[tuple[str, int]] = set()

    def default_preset(self, overrides: Mapping[str, Any]) -> str:
        if overrides.get("pixels"):
            prepare_offscreen_rendering()  # before the id's module is imported
        return "pixels" if overrides.get("pixels") and self.source.family != "atari" else self.source.family

    def preset_once_open(self, preset: str, envs: Envs) -> str:
        """Return the default preset again, now that a factory's environments, or another package's, can be seen."""
        unprocessed = self.source.raw and envs.facts.family == "atari"
        return envs.facts.family if preset == "control" and not unprocessed else preset

    def new_settings(self, preset: str, overrides: Mapping[str, Any]) -> Settings:
        """Return a new agent's settings."""
        settings, source = resolve_settings(preset, overrides), self.source
        is_game = source.family == "atari" and source.given is None
        if "frame_stack" not in overrides and not is_game:
            own = 1 if family_of_preset(settings.preset) == "atari" else settings.frame_stack
            settings = replace(settings, frame_stack=3 if settings.pixels else own)
        if settings.frame_stack > 1 and isinstance(source.given, gymnasium.vector.VectorEnv):
            raise InputError(
                "frame_stack does not apply to a vector environment. Stack the frames yourself, and set it to 1."
            )
        return self._fitted(settings, overrides)

    def moved_settings(self, saved: Mapping[str, Any], overrides: Mapping[str, Any], same_id: bool) -> Settings:
        """Return the settings of a saved agent that is given these environments in place of its own."""
        fresh: dict[str, Any] = {"backend": "auto"} | ({} if same_id else {"env_kwargs": {}})
        fresh |= {"workers": 0} if self.source.given is not None else {}
        return self._fitted(Settings(**{**saved, **fresh, **overrides}), overrides)

    def open(self, settings: Settings, workers: int, seed: int) -> Envs:
        """Return this worker's share of the training environments. They stay open until `close`."""
        count = self.source.fixed_count
        if count is None and settings.num_envs % workers:
            raise InputError(f"num_envs is {settings.num_envs}, which {workers} workers cannot share equally.")
        count = count or settings.num_envs // workers
        if self._envs is None or count != self._count:
            self.close()
            self.source.choose_backend(settings)  # a saved agent may name one that this machine lacks
            self._envs, self._count = self.source.open(settings, count, self.unused_seed(seed, "open")), count
        return self._envs

    def unused_seed(self, seed: int, purpose: str = "reset") -> int:
        """Return the seed, or one that follows from it if it has been used, so that no episode is played again."""
        while (purpose, seed) in self._seeds:
            seed = int(np.random.default_rng([seed, len(self._seeds)]).integers(2**30))
        self._seeds.add((purpose, seed))
        return seed

    def make_other(
        self, env: Any, settings: Settings, observation_space: gymnasium.Space, render_mode: str | None = None
    ) -> Any:
        """Return an environment from another id or factory, with the agent's wrappers."""
        other = replace(Source.of(env), statistics=self.source.latest_statistics())
        shape = observation_space.shape or ()
        if other.family == "atari" and shape[1:] == (84, 84):  # the agent's own environments may have stacked them
            settings = replace(settings, frame_stack=shape[0])
        return other.make_one(settings, render_mode)

    def check_spaces(self, envs: Envs, observation_space: gymnasium.Space, action_space: gymnasium.Space) -> None:
        pairs = [(envs.observation_space, observation_space, False), (envs.action_space, action_space, True)]
        for theirs, ours, with_bounds in pairs:
            if not interchangeable(theirs, ours, with_bounds):
                self.close()
                raise InputError(f"{self.source.name} has the space {theirs}, but this agent was built for {ours}.")

    def close(self) -> None:
        envs, self._envs = self._envs, None
        if envs is not None:
            envs.close()

    def _fitted(self, settings: Settings, overrides: Mapping[str, Any]) -> Settings:
        """Return the settings with the source's backend and number of environments, and the batch's size kept."""
        count = self.source.fixed_count
        if count is not None:
            if overrides.get("num_envs", count) != count:
                raise InputError(
                    f"num_envs is {settings.num_envs}, but {count} were given. Pass a factory to make more."
                )
            length = overrides.get("rollout_steps", max(1, settings.batch_size // count))
            settings = replace(settings, num_envs=count, rollout_steps=length)
        return replace(settings, backend=self.source.choose_backend(settings))
