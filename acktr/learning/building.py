"""From settings and spaces to a learner."""

from typing import Any

from gymnasium import Space

from acktr.compute.replicas import Replicas
from acktr.config.memory import check_memory
from acktr.config.resolving import resolve
from acktr.config.settings import Settings
from acktr.config.specs import Task
from acktr.learning.learner import Learner
from acktr.learning.on_policy import OnPolicy
from acktr.learning.progress import Progress
from acktr.policies.actions import ActionCodec
from acktr.policies.observations import ObservationCodec
from acktr.policies.trunks import LARGE_IMAGE


def build_learner(
    observation_space: Space, action_space: Space, settings: Settings, network: Any, replicas: Replicas
) -> Learner:
    observations = ObservationCodec(observation_space, settings.normalize_observations, settings.center_pixels)
    actions = ActionCodec(action_space)
    check_memory(settings, observations.features, observations.pixels, actions.num_outputs)
    task = Task(
        features=observations.features,
        images=bool(observations.images),
        large_images=any(min(part.shape[:2]) >= LARGE_IMAGE for part in observations.images),
        reals=bool(actions.num_reals),
        custom_network=network is not None,
        distributed=replicas.strategy is not None,
    )
    progress = Progress()
    method = OnPolicy(observations, actions, network, resolve(settings, task), progress, replicas)
    return Learner(method, progress, replicas)
