"""From settings and spaces to a learner."""

import math
from collections.abc import Collection
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Box

from acktr.compute.replicas import Replicas
from acktr.config.idle import warn_of_idle, warn_of_warm_up
from acktr.config.memory import check_memory
from acktr.config.resolving import resolve
from acktr.config.settings import Settings
from acktr.config.specs import ReplayPlan, Task
from acktr.envs.spaces import leaf_spaces, options_and_start
from acktr.learning.learner import Learner
from acktr.learning.on_policy import OnPolicy
from acktr.learning.progress import Progress
from acktr.learning.replay.method import Replay
from acktr.policies.actions import ActionCodec
from acktr.policies.observations import ObservationCodec
from acktr.policies.trunks import LARGE_IMAGE


def build_learner(
    spaces: tuple[Space, Space], settings: Settings, network: Any, replicas: Replicas, *, asked: Collection[str]
) -> Learner:
    """`spaces` are the observations' and the actions'. `asked` names the settings that the user chose."""
    s = settings
    # The codecs have arrays as large as the spaces, so the memory is checked before they are made.
    bare = ObservationCodec(spaces[0], False, False, s.image_layout)
    raw_bytes = sum(math.prod(part.space.shape) * part.space.dtype.itemsize for part in bare.parts)
    check_memory(s, bare.features, bare.pixels, _outputs(spaces[1]), raw_bytes)
    observations = ObservationCodec(spaces[0], s.normalize_observations, s.center_pixels, s.image_layout)
    actions = ActionCodec(spaces[1], s.widest_bounds)
    task = _task(observations, actions, network is not None, replicas.strategy is not None)
    plan, progress = resolve(s, task), Progress()
    warn_of_idle(plan.idle.intersection(asked), s, task)
    if isinstance(plan, ReplayPlan):
        warn_of_warm_up(plan.source.warmup_steps, s)
        return Learner(Replay(observations, actions, network, plan, progress), progress, replicas, s.info_keys)
    return Learner(OnPolicy(observations, actions, network, plan, progress, replicas), progress, replicas, s.info_keys)


def _outputs(space: Space) -> int:
    """Return `ActionCodec.num_outputs`."""
    choices = [(leaf, options_and_start(leaf)) for leaf in leaf_spaces(space, "action space")]
    return sum(math.prod(leaf.shape) if choice is None else int(choice[0].sum()) for leaf, choice in choices)


def _task(observations: ObservationCodec, actions: ActionCodec, custom_network: bool, distributed: bool) -> Task:
    boxes = [part for part in observations.parts if isinstance(part.space, Box)]
    return Task(
        features=observations.features,
        images=bool(observations.images),
        large_images=any(min(part.shape[:2]) >= LARGE_IMAGE for part in observations.images),
        eight_bit_images=any(part.is_pixels for part in boxes),
        standardizable=any(not part.is_pixels and part.space.dtype != bool for part in boxes),
        stacked_axes=any(len(part.space.shape) > 2 for part in boxes),
        reals=bool(actions.num_reals),
        bounded_reals=not actions.options and bool(actions.bounded.all()),
        custom_network=custom_network,
        distributed=distributed,
    )
