"""What an update tells the user."""

from dataclasses import dataclass

from acktr.runners.batch import Episode


@dataclass(frozen=True, kw_only=True)
class Figures:
    """The losses are those before the steps."""

    policy_loss: float
    value_loss: float
    entropy: float
    predicted_kl: float  # of a steady step like this one; a shared trunk's includes the value
    measured_kl: float  # between the policy before and after, on part of the batch
    clip_factor: float  # below 1 if the trust region shortened the actor's step
    learning_rate: float
    explained_variance: float
    wait_seconds: float  # for eigendecompositions


@dataclass(frozen=True, kw_only=True)
class UpdateReport(Figures):
    """What one update did."""

    steps: int  # of the environments, since the agent was made
    episodes: tuple[Episode, ...]  # that ended in this batch
    skipped_steps: int  # so far, because something was not finite
