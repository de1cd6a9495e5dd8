"""What callbacks, evaluation and the writing of a run need of an agent, so that none of them imports `agent.py`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import gymnasium

from acktr.config.settings import Settings


class Report(Protocol):
    """The part of an `UpdateReport` that is not a statistic of the update."""

    @property
    def steps(self) -> int: ...

    @property
    def episodes(self) -> Sequence[Any]: ...

    @property
    def skipped_steps(self) -> int: ...

    @property
    def wait_seconds(self) -> float: ...


class Agent(Protocol):
    """The part of `ACKTR` that is used from below it."""

    env_maker: Any
    metadata: dict[str, Any]
    fingerprints: set[tuple[int, int]]

    @property
    def settings(self) -> Settings: ...

    @property
    def steps(self) -> int: ...

    @property
    def episodes(self) -> int: ...

    @property
    def target_steps(self) -> int: ...

    @property
    def recent_return(self) -> float: ...

    @property
    def policy(self) -> Any: ...

    def make_env(self, render_mode: str | None = None) -> gymnasium.Env: ...

    def save(self, path: str | os.PathLike[str], *, keep_old_as: Path | None = None, memory: bool = False) -> None: ...

    def describe(self) -> Any: ...

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Agent": ...

    def close(self) -> None: ...

    def stop(self) -> None: ...
