"""The on-policy actor: one policy-gradient step on each batch, inside the trust region."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from acktr.config.specs import ActorSpec, KfacSpec
from acktr.kfac import KfacOptimizer, StepReport
from acktr.learning.examples import Examples
from acktr.learning.losses import Terms, heads_of, policy_terms, value_terms
from acktr.learning.optimizers import build_optimizer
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
        self.in_background = spec.in_background and is_on_host(self.network)

    def fit(self, examples: Examples, mask: np.ndarray | None, region: TrustRegion) -> ActorStep:
        spec, remaining = self.spec, self._progress.remaining
        entropy_coef = np.array(spec.entropy_coef * remaining**spec.entropy_decay, np.float32)
        report = self.optimizer.step(examples, entropy_coef, mask=mask)
        self.network.constrain()
        if isinstance(spec.optimizer, KfacSpec) and spec.kl_limit is not None:
            measured, share = region.enforce(spec.kl_limit * remaining**spec.optimizer.max_kl_decay, self._shorten)
        else:
            measured, share = region.measure(), 1.0
        if spec.target_kl is not None and self._progress.ease == 1:
            self._progress.adapt_rate(measured, spec.target_kl, spec.optimizer.learning_rate)
        return ActorStep(report, measured, share)

    def _shorten(self, share: float) -> None:
        assert isinstance(self.optimizer, KfacOptimizer)
        self.optimizer.shorten(share)
        self.network.constrain()

    def _objective(self, examples: Examples, entropy_coef: tf.Tensor) -> Terms:
        heads = heads_of(self.network, examples)
        terms = policy_terms(self.network, self._codec, heads.outputs, examples, entropy_coef)
        shared = self.spec.value_loss
        terms = terms if shared is None else terms.plus(value_terms(heads.values, examples, shared))
        return terms.penalized(self.network.penalties())
