"""The agent."""

import contextlib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import gymnasium
import keras
import numpy as np

from acktr.callbacks import Callback, PrintProgress
from acktr.compute.blas import single_threaded_blas
from acktr.compute.replicas import Replicas
from acktr.config.idle import warn_of_no_learning
from acktr.config.parsing import parse_count, parse_settings
from acktr.config.settings import Settings
from acktr.envs.base import Envs
from acktr.envs.sources import Source
from acktr.envs.supply import Supply
from acktr.errors import EnvError, InputError
from acktr.learning.building import build_learner
from acktr.learning.imitation import imitate
from acktr.learning.report import UpdateReport
from acktr.learning.warm_starts import AgentWeights, set_weights
from acktr.opening import Opening, for_new_agent, for_saved_agent
from acktr.policies.inspection import Inspection, encoded_actions, inspect
from acktr.policies.policy import Policy
from acktr.recording.directory import find_agent
from acktr.recording.schedule import scheduled
from acktr.runners.batch import Batch
from acktr.runners.runner import Runner
from acktr.saving import agent_file, recipes
from acktr.saving.memory_files import MemoryFiles


class ACKTR:
    """An actor-critic agent whose steps are K-FAC natural gradients inside a KL trust region.

    `env` is an id, an environment, a function that makes one, or a vector environment. For your own training
    loop, give only the spaces. `network` is a Keras model, or a function that makes one, to use as the trunk.
    Other keywords override the preset; they are the fields of `acktr.Settings`.
    """

    settings: Settings
    target_steps: int  # where the current or last `learn` call ends
    metadata: dict[str, Any]  # JSON of your own, saved with the agent
    fingerprints: set[tuple[int, int]]  # of the files that it was loaded from or has saved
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
        overrides, supply = parse_settings(settings), Supply(Source.of(env))
        spaces = None if observation_space is None or action_space is None else (observation_space, action_space)
        self._begin(supply)
        try:
            self._build(for_new_agent(supply, overrides, spaces, lambda own: self._open_envs(own, 0)), network)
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
        steps = parse_count("steps", steps, 0)
        self.target_steps = self.steps + steps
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
        if steps and self.steps >= self.target_steps and not self._learner.method.is_warm:
            warn_of_no_learning(self.settings)
        return self

    def update(self, batch: Batch) -> UpdateReport:
        """Learn from one batch. The schedules stay constant unless `total_steps` is set."""
        if self.steps >= self.settings.total_steps > 0:
            raise InputError(_past_the_plan(self.steps + batch.rewards.size, self.settings.total_steps))
        self._memory_files.read()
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

    def inspect(
        self,
        observations: Any,
        actions: Any = None,
        state: np.ndarray | None = None,
        episode_start: Any = None,
        *,
        action_mask: Any = None,
        episode_steps: Any = None,
    ) -> Inspection:
        """Return the values, the action distribution and the actions' log-probabilities, for what `predict` takes."""
        query = self.policy.query(observations, state, episode_start, action_mask)
        encoded = encoded_actions(self.policy.actions, actions, len(query.inputs[0]))
        clock = None if episode_steps is None else np.broadcast_to(episode_steps, len(query.inputs[0]))
        return inspect(self.policy, query, encoded, self._learner.method.values_of(query, encoded, clock))

    def imitate(self, observations: Any, actions: Any, *, action_mask: Any = None, steps: int = 1000) -> Self:
        """Clone demonstrated actions in `steps` K-FAC steps. Training afterwards eases in, while the critic learns."""
        steps, seed = parse_count("steps", steps, 1), self.settings.seed
        with single_threaded_blas():
            self._learner.change_networks(
                lambda policy: imitate(policy, observations, actions, action_mask, steps, seed)
            )
        self._learner.progress.ease = 0.0
        return self

    def make_env(self, render_mode: str | None = None) -> gymnasium.Env:
        """Return one new Gymnasium environment whose observations are those that `predict` takes."""
        return self.supply.source.make_one(self.settings, render_mode)

    @property
    def runner(self) -> Runner:
        """The runner on the agent's environments. They are opened if need be, with seeds not used before."""
        if self._runner is None:
            envs = self._open_envs(self.settings, self.steps)
            self.supply.check_spaces(envs, self.observation_space, self.action_space)
            self._runner = Runner(
                envs,
                self.policy,
                self._rngs["rollout"],
                learner=self._learner,
                steps=self.settings.rollout_steps,
                seed=self._env_seed(self.settings, self.steps),
                name=self.supply.source.name,
                unused_seed=self.supply.unused_seed,
                info_keys=self.settings.info_keys,
                noise_correlation=self.settings.noise_correlation,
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

    @property
    def memory_steps(self) -> int:
        """How many steps the replay memory holds. An on-policy agent has none."""
        self._memory_files.read()
        memory = self._learner.method.memory
        return 0 if memory is None else memory.steps

    def get_weights(self) -> list[np.ndarray]:
        return AgentWeights(self.policy)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Take the weights that `get_weights` returned, of this agent or one like it."""
        self._learner.change_networks(lambda policy: set_weights(policy, weights))

    def save(self, path: str | os.PathLike[str], *, keep_old_as: Path | None = None, memory: bool = False) -> None:
        """Write everything needed to act and to train on into one file, atomically.

        With `memory`, what is new in a replay memory goes into the folder `memory` beside it, which other agents
        may share. `keep_old_as` is a name under which the file that was at `path` stays.
        """
        path = Path(path)
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the name of a file, such as {path / 'my-agent.acktr'}.")
        if keep_old_as is not None and (keep_old_as := Path(keep_old_as)).resolve() == path.resolve():
            raise InputError(f"keep_old_as is {keep_old_as}, the very file that is saved. Give it another name.")
        saved = self.describe()
        with self._memory_files.saving(path, keep_old_as, memory) as arrays:
            agent_file.write(path, replace(saved, arrays={**saved.arrays, **arrays}), keep_old_as)
            self.fingerprints.add(saved.fingerprint)

    def describe(self) -> agent_file.SavedAgent:
        """Return what `save` writes."""
        env, env_arrays = recipes.describe_env(self.supply.source)
        network, network_arrays = recipes.describe_network(self.policy.custom_models, self._network_factory)
        return agent_file.SavedAgent(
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

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        env: Any = None,
        *,
        network: Any = None,
        allow_pickle: bool = False,
        restart: bool = False,
        **settings: Any,
    ) -> Self:
        """Open a saved agent, or a run directory's. No environment is made until one is needed.

        `env` replaces the saved environment, and keywords replace saved settings. A custom factory or network
        that was stored as a pickle runs code, and is used only with `allow_pickle`. `restart` begins a new plan
        at step 0 from the saved weights, with exploration restored.
        """
        path = find_agent(Path(path))
        saved, agent = agent_file.read(path), cls.__new__(cls)
        supply, opening = for_saved_agent(path, saved, env, parse_settings(settings), allow_pickle, restart)
        agent._begin(supply)
        # A network that is only data is the file's to answer for. A factory's errors are its own.
        is_data = network is None and "pickle/network" not in saved.arrays
        with agent_file.blaming(path) if is_data else contextlib.nullcontext():
            network = recipes.restore_network(saved.network, saved.arrays, allow_pickle) if network is None else network
            agent._build(opening, network)
        with agent_file.blaming(path):
            if restart:
                agent._learner.restart_from(saved.arrays, agent.settings.initial_log_std)
            else:
                agent._restore(path, saved)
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
        self._memory_files.read()
        with single_threaded_blas():
            hook.on_start(self)
            while self.steps < min(self.target_steps, total or math.inf) and not self._agreed_to_stop():
                batch = self.runner.collect(keep_forward_pass=True)
                hook.on_update(self, self._learner.update(batch, total or self.target_steps, overlap=True))
                self._learner.check_stepping()
            self._learner.check_stepping(at_end=True)
            hook.on_end(self)

    def _begin(self, supply: Supply) -> None:
        self.supply, self._replicas = supply, Replicas()
        self._runner, self._stopping = None, False
        self.target_steps = self._overshoot = 0
        self.metadata, self.fingerprints = {}, set()

    def _build(self, opening: Opening, network: Any) -> None:
        self.settings, (self.observation_space, self.action_space) = opening.settings, opening.spaces
        self._network_factory = None if isinstance(network, keras.Layer) else network
        self._learner = build_learner(opening.spaces, self.settings, network, self._replicas, asked=opening.asked)
        self._memory_files = MemoryFiles(self._learner.method.memory)
        self._rngs = {name: self._new_rng(self.settings, name, 0) for name in ("rollout", "predict")}

    def _restore(self, path: Path, saved: agent_file.SavedAgent) -> None:
        self._learner.set_state(saved.arrays)
        self._memory_files.expect(path, saved.arrays)
        self.fingerprints.add(saved.fingerprint)
        self.steps, self.episodes, self.metadata = saved.steps, saved.episodes, saved.metadata
        self._learner.progress.recent_returns = saved.recent_returns
        for name in self._rngs:
            # The file has the chief's generators. The other workers, and a new seed, start new ones.
            self._rngs[name] = self._new_rng(self.settings, name, self.steps)
            if self._replicas.worker == 0 and self.settings.seed == saved.settings.seed:
                self._rngs[name].bit_generator.state = saved.random_state[name]

    def _new_rng(self, settings: Settings, purpose: str, steps: int) -> np.random.Generator:
        return np.random.default_rng([settings.seed, self._replicas.worker, steps, *purpose.encode()])

    def _env_seed(self, settings: Settings, steps: int) -> int:
        return int(self._new_rng(settings, "environments", steps).integers(2**30))  # ALE adds i, and stops at 2³¹

    def _open_envs(self, settings: Settings, steps: int) -> Envs:
        return self.supply.open(settings, self._replicas.num_workers, self._env_seed(settings, steps))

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
