"""The agent."""

import contextlib
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import gymnasium
import keras
import numpy as np

from acktr.callbacks import Callback, PrintProgress
from acktr.compute.blas import single_threaded_blas
from acktr.compute.replicas import Replicas
from acktr.config.files import resolve_settings
from acktr.config.idle import changed, warn_of_first_weights
from acktr.config.memory import check_memory
from acktr.config.parsing import parse_count, parse_settings
from acktr.config.settings import FIXED_SETTINGS, Settings
from acktr.envs.base import Envs
from acktr.envs.sources import Source
from acktr.envs.supply import Supply
from acktr.errors import EnvError, InputError
from acktr.learning.building import build_learner
from acktr.learning.report import UpdateReport
from acktr.policies.observations import ObservationCodec
from acktr.policies.policy import Policy
from acktr.recording.directory import find_agent
from acktr.recording.schedule import scheduled
from acktr.runners.batch import Batch
from acktr.runners.runner import Runner
from acktr.saving import agent_file, recipes


class ACKTR:
    """An actor-critic agent whose steps are K-FAC natural gradients inside a KL trust region.

    `env` is an id, an environment, a function that makes one, or a vector environment. For your own training
    loop, give only the spaces. `network` is a Keras model, or a function that makes one, to use as the trunk.
    Other keywords override the preset; they are the fields of `acktr.Settings`.
    """

    settings: Settings
    target_steps: int  # where the current or last `learn` call ends
    metadata: dict[str, Any]  # JSON of your own, saved with the agent
    _runner: Runner | None
    _overshoot: int
    _stopping: bool

    def __init__(
        self,
        env: Any = None,
        *,
        observation_space: gymnasium.Space | None = None,
        action_space: gymnasium.Space | None = None,
        network: Any = None,
        **settings: Any,
    ) -> None:
        if (env is None) != (observation_space is not None) or (env is None) != (action_space is not None):
            raise InputError("Give an environment, or else both observation_space= and action_space=.")
        overrides = parse_settings(settings)
        self._begin(Source.of(env))
        preset = self.supply.default_preset(overrides)
        self.settings = self.supply.new_settings(preset, overrides)
        stack = self.settings.frame_stack  # before any environment allocates one
        check_memory(self.settings, stack, 84 * 84 * stack * (preset in ("atari", "pixels")))
        try:
            if observation_space is None or action_space is None:
                envs = self._open_envs(0)
                observation_space, action_space = envs.observation_space, envs.action_space
                if (seen := self.supply.preset_once_open(preset, envs)) != preset:
                    preset, self.settings = seen, self.supply.new_settings(seen, overrides)
            # The two presets open environments alike, so this choice could wait for the observations.
            layout = self.settings.image_layout
            if preset == "control" and ObservationCodec(observation_space, False, False, layout).has_large_image:
                self.settings = self.supply.new_settings("pixels", overrides)
            asked = changed(overrides, resolve_settings(self.settings.preset, {}))
            self._build(observation_space, action_space, network, asked)
        except BaseException:
            self._close_envs()
            raise

    def learn(
        self,
        steps: int,
        *,
        callbacks: Callback | Iterable[Callback] = (),
        verbose: bool = False,
        out: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Train for `steps` more steps, rounded up to a whole batch. It can be called again to carry on.

        `out` is a run directory to write, as `acktr train` does.
        """
        self.target_steps = self.steps + parse_count("steps", steps, 0)
        # Each call is rounded up to a whole batch, so calls that add up to `total_steps` may aim a little past it.
        total = self.settings.total_steps
        if total and (self.steps >= total or self.target_steps > total + self._overshoot):
            raise InputError(_past_the_plan(self.target_steps, total))
        hooks = [callbacks] if isinstance(callbacks, Callback) or not isinstance(callbacks, Iterable) else [*callbacks]
        if not all(isinstance(hook, Callback) for hook in hooks):
            raise InputError("Each callback must be an instance of acktr.callbacks.Callback.")
        hooks += [PrintProgress()] * verbose
        source = self.supply.source
        env_id = source.env_id if source.given is None and not source.raw else None
        is_chief = self._replicas.worker == 0
        try:
            with scheduled(self, hooks, out, env_id=env_id, env_name=source.name, is_chief=is_chief) as hook:
                self._train(hook)
        except EnvError:
            self._close_envs()
            raise
        finally:
            self._stopping = False
            self._overshoot += max(self.steps - self.target_steps, 0)
            self._learner.wait()
        return self

    def update(self, batch: Batch) -> UpdateReport:
        """Learn from one batch. The schedules stay constant unless `total_steps` is set."""
        if self.steps >= self.settings.total_steps > 0:
            raise InputError(_past_the_plan(self.steps + batch.rewards.size, self.settings.total_steps))
        return self._learner.update(batch, self.settings.total_steps)

    def stop(self) -> None:
        """Have `learn` return after the current update. A callback, a signal handler or another thread may call it."""
        self._stopping = True

    def predict(
        self,
        observation: Any,
        state: np.ndarray | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        *,
        action_mask: Any = None,
    ) -> tuple[Any, np.ndarray | None]:
        """Return the action for one raw observation, or the actions for a batch, and the recurrent state.

        Pass the state back with the next observation. It is cleared where `episode_start` is true.
        """
        rng = None if deterministic else self._rngs["predict"]
        return self.policy.decide(observation, state, episode_start, action_mask, rng)

    def make_env(self, render_mode: str | None = None) -> gymnasium.Env:
        """Return one new Gymnasium environment whose observations are those that `predict` takes."""
        return self.supply.source.make_one(self.settings, render_mode)

    @property
    def runner(self) -> Runner:
        """The runner on the agent's environments. They are opened if need be, with seeds not used before."""
        if self._runner is None:
            envs = self._open_envs(self.steps)
            self.supply.check_spaces(envs, self.observation_space, self.action_space)
            self._runner = Runner(
                envs,
                self.policy,
                self._rngs["rollout"],
                learner=self._learner,
                steps=self.settings.rollout_steps,
                seed=self._env_seed(self.steps),
                name=self.supply.source.name,
                unused_seed=self.supply.unused_seed,
                info_keys=self.settings.info_keys,
            )
        return self._runner

    @property
    def steps(self) -> int:
        """The steps of all workers' environments, since the agent was made."""
        return self._learner.progress.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._learner.progress.steps = steps

    @property
    def episodes(self) -> int:
        return self._learner.progress.episodes

    @episodes.setter
    def episodes(self, episodes: int) -> None:
        self._learner.progress.episodes = episodes

    @property
    def policy(self) -> Policy:
        return self._learner.policy

    @property
    def optimizers(self) -> Mapping[str, Any]:
        """The optimisers by name: "shared", or "actor" and "critic"."""
        return self._learner.optimizers

    @property
    def recent_return(self) -> float:
        """The mean return of the last 100 training episodes, or NaN before the first."""
        return self._learner.progress.recent_return

    def get_weights(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self.policy.variables]

    def save(self, path: str | os.PathLike[str], *, keep_old_as: Path | None = None) -> None:
        """Write everything needed to act and to train on into one file, atomically."""
        env, env_arrays = recipes.describe_env(self.supply.source)
        network, network_arrays = recipes.describe_network(self.policy.custom_models, self._network_factory)
        saved = agent_file.SavedAgent(
            settings=self.settings,
            observation_space=self.observation_space,
            action_space=self.action_space,
            env=env,
            network=network,
            steps=self.steps,
            episodes=self.episodes,
            recent_returns=self._learner.progress.recent_returns,
            random_state={name: rng.bit_generator.state for name, rng in self._rngs.items()},
            metadata=self.metadata,
            arrays=self._learner.get_state() | env_arrays | network_arrays,
        )
        agent_file.write(Path(path), saved, keep_old_as)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        env: Any = None,
        *,
        network: Any = None,
        allow_pickle: bool = False,
        **settings: Any,
    ) -> Self:
        """Open a saved agent, or a run directory's. No environment is made until one is needed.

        `env` replaces the saved environment, and keywords replace saved settings. A custom factory or network
        that was stored as a pickle runs code, and is used only with `allow_pickle`.
        """
        path = find_agent(Path(path))
        saved, overrides, agent = agent_file.read(path), parse_settings(settings), cls.__new__(cls)
        asked = changed(overrides, saved.settings)
        for name in asked.intersection([*FIXED_SETTINGS, *(("frame_stack", "pixels") if env is None else ())]):
            raise InputError(
                f"{name} is {getattr(saved.settings, name)!r} in this agent, and its weights depend on that."
            )
        warn_of_first_weights(asked)
        if env is None:
            with agent_file.blaming(path):
                agent._begin(recipes.restore_env(saved.env, saved.arrays, allow_pickle))
            agent.settings = replace(saved.settings, **overrides)
        else:
            agent._begin(Source.of(env))
            agent.settings = agent.supply.moved_settings(vars(saved.settings), overrides, env == saved.env["id"])
        # A network that is only data is the file's to answer for. A factory's errors are its own.
        is_data = network is None and "pickle/network" not in saved.arrays
        with agent_file.blaming(path) if is_data else contextlib.nullcontext():
            network = recipes.restore_network(saved.network, saved.arrays, allow_pickle) if network is None else network
            agent._build(saved.observation_space, saved.action_space, network, asked)
        with agent_file.blaming(path):
            agent._restore(saved)
        if env is not None:
            agent.runner  # noqa: B018  (opens the environments, so that one that does not fit is refused now)
        return agent

    def close(self) -> None:
        """Close the environments that the agent made, and stop its threads. It can still predict and be saved."""
        self._close_envs()
        self._learner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _train(self, hook: Callback) -> None:
        total = self.settings.total_steps
        with single_threaded_blas():
            hook.on_start(self)
            while self.steps < min(self.target_steps, total or math.inf) and not self._agreed_to_stop():
                batch = self.runner.collect(keep_forward_pass=True)
                hook.on_update(self, self._learner.update(batch, total or self.target_steps, overlap=True))
                self._learner.check_stepping()
            self._learner.check_stepping(at_end=True)
            hook.on_end(self)

    def _begin(self, source: Source) -> None:
        self.supply, self._replicas = Supply(source), Replicas()
        self._runner, self._stopping = None, False
        self.target_steps = self._overshoot = 0
        self.metadata = {}

    def _build(
        self, observation_space: gymnasium.Space, action_space: gymnasium.Space, network: Any, asked: set[str]
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self._network_factory = None if isinstance(network, keras.Layer) else network
        self._learner = build_learner(
            (observation_space, action_space), self.settings, network, self._replicas, asked=asked
        )
        self._rngs = {name: self._new_rng(name, 0) for name in ("rollout", "predict")}

    def _restore(self, saved: agent_file.SavedAgent) -> None:
        self._learner.set_state(saved.arrays)
        self.steps, self.episodes, self.metadata = saved.steps, saved.episodes, saved.metadata
        self._learner.progress.recent_returns = saved.recent_returns
        for name in self._rngs:
            # The file has the chief's generators. The other workers, and a new seed, start new ones.
            self._rngs[name] = self._new_rng(name, self.steps)
            if self._replicas.worker == 0 and self.settings.seed == saved.settings.seed:
                self._rngs[name].bit_generator.state = saved.random_state[name]

    def _new_rng(self, purpose: str, steps: int) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, self._replicas.worker, steps, *purpose.encode()])

    def _env_seed(self, steps: int) -> int:
        return int(self._new_rng("environments", steps).integers(2**30))  # ALE adds i, and takes nothing from 2³¹ up

    def _open_envs(self, steps: int) -> Envs:
        return self.supply.open(self.settings, self._replicas.num_workers, self._env_seed(steps))

    def _close_envs(self) -> None:
        self._runner = None
        self.supply.close()

    def _agreed_to_stop(self) -> bool:
        return bool(self._replicas.total_over_workers([np.array(float(self._stopping))])[0])


def _past_the_plan(wanted: int, total: int) -> str:
    return (
        f"Training to step {wanted:,} goes past total_steps ({total:,}), where the schedules reach zero. "
        "Raise total_steps; ACKTR.load takes it too."
    )
