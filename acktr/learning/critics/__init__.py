"""The on-policy critics, one kind to a file. A new kind subclasses `Critic` and is named here."""

from acktr.learning.critics.clocked import ClockedCritic
from acktr.learning.critics.value import Critic

KINDS: dict[str, type[Critic]] = {"value": Critic, "clocked": ClockedCritic}
