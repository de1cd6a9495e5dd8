"""The usual critic: V(observation), fitted to the returns by squared error."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from acktr.config.specs import CriticSpec
from acktr.kfac import KfacOptimizer, StepReport
from acktr.learning.examples import Examples
from acktr.learning.losses import Terms, heads_of, value_terms
from acktr.learning.optimizers import build_optimizer, build_step_scale
from acktr.learning.progress import Progress
from acktr.policies.actions import ActionCodec
from acktr.policies.inference import is_on_host
from acktr.policies.policy import Blueprint, Policy


class Critic:
    """Another kind overrides `blueprint` for its network, `inputs` for what that sees, or `objective`."""

    @staticmethod
    def blueprint(spec: CriticSpec, actions: ActionCodec) -> Blueprint:
        return Blueprint(spec.network)

    def __init__(self, policy: Policy, spec: CriticSpec, progress: Progress) -> None:
        self.policy, self.network, self.spec = policy, policy.networks[1], spec
        self.optimizer = build_optimizer(self.objective, self.network.trainable_variables, spec.optimizer, progress)
        self.scale = build_step_scale(spec.optimizer, spec.steps)
        self.in_background = spec.in_background and is_on_host(self.network)

    def inputs(self, inputs: Sequence[np.ndarray], episode_steps: np.ndarray | None) -> list[np.ndarray]:
        """Return its network's inputs, given the actor's."""
        return list(inputs)

    def objective(self, examples: Examples) -> Terms:
        terms = value_terms(heads_of(self.network, examples).values, examples, self.spec.loss)
        kernels = [variable for variable in self.network.trainable_variables if len(variable.shape) > 1]
        l2 = [self.spec.l2 * sum(tf.nn.l2_loss(tf.cast(k, tf.float32)) for k in kernels)] if self.spec.l2 else []
        return terms.penalized(l2 + self.network.penalties())

    def fit(self, examples: Examples, mask: np.ndarray | None, steady: bool) -> list[StepReport]:
        if self.spec.steps > 1:
            examples = examples.map(tf.constant)  # once, instead of at each step
        reports: list[StepReport] = []

        def step() -> None:
            reports.append(self.optimizer.step(examples, mask=mask))
            self.network.constrain()

        def shorten(kept: float) -> None:
            assert isinstance(self.optimizer, KfacOptimizer)
            self.optimizer.shorten(kept)
            self.network.constrain()

        for _ in range(self.spec.steps):
            step()
            if self.scale and reports[-1].clip:
                self.scale.complete(1 / reports[-1].clip, steady, step, shorten)
        self.policy.sync_network(1)
        return reports
