"""What each part of an agent is told: only what applies to it, with no sentinels. `resolving.py` makes these."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Task:
    """What the spaces and the user's own network decide."""

    features: int = 1  # of an observation, apart from its images
    images: bool = False
    large_images: bool = False  # that get the three convolutions of `conv_filters`
    eight_bit_images: bool = False
    standardizable: bool = True  # whether some part of an observation is real numbers
    stacked_axes: bool = False  # whether some part has three axes or more
    reals: bool = False  # whether an action has continuous parts
    bounded_reals: bool = False  # whether it has nothing else, and all lie within bounds
    custom_network: bool = False
    distributed: bool = False


@dataclass(frozen=True, kw_only=True)
class TrunkSpec:
    conv_filters: tuple[int, ...]
    hidden_sizes: tuple[int, ...]
    activation: str | None
    normalize_layers: bool


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """It has the heads whose gains are given."""

    name: str
    trunk: TrunkSpec | None  # None for the user's own
    joining: TrunkSpec | None = None  # the layers that join the user's features with what else the network takes
    initializer: str
    lstm_size: int
    policy_gain: float | None = None
    value_gain: float | None = None
    value_spread: bool = False  # whether the value head also predicts how far off it will be
    initial_log_std: float | None = None


@dataclass(frozen=True, kw_only=True)
class ColdSpec:
    steps: int = 0
    learning_rate: float = 0.0
    max_norm: float | None = None


@dataclass(frozen=True, kw_only=True)
class KfacSpec:
    """The rate and the KL are those of a steady step, once momentum has built up."""

    learning_rate: float
    learning_rate_decay: float
    least_remaining: float = 0.0  # the schedules fall as if this share of the plan were left at its end
    max_kl: float
    max_kl_decay: float
    momentum: float
    unbiased: bool = False  # whether a step is in proportion to its gradient, where batches differ
    damping: float
    stats_decay: float
    stats_period: int  # steps between statistics
    refresh_period: int  # statistics between decompositions
    least_refresh_period: int  # even at the start
    cold: ColdSpec
    options: Mapping[str, object]  # keywords that go to the optimiser as they are


@dataclass(frozen=True, kw_only=True)
class FirstOrderSpec:
    kind: str  # "rmsprop" or "adam"
    learning_rate: float
    learning_rate_decay: float
    least_remaining: float = 0.0  # the schedules fall as if this share of the plan were left at its end
    max_norm: float | None
    options: Mapping[str, object]


@dataclass(frozen=True, kw_only=True)
class ValueLossSpec:
    coefficient: float
    fisher: float


@dataclass(frozen=True, kw_only=True)
class ActorSpec:
    network: NetworkSpec
    optimizer: KfacSpec | FirstOrderSpec
    entropy_coef: float
    entropy_decay: float
    value_loss: ValueLossSpec | None  # if its network has the value head too
    kl_limit: float | None  # the largest measured KL, before it decays
    target_kl: float | None
    in_background: bool  # and the critic's steps with it


@dataclass(frozen=True, kw_only=True)
class CriticSpec:
    kind: str  # a key of `learning.critics.KINDS`
    network: NetworkSpec
    optimizer: KfacSpec | FirstOrderSpec
    loss: ValueLossSpec
    l2: float
    steps: int
    in_background: bool


@dataclass(frozen=True, kw_only=True)
class ReturnsSpec:
    gamma: float
    clip_rewards: bool
    normalize_rewards: bool


@dataclass(frozen=True, kw_only=True)
class RolloutSpec:
    """How a rollout becomes examples."""

    batch_size: int
    gae_lambda: float
    critic_lambda: float
    normalize_advantages: bool
    sequence_length: int | None  # for an LSTM


@dataclass(frozen=True, kw_only=True)
class Plan:
    spaces: Mapping[str, object]  # the settings by which they are read and explored
    seed: int
    actor: ActorSpec
    critic: CriticSpec | None  # None if the actor's network has the value head
    returns: ReturnsSpec
    source: RolloutSpec
    idle: frozenset[str] = field(default=frozenset(), compare=False)  # the settings that had no say in it


@dataclass(frozen=True, kw_only=True)
class MemorySpec:
    """How a memory becomes examples."""

    capacity: int
    batch_size: int  # of the steps that arrive together
    warmup_steps: int
    head_start: int  # steps that a new critic takes before the actor's first
    steps_per_update: float
    usual_steps: int  # of the critic, that are taken together
    examples: int  # in each step
    return_steps: int
    recency: float


@dataclass(frozen=True, kw_only=True)
class SoftActorSpec:
    network: NetworkSpec
    optimizer: KfacSpec | FirstOrderSpec


@dataclass(frozen=True, kw_only=True)
class QCriticSpec:
    networks: tuple[NetworkSpec, ...]
    optimizer: KfacSpec | FirstOrderSpec


@dataclass(frozen=True, kw_only=True)
class ReplayPlan:
    spaces: Mapping[str, object]
    seed: int
    actor: SoftActorSpec
    critic: QCriticSpec
    returns: ReturnsSpec
    source: MemorySpec
    actor_period: int
    target_rate: float
    caution: float  # in what the actor climbs
    target_caution: float
    pessimism: float
    target_stds: tuple[float, float]  # at the start and at the end
    in_background: bool
    idle: frozenset[str] = field(default=frozenset(), compare=False)
