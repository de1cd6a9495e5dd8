"""Every setting of an agent. Each preset overrides some of the defaults here."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from acktr.errors import InputError, check_choice

PRESETS = (
    *("control", "mujoco", "atari", "pixels", "replay"),
    *("paper-mujoco", "paper-atari", "a2c-mujoco", "a2c-atari", "adam-replay"),
)
_ACTIVATIONS = ("tanh", "relu", "elu")
_SHORTEST_ROLLOUT, _SMALLEST_BATCH = 8, 64
_SHORTEST_PLAN = 10_000  # fewer steps are taken for a piece of a longer run


class Pace(NamedTuple):
    warmup_steps: int
    steps_per_update: float


_LONG_BUDGET, _LONG_PACE = 1_000_000, Pace(10_000, 16.0)


def _setting(
    default: Any,
    group: str,
    text: str,
    *,
    low: float | None = None,
    above: float | None = None,
    high: float | None = None,
    below: float | None = None,
    choices: tuple[str, ...] = (),
) -> Any:
    limits = {"at least": low, "above": above, "at most": high, "below": below}
    metadata = {"group": group, "help": text, "choices": choices, "limits": limits}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is a keyword of `ACKTR`, a flag of `acktr train` and a key of a config file.

    The group "saved", and the layout "shorter_end", have no flags. They keep what an agent was made with.
    """

    preset: str = _setting("control", "run", "the starting values; the environment picks it", choices=PRESETS)
    seed: int = _setting(0, "run", "seeds the weights, the environments and all sampling", low=0, below=2**63)
    total_steps: int = _setting(
        0, "run", "the training budget that schedules run over; 0 for the steps asked for", low=0
    )
    checkpoint_seconds: float = _setting(120.0, "run", "time between a run's checkpoints", low=0)
    eval_every: int = _setting(0, "run", "steps between evaluations; 0 for none", low=0)
    eval_episodes: int = _setting(10, "run", "episodes of each evaluation", low=1)
    keep_every: int = _setting(0, "run", "steps between the checkpoints that a run keeps; 0 for none", low=0)
    info_keys: tuple[str, ...] = _setting((), "run", "numbers to log from each episode's last info")

    num_envs: int = _setting(16, "environment", "environments stepped side by side", low=1)
    env_kwargs: dict[str, Any] = _setting({}, "environment", "keywords for gymnasium.make, as KEY=VALUE")
    wrappers: tuple[str, ...] = _setting((), "environment", "Gymnasium wrappers, as Name or module:Name(key=value)")
    backend: str = _setting(
        "auto", "environment", "what steps the environments", choices=("auto", "gymnasium", "envpool", "ale")
    )
    workers: int = _setting(0, "environment", "processes for slow environments; 0 for none", low=0)
    env_timeout: float = _setting(300.0, "environment", "seconds after which a step counts as hung", above=0)
    pixels: bool = _setting(False, "environment", "observe rendered 84×84 grey frames instead of the state")
    tracking_camera: bool = _setting(True, "spaces", "with pixels, MuJoCo's camera follows the robot")
    frame_stack: int = _setting(1, "environment", "observations stacked into one", low=1)
    action_repeat: int = _setting(1, "environment", "times that a step takes its action; the rewards add up", low=1)

    normalize_observations: bool = _setting(True, "spaces", "standardise observations that are not 8-bit pixels")
    center_pixels: bool = _setting(False, "spaces", "subtract the running mean image from 8-bit images, and rescale")
    image_layout: str = _setting(
        "auto",
        "spaces",
        "where an image's channels are; auto takes two equal axes for the picture",
        choices=("auto", "channels_first", "channels_last", "shorter_end"),
    )
    critic_keys: tuple[str, ...] = _setting((), "spaces", "keys of a Dict observation that the actor never sees")
    widest_bounds: float = _setting(1e30, "saved", "actions with a larger half-range count as unbounded", above=0)

    rollout_steps: int = _setting(32, "returns", "steps of each environment in one batch", low=1)
    fewest_updates: int = _setting(
        0, "returns", "shorten the rollouts of a budget that has fewer updates, unless rollout_steps is given", low=0
    )
    gamma: float = _setting(0.99, "returns", "the discount factor", low=0, high=1)
    horizon_ramp: int = _setting(
        0, "returns", "gradient steps of the critic in which γ rises to gamma; 0 if you give gamma", low=0
    )
    horizon_growth: float = _setting(2.0, "returns", "the factor by which 1 / (1 − γ) grows over horizon_ramp", low=1)
    gae_lambda: float = _setting(0.98, "returns", "λ of the advantage estimate; 1 for n-step returns", low=0, high=1)
    normalize_rewards: bool = _setting(True, "returns", "divide rewards by the discounted return's deviation")
    clip_rewards: bool = _setting(False, "returns", "train on the sign of each reward")
    normalize_advantages: bool = _setting(True, "returns", "standardise each batch's advantages")

    conv_filters: tuple[int, ...] = _setting(
        (32, 64, 32), "network", "of the three convolutions on an image of 36 pixels a side or more", low=1
    )
    hidden_sizes: tuple[int, ...] = _setting((64, 64), "network", "widths of the dense layers", low=1)
    activation: str = _setting("tanh", "network", "of the dense layers", choices=_ACTIVATIONS)
    normalize_layers: bool = _setting(False, "network", "scale each dense layer's outputs to a mean square of 1")
    initializer: str = _setting(
        "orthogonal", "network", "of dense layers; columns draws each unit's alone", choices=("orthogonal", "columns")
    )
    policy_gain: float = _setting(0.01, "network", "the scale of the policy head's first weights", above=0)
    value_gain: float = _setting(0.01, "network", "the same for the value head", above=0)
    shared_trunk: bool = _setting(False, "network", "one network and one optimiser for actor and critic")
    lstm_size: int = _setting(0, "network", "units of an LSTM after the trunk; 0 for none", low=0)
    sequence_length: int = _setting(16, "network", "the most steps that an LSTM is unrolled for", low=1)
    initial_log_std: float = _setting(0.0, "network", "of continuous actions, whose bounds count as ±1")
    noise_correlation: float = _setting(
        0.0, "network", "between the noise on a continuous action and the next, in training", low=0, below=1
    )

    optimizer: str = _setting("kfac", "step", "rmsprop makes the agent A2C", choices=("kfac", "rmsprop", "adam"))
    learning_rate: float = _setting(1.0, "step", "the longest step, once momentum has built up", above=0)
    max_kl: float = _setting(0.005, "step", "the trust region: a step's largest predicted KL divergence", above=0)
    learning_rate_decay: float = _setting(
        1.0, "step", "the rate falls as (share of the budget left) to this power", low=0
    )
    max_kl_decay: float = _setting(1.0, "step", "the same for max_kl; 0 keeps it constant", low=0)
    kl_limit: float = _setting(
        2.0, "step", "shorten a step whose measured KL is over this multiple of max_kl; 0 for never", low=0
    )
    target_kl: float = _setting(
        0.0, "step", "adapt the rate to keep the measured KL within a factor of 2 of this; 0 for never", low=0
    )
    unbiased_steps: bool = _setting(
        False, "step", "count rare, large rewards in full: a batch gets a step in proportion to its gradient"
    )
    async_actor: bool = _setting(False, "step", "update the actor during the next rollout, which uses the older policy")
    momentum: float = _setting(0.0, "step", "of the K-FAC steps", low=0, below=1)
    damping: float = _setting(0.03, "step", "added to the curvature's eigenvalues", above=0)
    entropy_coef: float = _setting(0.05, "step", "weight of the entropy bonus", low=0)
    entropy_decay: float = _setting(10.0, "step", "the power with which that falls, as for the rate", low=0)
    value_coef: float = _setting(0.5, "step", "weight of the value's mean squared error", above=0)
    value_fisher: float = _setting(1.0, "step", "the value's curvature, as a multiple of a unit normal's", above=0)
    rmsprop_learning_rate: float = _setting(7e-4, "step", "the rate when the optimizer is rmsprop", above=0)
    adam_learning_rate: float = _setting(1e-3, "step", "the rate when the optimizer is adam", above=0)
    max_grad_norm: float = _setting(0.5, "step", "the gradient's largest norm in RMSProp and cold steps", above=0)

    critic_steps: int = _setting(2, "separate critic", "its gradient steps on each batch", low=1)
    async_critic: bool = _setting(
        False, "separate critic", "take its gradient steps, and with replay the actor's, during the next rollout"
    )
    critic_learning_rate: float = _setting(0.3, "separate critic", "its learning_rate", above=0)
    critic_max_kl: float = _setting(0.003, "separate critic", "its max_kl", above=0)
    critic_damping: float = _setting(0.1, "separate critic", "its damping", above=0)
    critic_optimizer: str = _setting(
        "same", "separate critic", "rmsprop leaves K-FAC to the actor alone", choices=("same", "rmsprop")
    )
    critic_target: str = _setting(
        "lambda", "separate critic", "the returns that it fits: GAE's, or plain ones", choices=("lambda", "discounted")
    )
    critic_hidden_sizes: tuple[int, ...] = _setting((), "separate critic", "its hidden_sizes, if others", low=1)
    critic_activation: str = _setting("same", "separate critic", "its activation", choices=("same", *_ACTIVATIONS))
    critic_normalize_layers: bool = _setting(False, "separate critic", "normalize_layers for it alone")
    critic_extra_inputs: bool = _setting(
        False, "separate critic", "show it the policy's outputs and the episode's step"
    )
    critic_l2: float = _setting(0.0, "separate critic", "weight of ½‖kernel‖² in its loss", low=0)
    critic_stats_period: int = _setting(
        0, "separate critic", "gradient steps between its statistics; 0 for once a batch", low=0
    )
    critic_stats_decay: float = _setting(0.0, "separate critic", "its stats_decay; 0 for the same", low=0, high=1)
    critic_cold_steps: int = _setting(
        0, "separate critic", "unclipped SGD steps at its own rate, in place of cold_steps", low=0
    )

    replay: bool = _setting(False, "replay", "learn from a replay buffer; start from the replay preset")
    memory_size: int = _setting(1_000_000, "replay", "the observations that the replay buffer holds", low=2)
    warmup_steps: int = _setting(5000, "replay", "steps in the buffer before learning begins; 0 by the budget", low=0)
    head_start: bool = _setting(False, "replay", "a new critic first takes the warm-up's gradient steps alone")
    steps_per_update: float = _setting(16.0, "replay", "steps for each critic's gradient step; 0 by the budget", low=0)
    replay_examples: int = _setting(256, "replay", "the minibatch size of a gradient step", low=1)
    actor_period: int = _setting(2, "replay", "gradient steps of the critic for each of the actor", low=1)
    return_steps: int = _setting(2, "replay", "n of the n-step returns in the critic's targets", low=1, high=1000)
    target_rate: float = _setting(0.08, "replay", "τ: how fast the target network follows the critic", above=0, high=1)
    recency: float = _setting(1.0, "replay", "a sample's age is a uniform share of the buffer to this power", low=1)
    critic_atoms: int = _setting(0, "replay", "of the critic's categorical head; 0 for a mean and σ", low=0, high=255)
    dynamics_coef: float = _setting(0.0, "replay", "the weight of the critic's loss on what an action leads to", low=0)
    curiosity: float = _setting(0.0, "replay", "the first weight of a bonus where two critics disagree on that", low=0)
    caution: float = _setting(0.0, "replay", "take this many of the critic's predicted σ off its value", low=0)
    caution_in_targets: float = _setting(1.0, "replay", "the share of it that the critic's targets take", low=0, high=1)
    twin_critic: bool = _setting(True, "replay", "fit two critics, at nearly twice the cost")
    pessimism: float = _setting(0.5, "replay", "0 for the two critics' mean, 1 for their minimum", low=0, high=1)
    target_std: float = _setting(0.22, "replay", "the entropy aimed at is a normal's with this σ", above=0, high=0.45)
    final_target_std: float = _setting(0.1, "replay", "the same at the end of the budget", above=0, high=0.45)
    discrete_entropy: float = _setting(
        0.5, "replay", "the entropy aimed at in discrete actions, as a share of the most", above=0, below=1
    )
    final_discrete_entropy: float = _setting(0.2, "replay", "the same at the end of the budget", above=0, below=1)
    noise_hold: int = _setting(
        1, "replay", "the most steps that noise lasts while rewards stand still", low=1, high=1000
    )
    hindsight: float = _setting(
        0.0, "replay", "the share of samples with a goal reached later; 0.8 in a goal environment", low=0, high=1
    )
    data: str = _setting("", "replay", "recorded episodes to learn from too: a Minari id or folder")
    data_share: float = _setting(0.5, "replay", "of each minibatch that comes from the data", above=0, below=1)
    data_episodes: tuple[int, ...] = _setting((), "saved", "those of the data that a filter left, if not all", low=0)
    replay_stats_period: int = _setting(8, "replay", "gradient steps between curvature statistics", low=1)

    stats_decay: float = _setting(0.9, "curvature", "decay of the covariances' running averages", low=0, high=1)
    stats_examples: int = _setting(0, "curvature", "examples that the covariances come from; 0 for all", low=0)
    conv_stats_examples: int = _setting(16, "curvature", "the same for a convolution's inputs", low=0)
    refresh_period: int = _setting(1, "curvature", "updates between decompositions; fewer at the start", low=1)
    async_refresh: bool = _setting(True, "curvature", "decompose in the background")
    cold_steps: int = _setting(0, "curvature", "steps of clipped SGD while the first covariances gather", low=0)
    cold_learning_rate: float = _setting(0.01, "curvature", "the rate of those steps", low=0)
    channel_factorization: bool = _setting(
        False, "curvature", "split a feature map's factor into positions and channels"
    )
    eigenvalue_correction: bool = _setting(False, "curvature", "EKFAC: measure the eigenvalues in the Kronecker bases")
    max_factor_size: int = _setting(
        0, "curvature", "a wider covariance is split or made diagonal; 0 to choose by cost", low=0
    )
    micro_batches: int = _setting(1, "curvature", "pieces to run a batch in, if it does not fit the device", low=1)
    jit_compile: bool = _setting(False, "curvature", "compile the update with XLA")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if setting.metadata["choices"]:
                check_choice(setting.name, value, setting.metadata["choices"])
            for number in value if isinstance(value, tuple) else [value]:
                _check_limits(setting.name, number, setting.metadata["limits"])
        if len(self.conv_filters) != 3:
            raise InputError(f"conv_filters needs three numbers, such as 32,64,32, but is {list(self.conv_filters)}.")
        if self.workers > self.num_envs:
            raise InputError(f"workers is {self.workers}, but there are only {self.num_envs} environments to share.")
        apart = {"critic_extra_inputs": False, "critic_keys": (), "critic_optimizer": "same"}
        for name in (name for name, unset in apart.items() if self.shared_trunk and getattr(self, name) != unset):
            raise InputError(f"{name} is for a critic with a network of its own. Turn shared_trunk off.")
        if self.critic_atoms == 1:
            raise InputError("critic_atoms must be 0 or at least 2, but is 1.")
        if self.data and not self.replay:
            raise InputError("Only replay learns from recorded data. Set preset to replay, or clone them with imitate.")
        if self.batch_size < 2 and self.normalize_advantages and not self.replay:
            raise InputError(
                "One example cannot be standardised. Raise rollout_steps or turn normalize_advantages off."
            )

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.rollout_steps

    def rollout_length(self, planned_steps: int) -> int:
        """Return `rollout_steps`, halved until the planned steps have `fewest_updates`, or the batch is small."""
        length, shortest = self.rollout_steps, self.sequence_length if self.lstm_size else _SHORTEST_ROLLOUT
        while _SHORTEST_PLAN <= planned_steps < self.fewest_updates * self.num_envs * length:
            if length // 2 < max(shortest, _SMALLEST_BATCH / self.num_envs):
                break
            length //= 2
        return length

    def pace(self, planned_steps: int) -> Pace:
        """Return the pace of replay: as set, or else a long budget's times the root of the plan's share of that.

        Relabelled goals repay twice the gradient steps. A step may take two of the replay buffer's observations, so
        the warm-up fills at most half of it.
        """
        planned = min(planned_steps or _LONG_BUDGET, _LONG_BUDGET)
        warm_up, period = (value * (planned / _LONG_BUDGET) ** 0.5 for value in _LONG_PACE)
        return Pace(
            min(self.warmup_steps or math.ceil(min(warm_up, planned / 4)), self.memory_size // 2),
            self.steps_per_update or max(period / (2 if self.hindsight else 1), 1),
        )

    def gamma_after(self, gradient_steps: float) -> float:
        """A short horizon is learnt sooner, so 1 / (1 − γ) grows over `horizon_ramp`, slowly at first."""
        if gradient_steps >= self.horizon_ramp:
            return self.gamma
        share = (1 + (self.horizon_growth - 1) * (gradient_steps / self.horizon_ramp) ** 2) / self.horizon_growth
        return max(1 - (1 - self.gamma) / share, 0.0)


# What a saved agent's weights and state depend on.
FIXED_SETTINGS = (
    *("preset", "normalize_observations", "center_pixels", "conv_filters", "hidden_sizes", "activation"),
    *("shared_trunk", "lstm_size", "optimizer", "channel_factorization", "critic_optimizer"),
    *("critic_hidden_sizes", "critic_activation", "critic_extra_inputs", "critic_keys"),
    *("image_layout", "widest_bounds", "max_factor_size", "replay", "normalize_layers", "twin_critic"),
    *("critic_normalize_layers", "critic_atoms", "dynamics_coef"),
)


def family_of_preset(name: str) -> str:
    """Return the default preset of the environments that this one is for."""
    family = name.rpartition("-")[2]
    return "mujoco" if family == "replay" else family


def _check_limits(name: str, number: Any, limits: dict[str, float | None]) -> None:
    if isinstance(number, float) and not math.isfinite(number):
        raise InputError(f"{name} must be a finite number, but is {number}.")
    for relation, limit in limits.items():
        if limit is not None:
            holds = {"at least": number >= limit, "above": number > limit, "at most": number <= limit}
            if not holds.get(relation, number < limit):
                raise InputError(f"{name} must be {relation} {limit}, but is {number}.")
