"""The agent."""

import math
import os
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import gymnasium
import keras
import numpy as np

import acktr
from acktr.callbacks import Callback, PrintProgress
from acktr.compute.blas import single_threaded_blas
from acktr.compute.replicas import Replicas
from acktr.config.files import resolve_settings
from acktr.config.memory import check_memory
from acktr.config.parsing import parse_count, parse_settings
from acktr.config.settings import Settings, family_of_preset
from acktr.envs.base import Envs
from acktr.envs.sources import Source
from acktr.envs.spaces import build_space, describe_space, interchangeable
from acktr.errors import CheckpointError, EnvError, InputError
from acktr.learning.learner import Learner, UpdateReport
from acktr.policies.observations import ObservationCodec
from acktr.policies.policy import Policy
from acktr.runners.batch import Batch
from acktr.runners.runner import Runner
from acktr.saving import recipes
from acktr.saving.archive import read_archive, write_archive

_RECENT_EPISODES = 100
# What a saved agent's weights and state depend on.
_FIXED_SETTINGS = (
    "preset",
    "center_pixels",
    "conv_filters",
    "hidden_sizes",
    "activation",
    "shared_trunk",
    "lstm_size",
    "optimizer",
    "normalize_observations",
    "channel_factorization",
    "critic_optimizer",
    "critic_hidden_sizes",
    "critic_activation",
    "critic_extra_inputs",
)


