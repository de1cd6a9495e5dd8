"""The paper's critic for MuJoCo. It also sees the policy's outputs, σ, the episode's step ÷ 10, and a 1."""

from collections.abc import Sequence

import numpy as np

from acktr.config.specs import CriticSpec
from acktr.errors import InputError
from acktr.learning.critics.value import Critic
from acktr.policies.actions import ActionCodec
from acktr.policies.policy import Blueprint


class ClockedCritic(Critic):
    @staticmethod
    def blueprint(spec: CriticSpec, actions: ActionCodec) -> Blueprint:
        return Blueprint(spec.network, extra_features=actions.num_outputs + actions.num_reals + 2)

    def inputs(self, inputs: Sequence[np.ndarray], episode_steps: np.ndarray | None) -> list[np.ndarray]:
        if episode_steps is None:
            raise InputError("critic_extra_inputs needs episode_steps: each step's place in its episode.")
        snapshot, ones = self.policy.snapshot(), np.ones((len(inputs[0]), 1))
        outputs, clock = snapshot.act(inputs, None)[0].outputs, episode_steps.reshape(-1, 1) / 10
        return [np.concatenate([*inputs, outputs, ones * np.exp(snapshot.log_std), clock, ones], 1, dtype=np.float32)]
