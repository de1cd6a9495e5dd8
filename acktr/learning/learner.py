"""One update: from a batch of experience to a step of each network."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.compute.replicas import Replicas
from acktr.compute.state import prefixed, section
from acktr.config.settings import Settings
from acktr.envs.masks import find_mask, flat_mask
from acktr.envs.normalization import RewardScaler, batch_moments
from acktr.envs.spaces import first_not_finite
from acktr.errors import InputError
from acktr.learning.optimizers import Progress, build_optimizer
from acktr.learning.shaping import as_sequences, padded_to_common_size
from acktr.learning.trust_region import TrustRegion
from acktr.policies.policy import Policy
from acktr.runners.batch import Batch, Episode, Estimates
from acktr.runners.replay import estimate
from acktr.runners.returns import explained_variance, generalized_advantages


@dataclass(frozen=True, kw_only=True)
class UpdateReport:
    """What one update did. The losses are those before it."""

    steps: int  # of the environments, since the agent was made
    episodes: tuple[Episode, ...]  # that ended in this batch
    policy_loss: float
    value_loss: float
    entropy: float
    predicted_kl: float  # of a steady step like this one; a shared trunk's includes the value
    measured_kl: float  # between the policy before and after, on part of the batch
    clip_factor: float  # below 1 if the trust region shortened the actor's step
    learning_rate: float
    explained_variance: float
    skipped_steps: int  # so far, because something was not finite
    wait_seconds: float  # for eigendecompositions


class Learner:
    def __init__(self, policy: Policy, settings: Settings, replicas: Replicas) -> None:
        self._policy, self._settings, self._replicas = policy, settings, replicas
        self._progress = Progress()
        self._optimizers = {
            n.name: build_optimizer(n, policy.actions, settings, self._progress) for n in policy.networks
        }
        self._rewards = RewardScaler(settings.gamma)
        # A strategy's exchanges must come in one order on every worker, and so from one thread.
        self._may_overlap = settings.async_critic and replicas.strategy is None and policy.acts_without_critic

    @property
    def optimizers(self) -> Mapping[str, Any]:
        self._policy.wait_for_critic()
        return self._optimizers

    def update(self, batch: Batch, steps_before: int, remaining: float, *, overlap: bool = False) -> UpdateReport:
        """With `overlap`, the critic's steps may still be under way when this returns."""
        policy, settings, total = self._policy, self._settings, self._replicas.total_over_workers
        policy.wait_for_critic()
        valid = batch.counted.ravel()
        arrays = self._checked(batch, batch.observations, "observations")
        next_arrays = None if batch.estimates else self._checked(batch, batch.next_observations, "next_observations")
        data = self._checked_actions(batch)
        if policy.has_extra_inputs and batch.episode_steps is None:
            raise InputError("critic_extra_inputs needs episode_steps in the batch: each step's place in its episode.")

        # The policy must see the batch as it did when acting, so the normalisers learn afterwards, unless they are new.
        new_normalizers = any(not moments.count for moments in policy.observations.normalizers.values())
        if new_normalizers:
            policy.observe(arrays, valid, total)
        known = None if new_normalizers or batch.estimates is None else batch.estimates.forward_pass
        inputs = known.inputs if known else policy.observations.encode(arrays)
        estimates = batch.estimates or estimate(policy, batch, inputs, policy.observations.encode(next_arrays or []))
        advantages, returns = self._targets(batch, estimates)
        count, mean, variance = batch_moments(advantages[valid], total)
        if settings.normalize_advantages:
            advantages = (advantages - mean) / (np.sqrt(variance) + 1e-8)
        weights = valid * (valid.size * self._replicas.num_workers / max(count, 1))
        numbers = {"advantages": advantages, "returns": returns, "weights": weights}
        data |= {"inputs": inputs, **{name: array.astype(np.float32) for name, array in numbers.items()}}
        if policy.has_extra_inputs:
            data["critic_inputs"] = policy.critic_inputs(inputs, batch.episode_steps)

        self._progress.remaining = remaining
        policy.uses_masks |= "masks" in data
        region = TrustRegion(policy, data, estimates.states, total, known.outputs if known else None)
        limit = settings.kl_limit * settings.max_kl * remaining**settings.max_kl_decay
        # New normalisers have changed the critic's values, so its loss is known only once it steps.
        defer_critic = overlap and self._may_overlap and not new_normalizers
        with region.enforced(limit if settings.optimizer == "kfac" else 0):
            inputs_by_network, mask = self._network_inputs(batch, data, estimates, known.maps if known else None)
            critic_inputs = inputs_by_network.pop("critic") if defer_critic else None
            reports = [self._step_network(name, own, mask) for name, own in inputs_by_network.items()]
        self._progress.adapt(region.measured_kl, settings)
        if not new_normalizers:
            policy.observe(arrays, valid, total)

        actor, values = reports[0][0], estimates.values.ravel()
        value_loss = np.mean(weights * (values - returns) ** 2) if defer_critic else reports[-1][0].aux["value_loss"]
        fresh = 1 - settings.momentum if settings.optimizer == "kfac" else 1
        report = UpdateReport(
            steps=steps_before + int(count),
            episodes=self._all_episodes(batch.episodes),
            policy_loss=float(actor.aux["policy_loss"]),
            value_loss=float(value_loss),
            entropy=float(actor.aux["entropy"]),
            predicted_kl=actor.kl * (region.share / fresh) ** 2,
            measured_kl=region.measured_kl,
            clip_factor=actor.clip * region.share,
            learning_rate=actor.learning_rate / fresh,
            explained_variance=explained_variance(values[valid], returns[valid]),
            skipped_steps=sum(optimizer.skipped_steps for optimizer in self.optimizers.values()),
            wait_seconds=sum(report.wait_seconds for steps in reports for report in steps),
        )
        if defer_critic:
            policy.change_critic_in_background(functools.partial(self._step_network, "critic", critic_inputs, mask))
        return report

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the weights, the normalisers and the optimisers' states."""
        state = prefixed("weights", {str(index): v.numpy() for index, v in enumerate(self._policy.variables)})
        for prefix, owner in self._stateful().items():
            state |= prefixed(prefix, owner.get_state())
        scalars = {"uses_masks": self._policy.uses_masks, "rate_factor": self._progress.rate_factor}
        return state | {"running_returns": self._rewards.returns, **{k: np.array(v) for k, v in scalars.items()}}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        weights, variables = section("weights", state), self._policy.variables
        saved, own = [weights[str(i)].shape for i in range(len(weights))], [tuple(v.shape) for v in variables]
        if saved != own:
            raise InputError(f"The saved weights have the shapes {saved}, but this network has {own}.")
        for index, variable in enumerate(variables):
            variable.assign(weights[str(index)])
        for prefix, owner in self._stateful().items():
            owner.set_state(section(prefix, state))
        self._rewards.returns = state["running_returns"]
        self._policy.uses_masks = bool(state["uses_masks"])
        self._progress.rate_factor = float(state.get("rate_factor", 1.0))
        self._policy.scaling.sync()
        self._policy.sync()

    def close(self) -> None:
        self._policy.close()
        for optimizer in self._optimizers.values():
            optimizer.close()

    def _stateful(self) -> dict[str, Any]:
        normalizers = {f"observations/{name}": m for name, m in self._policy.observations.normalizers.items()}
        optimizers = {f"optimizer/{name}": optimizer for name, optimizer in self.optimizers.items()}
        return {**normalizers, "returns": self._rewards.moments, **optimizers}

    def _checked(self, batch: Batch, observations: Any, name: str) -> list[np.ndarray]:
        arrays, leading = self._policy.observations.split(observations)
        if leading != batch.rewards.shape:
            raise InputError(f"{name} starts with the axes {leading}, but rewards has shape {batch.rewards.shape}.")
        _check_finite(name, arrays, batch)
        return arrays

    def _checked_actions(self, batch: Batch) -> dict[str, Any]:
        codec, size = self._policy.actions, batch.rewards.size
        if not batch.counted.any() and self._replicas.num_workers == 1 and batch.estimates is None:
            raise InputError("No step of the batch is valid.")
        data: dict[str, Any] = {"actions": codec.encode(batch.actions, size)}
        _check_finite("rewards", [batch.rewards.ravel()], batch)
        _check_finite("actions", [data["actions"]["reals"]], batch)
        masks = find_mask(batch.observations, {}) if batch.action_masks is None else flat_mask(batch.action_masks)
        if masks is not None:
            masks = masks | ~batch.counted[..., None] if masks.shape[:-1] == batch.rewards.shape else masks
            data["masks"] = np.array(codec.check_masks(masks, size))
        return data

    def _targets(self, batch: Batch, estimates: Estimates) -> tuple[np.ndarray, np.ndarray]:
        """Return the advantages and the critic's targets, flattened."""
        settings, valid = self._settings, batch.counted
        rewards = (np.sign(batch.rewards) if settings.clip_rewards else batch.rewards) * valid
        if settings.normalize_rewards:
            rewards = self._rewards.scale(rewards, batch.ended, valid, self._replicas.total_over_workers)
        cut = batch.truncated.copy()
        cut[:-1] |= ~valid[1:]
        arrays = rewards, estimates.values, estimates.next_values, batch.terminated, cut
        gae = functools.partial(generalized_advantages, *arrays, gamma=settings.gamma)
        advantages = valid * gae(gae_lambda=settings.gae_lambda)
        errors = valid * gae(gae_lambda=1) if settings.critic_target == "discounted" else advantages
        return advantages.ravel(), (errors + estimates.values).ravel()

    def _network_inputs(
        self, batch: Batch, data: dict[str, Any], estimates: Estimates, maps: Any
    ) -> tuple[dict[str, Any], np.ndarray | None]:
        """Return what each network's objective takes, and the mask. `maps` are the actor's feature maps, if known."""
        policy, state = self._policy, None
        if estimates.states is not None:
            data = {**data, "starts": np.concatenate([np.zeros_like(batch.ended[:1]), batch.ended[:-1]]).ravel()}
            data = as_sequences(data, batch.rewards.shape, self._settings.sequence_length)
            state = estimates.states[:: data["starts"].shape[1]].reshape(-1, policy.state_size)
        usual = state is None and batch.rewards.size == self._settings.batch_size
        if state is None and not usual:
            data = padded_to_common_size(data)
        mask = None if usual and batch.valid is None else data["weights"]
        entropy_coef = self._settings.entropy_coef * self._progress.remaining**self._settings.entropy_decay
        data, by_network = {**data, "entropy_coef": np.array(entropy_coef, np.float32)}, {}
        critic_inputs = data.pop("critic_inputs", data["inputs"])
        for network, own_state in zip(policy.networks, policy.split_state(state), strict=True):
            unused = {"critic": ("actions", "advantages", "masks"), "actor": ("returns",)}.get(network.name, ())
            own = {**data, "state": own_state}
            own |= {"inputs": critic_inputs} if network.name == "critic" else {"maps": maps if usual else None}
            by_network[network.name] = {k: array for k, array in own.items() if array is not None and k not in unused}
        return by_network, mask

    def _step_network(self, name: str, inputs: Any, mask: np.ndarray | None) -> list[Any]:
        """Return the report of each of its steps."""
        count = self._settings.critic_steps if name == "critic" else 1
        if count > 1 and self._may_overlap:
            inputs = tf.nest.map_structure(tf.constant, inputs)  # once, instead of at each step
        return [self._optimizers[name].step(inputs, mask=mask) for _ in range(count)]

    def _all_episodes(self, episodes: tuple[Episode, ...]) -> tuple[Episode, ...]:
        if self._replicas.num_workers == 1:
            return episodes
        rows = self._replicas.gather_rows(np.array(episodes, np.float64).reshape(-1, 2))
        return tuple(Episode(total, int(length)) for total, length in rows.tolist())


def _check_finite(name: str, arrays: list[np.ndarray], batch: Batch) -> None:
    if (where := first_not_finite(arrays)) is not None:
        step, env = divmod(where[0], batch.rewards.shape[1])
        raise InputError(f"{name} holds NaN or an infinity at step {step} of environment {env}. Nothing was changed.")