class ACKTR:
    """An actor-critic agent whose steps are K-FAC natural gradients inside a KL trust region.

    `env` is an id, an environment, a function that makes one, or a vector environment. For your own training
    loop, give only the spaces. `network` is a Keras model, or a function that makes one, to use as the trunk.
    Other keywords override the preset; they are the fields of `acktr.Settings`.
    """

    settings: Settings
    steps: int  # of all workers' environments, since the agent was made
    episodes: int
    target_steps: int  # where the current or last `learn` call ends
    metadata: dict[str, Any]  # JSON of your own, saved with the agent
    _envs: Envs | None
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
        preset = "pixels" if overrides.get("pixels") and self._source.family != "atari" else self._source.family
        self.settings = self._resolve(preset, overrides)
        check_memory(self.settings, pixels=84 * 84 * self.settings.frame_stack * (preset in ("atari", "pixels")))
        try:
            if observation_space is None or action_space is None:
                envs = self._envs = self._open_envs()
                observation_space, action_space = envs.observation_space, envs.action_space
            # The two presets open environments alike, so this choice could wait for the observations.
            if preset == "control" and ObservationCodec(observation_space, False).has_large_image:
                self.settings = self._resolve("pixels", overrides)
            self._build(observation_space, action_space, network)
        except BaseException:
            self._close_envs()
            raise

    def learn(self, steps: int, *, callbacks: Callback | Iterable[Callback] = (), verbose: bool = False) -> Self:
        """Train for `steps` more steps, rounded up to a whole batch. It can be called again to carry on."""
        self.target_steps = self.steps + parse_count("steps", steps, 0)
        # Each call is rounded up to a whole batch, so calls that add up to `total_steps` may aim a little past it.
        total = self.settings.total_steps
        if total and (self.steps >= total or self.target_steps > total + self._overshoot):
            raise InputError(_past_the_plan(self.target_steps, total))
        hooks = [callbacks] if isinstance(callbacks, Callback) or not isinstance(callbacks, Iterable) else [*callbacks]
        if not all(isinstance(hook, Callback) for hook in hooks):
            raise InputError("Each callback must be an instance of acktr.callbacks.Callback.")
        hooks += [PrintProgress()] * verbose
        try:
            with single_threaded_blas():
                for hook in hooks:
                    hook.on_start(self)
                while self.steps < min(self.target_steps, total or math.inf) and not self._agreed_to_stop():
                    planned = total or self.target_steps
                    report = self._update(self.runner.collect(keep_forward_pass=True), planned, overlap=True)
                    for hook in hooks:
                        hook.on_update(self, report)
                for hook in hooks:
                    hook.on_end(self)
        except EnvError:
            self._close_envs()
            raise
        finally:
            self._stopping = False
            self._overshoot += max(self.steps - self.target_steps, 0)
            self.policy.wait_for_critic()
        return self

    def update(self, batch: Batch) -> UpdateReport:
        """Learn from one batch. The schedules stay constant unless `total_steps` is set."""
        if self.steps >= self.settings.total_steps > 0:
            raise InputError(_past_the_plan(self.steps + batch.rewards.size, self.settings.total_steps))
        return self._update(batch, self.settings.total_steps)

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
        return self._source.make_one(self.settings, render_mode)

    @property
    def runner(self) -> Runner:
        """The runner on the agent's environments. They are opened if need be, with seeds not used before."""
        if self._runner is None:
            envs = self._envs = self._envs or self._open_envs()
            self._check_spaces(envs)
            steps, rng = self.settings.rollout_steps, self._rngs["rollout"]
            self._runner = Runner(envs, self.policy, rng, steps=steps, seed=self._env_seed(), name=self._source.name)
        return self._runner

    @property
    def optimizers(self) -> Mapping[str, Any]:
        """The optimisers by name: "shared", or "actor" and "critic"."""
        return self._learner.optimizers

    @property
    def recent_return(self) -> float:
        """The mean return of the last 100 training episodes, or NaN before the first."""
        return sum(self._recent) / len(self._recent) if self._recent else math.nan

    def get_weights(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self.policy.variables]

    def save(self, path: str | os.PathLike[str], *, keep_old_as: Path | None = None) -> None:
        """Write everything needed to act and to train on into one file, atomically."""
        env, env_arrays = recipes.describe_env(self._source)
        network, network_arrays = recipes.describe_network(self.policy.custom_models, self._network_factory)
        header = {
            "written_by": acktr.__version__,
            "settings": asdict(self.settings),
            "observation_space": describe_space(self.observation_space),
            "action_space": describe_space(self.action_space),
            "env": env,
            "network": network,
            "steps": self.steps,
            "episodes": self.episodes,
            "recent_returns": list(self._recent),
            "random_state": {name: rng.bit_generator.state for name, rng in self._rngs.items()},
            "metadata": self.metadata,
        }
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_archive(Path(path), header, self._learner.get_state() | env_arrays | network_arrays, keep_old_as)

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
        """Open a saved agent. No environment is made until one is needed.

        `env` replaces the saved environment, and keywords replace saved settings. A custom factory or network
        that was stored as a pickle runs code, and is used only with `allow_pickle`.
        """
        header, arrays = read_archive(Path(path))
        overrides = parse_settings(settings)
        agent = cls.__new__(cls)
        try:
            saved = asdict(Settings()) | parse_settings(header["settings"])  # an older file lacks the newer settings
            for name in _FIXED_SETTINGS:
                if overrides.get(name, saved[name]) != saved[name]:
                    raise InputError(f"{name} is {saved[name]!r} in this agent, and its weights depend on that.")
            if env is None:
                agent._begin(recipes.restore_env(header["env"], arrays, allow_pickle))
                agent.settings = Settings(**{**saved, **overrides})
            else:
                agent._begin(Source.of(env))
                fresh: dict[str, Any] = {"backend": "auto"} | ({} if env == header["env"]["id"] else {"env_kwargs": {}})
                fresh |= {"workers": 0} if agent._source.given is not None else {}
                agent.settings = agent._fitted(Settings(**{**saved, **fresh, **overrides}), overrides)
            network = recipes.restore_network(header["network"], arrays, allow_pickle) if network is None else network
            agent._build(build_space(header["observation_space"]), build_space(header["action_space"]), network)
            agent._restore(header, arrays)
        except InputError:
            raise
        except (KeyError, IndexError, TypeError, ValueError, AssertionError) as error:
            raise CheckpointError(f"{path} is damaged: {error!r}.") from error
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

    def _begin(self, source: Source) -> None:
        self._source, self._replicas = source, Replicas()
        self._envs = self._runner = None
        self._recent: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self._stopping = False
        self.steps = self.episodes = self.target_steps = self._overshoot = 0
        self.metadata = {}

    def _resolve(self, preset: str, overrides: dict[str, Any]) -> Settings:
        settings = resolve_settings(preset, overrides)
        is_game = self._source.family == "atari" and self._source.given is None
        if "frame_stack" not in overrides and not is_game:
            own = 1 if family_of_preset(settings.preset) == "atari" else settings.frame_stack
            settings = replace(settings, frame_stack=3 if settings.pixels else own)
        if settings.frame_stack > 1 and isinstance(self._source.given, gymnasium.vector.VectorEnv):
            raise InputError(
                "frame_stack does not apply to a vector environment. Stack the frames yourself, and set it to 1."
            )
        return self._fitted(settings, overrides)

    def _fitted(self, settings: Settings, overrides: Mapping[str, Any]) -> Settings:
        """Return the settings with the source's backend and number of environments, and the batch's size kept."""
        count = self._source.fixed_count
        if count is not None:
            if overrides.get("num_envs", count) != count:
                raise InputError(
                    f"num_envs is {settings.num_envs}, but {count} were given. Pass a factory to make more."
                )
            length = overrides.get("rollout_steps", max(1, settings.batch_size // count))
            settings = replace(settings, num_envs=count, rollout_steps=length)
        return replace(settings, backend=self._source.choose_backend(settings))

    def _build(self, observation_space: gymnasium.Space, action_space: gymnasium.Space, network: Any) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self._network_factory = None if isinstance(network, keras.Layer) else network
        self.policy = Policy(observation_space, action_space, self.settings, network)
        self._learner = Learner(self.policy, self.settings, self._replicas)
        self._rngs = {name: self._new_rng(name) for name in ("rollout", "predict")}

    def _restore(self, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        self._learner.set_state(arrays)
        self.steps, self.episodes, self.metadata = (
            int(header["steps"]),
            int(header["episodes"]),
            dict(header["metadata"]),
        )
        self._recent.extend(map(float, header["recent_returns"]))
        for name in self._rngs:
            # The file has the chief's generators. The other workers, and a new seed, start new ones.
            self._rngs[name] = self._new_rng(name)
            if self._replicas.worker == 0 and self.settings.seed == header["settings"]["seed"]:
                self._rngs[name].bit_generator.state = header["random_state"][name]

    def _new_rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, self._replicas.worker, self.steps, *purpose.encode()])

    def _env_seed(self) -> int:
        return int(self._new_rng("environments").integers(2**30))  # ALE adds i, and takes nothing from 2³¹ up

    def _open_envs(self) -> Envs:
        count, workers = self._source.fixed_count, self._replicas.num_workers
        if count is None and self.settings.num_envs % workers:
            raise InputError(f"num_envs is {self.settings.num_envs}, which {workers} workers cannot share equally.")
        self._source.choose_backend(self.settings)  # a saved agent may name one that this machine lacks
        return self._source.open(self.settings, count or self.settings.num_envs // workers, self._env_seed())

    def _check_spaces(self, envs: Envs) -> None:
        pairs = [(envs.observation_space, self.observation_space, False), (envs.action_space, self.action_space, True)]
        for theirs, ours, with_bounds in pairs:
            if not interchangeable(theirs, ours, with_bounds):
                self._close_envs()
                raise InputError(f"{self._source.name} has the space {theirs}, but this agent was built for {ours}.")

    def _close_envs(self) -> None:
        envs, self._envs, self._runner = self._envs, None, None
        if envs is not None:
            envs.close()

    def _update(self, batch: Batch, planned_steps: int, *, overlap: bool = False) -> UpdateReport:
        remaining = 1 - self.steps / planned_steps if planned_steps else 1.0
        report = self._learner.update(batch, self.steps, remaining, overlap=overlap)
        self.steps = report.steps
        self.episodes += len(report.episodes)
        self._recent.extend(episode.total_reward for episode in report.episodes)
        return report

    def _agreed_to_stop(self) -> bool:
        return bool(self._replicas.total_over_workers([np.array(float(self._stopping))])[0])


def _past_the_plan(wanted: int, total: int) -> str:
    return (
        f"Training to step {wanted:,} goes past total_steps ({total:,}), where the schedules reach zero. "
        "Raise total_steps; ACKTR.load takes it too."
    )
