"""The on-policy actor: one policy-gradient step on each batch, inside the trust region."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from acktr.config.specs import ActorSpec, KfacSpec
from acktr.kfac import KfacOptimizer, StepReport
from acktr.learning.examples import Examples
from acktr.learning.losses import Terms, heads_of, policy_terms, value_terms
from acktr.learning.optimizers import build_optimizer, build_step_scale
from acktr.learning.progress import Progress
from acktr.learning.trust_region import TrustRegion
from acktr.policies.inference import is_on_host
from acktr.policies.policy import Policy


class ActorStep(NamedTuple):
    report: StepReport
    measured_kl: float
    share: float  # of the step that the trust region kept


class Actor:
    """With a shared trunk, its network has the value head, and its step fits that too."""

    def __init__(self, policy: Policy, spec: ActorSpec, progress: Progress) -> None:
        self.network, self.spec, self._codec, self._progress = policy.networks[0], spec, policy.actions, progress
        variables, adaptive = self.network.trainable_variables, spec.target_kl is not None
        self.optimizer = build_optimizer(
            self._objective, variables, spec.optimizer, progress, is_actor=True, adaptive=adaptive
        )
        self.scale = build_step_scale(spec.optimizer)
        self.in_background = spec.in_background and is_on_host(self.network)

    def fit(
        self,
        examples: Examples,
        mask: np.ndarray | None,
        region: TrustRegion,
        unit: float,
        steady: bool,
        value_weight: float,
    ) -> ActorStep:
        """Take the steps that the batch is worth, and return the first."""
        spec, remaining = self.spec, self._progress.remaining
        weights = [spec.entropy_coef * remaining**spec.entropy_decay, value_weight if self.scale else 1.0]
        arguments = [np.array(weight, np.float32) for weight in weights]
        report, measured, share = self._step(examples, arguments, mask, region)
        if spec.target_kl is not None and self._progress.ease == 1:
            self._progress.adapt_rate(measured, spec.target_kl, spec.optimizer.learning_rate)

        def step_again() -> None:
            region.move_on()
            self._step(examples._replace(maps=None), arguments, mask, region)  # the maps are of the weights before

        def shorten(kept: float) -> None:
            self._shorten(kept)
            region.measure()

        worth = (
            self.scale.complete(unit / report.clip, steady, step_again, shorten) if self.scale and report.clip else 1
        )
        return ActorStep(report, region.measured if worth < 1 else measured, share * min(worth, 1))

    def _step(
        self, examples: Examples, weights: list[np.ndarray], mask: np.ndarray | None, region: TrustRegion
    ) -> ActorStep:
        spec, report = self.spec, self.optimizer.step(examples, *weights, mask=mask)
        self.network.constrain()
        if isinstance(spec.optimizer, KfacSpec) and spec.kl_limit is not None:
            limit = spec.kl_limit * self._progress.remaining**spec.optimizer.max_kl_decay
            return ActorStep(report, *region.enforce(limit, self._shorten))
        return ActorStep(report, region.measure(), 1.0)

    def _shorten(self, share: float) -> None:
        assert isinstance(self.optimizer, KfacOptimizer)
        self.optimizer.shorten(share)
        self.network.constrain()

    def _objective(self, examples: Examples, entropy_coef: tf.Tensor, value_weight: tf.Tensor) -> Terms:
        heads = heads_of(self.network, examples)
        terms = policy_terms(self.network, self._codec, heads.outputs, examples, entropy_coef)
        if self.spec.value_loss is not None:
            value = value_terms(heads.values, examples, self.spec.value_loss)
            terms = terms.plus(value._replace(loss=value_weight * value.loss))
        return terms.penalized(self.network.penalties())
