"""The actor for replay. It climbs the critic's value plus a bonus for entropy, whose weight adapts."""

import math

import tensorflow as tf

from acktr import kfac
from acktr.config.specs import ReplayPlan
from acktr.learning.losses import Terms
from acktr.learning.optimizers import build_optimizer
from acktr.learning.progress import Progress
from acktr.learning.replay.critic import Minibatch, QCritic
from acktr.policies import squashed
from acktr.policies.likelihood import LOG_ROOT_TWO_PI
from acktr.policies.policy import Policy

FIRST_TEMPERATURE = 0.01
_TEMPERATURE_RATE = 0.005  # the change of its logarithm at each step, for each nat that an action's entropy is off
_TEMPERATURES = (1e-7, 1e3)


class SoftActor:
    def __init__(self, policy: Policy, critic: QCritic, plan: ReplayPlan, progress: Progress) -> None:
        self.network, self._critic, self._plan, self._progress = policy.networks[0], critic, plan, progress
        self._size = policy.actions.num_reals
        variables = self.network.trainable_variables
        self.optimizer = build_optimizer(self._objective, variables, plan.actor.optimizer, progress, is_actor=True)
        self.temperature = FIRST_TEMPERATURE

    def step(self, batch: Minibatch, temperature: tf.Tensor) -> kfac.StepReport:
        report = self.optimizer.step(batch.inputs, batch.noise, temperature)
        self.network.constrain()
        if not report.skipped:
            self._adapt(float(report.aux["entropy"]) / self._size)
        return report

    def _adapt(self, entropy: float) -> None:
        """Aim at the entropy of a normal whose σ falls linearly over the plan."""
        first, last = self._plan.target_stds
        wanted = math.log(last + (first - last) * self._progress.remaining) + LOG_ROOT_TWO_PI + 0.5
        change = math.exp(_TEMPERATURE_RATE * self._progress.ease * min(max(wanted - entropy, -1), 1))
        self.temperature = min(max(self.temperature * change, _TEMPERATURES[0]), _TEMPERATURES[1])

    def _objective(self, inputs: list[tf.Tensor], noise: tf.Tensor, temperature: tf.Tensor) -> Terms:
        """mean(temperature × log π(a) − Q(a)) for a from π. The squash changes no KL, so the Fisher is a normal's."""
        mean, log_std = squashed.mean_and_log_std(self.network.step(inputs, None)[0].outputs, tf.sigmoid)
        actions, log_probs = squashed.draw(mean, log_std, noise)
        entropy = -tf.reduce_mean(log_probs)
        loss = -tf.reduce_mean(self._critic.value(inputs, actions, self._plan.caution)) - temperature * entropy
        terms = Terms(loss, [kfac.Normal(mean, tf.exp(log_std))], {"entropy": entropy})
        return terms.penalized(self.network.penalties())
