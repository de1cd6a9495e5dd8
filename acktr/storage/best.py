"""The file of the best agent so far, which an earlier run, or one on another task, may have written."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from acktr.config.files import plain_settings
from acktr.errors import CheckpointError, InputError
from acktr.runners.evaluation import evaluate
from acktr.storage import agent_file
from acktr.storage.archive import file_state, free_name

if TYPE_CHECKING:
    from acktr.agent import ACKTR

_TASK_SETTINGS = ("wrappers", "pixels", "frame_stack")


class BestFile:
    """An agent that is found at `path` is evaluated again, since its score may be from other episodes or rewards.

    One that cannot be compared is renamed, and never overwritten. `of_run` says that the file stands for a run, whose
    environment it must hold even where that is a factory.
    """

    def __init__(self, path: Path, *, of_run: bool = False) -> None:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the name of a file for the best agent.")
        self.path, self._of_run = path, of_run
        self._score = -math.inf
        self._state: object = None  # of the file that has that score

    def set_aside_other_task(self, agent: ACKTR) -> None:
        with contextlib.suppress(CheckpointError):
            if _task(agent_file.read(self.path)) != _task(agent.describe()):
                self._set_aside("is of another task")

    def score_to_beat(self, agent: ACKTR, episodes: int, options: Mapping[str, Any]) -> float:
        """Return the file's mean return, or −∞ if there is none. `options` are those of `evaluate`."""
        if file_state(self.path) != self._state:
            self.set_aside_other_task(agent)
            self._score = self._rescore(agent, episodes, options) if self.path.exists() else -math.inf
            self._state = file_state(self.path)
        return self._score

    def save(self, agent: ACKTR, score: float) -> None:
        before = agent.metadata
        agent.metadata = before | {"best_return": score}
        try:
            agent.save(self.path)
        finally:
            agent.metadata = before
        self._score, self._state = score, file_state(self.path)

    def _rescore(self, agent: ACKTR, episodes: int, options: Mapping[str, Any]) -> float:
        try:
            saved = agent_file.read(self.path)
        except CheckpointError:
            return self._set_aside("cannot be opened as an agent")
        recorded, score = saved.metadata.get("best_return"), None
        # A pickled network is refused. The thread is outside any strategy, in which all workers would have to load.
        with contextlib.suppress(CheckpointError), ThreadPoolExecutor(1) as thread:
            rival = thread.submit(agent.load, self.path).result()
            with contextlib.closing(rival):
                if saved.env.get("id") is None:  # its own environment is a pickle, or is missing
                    own = agent.env_maker.detached()
                    rival.env_maker = replace(rival.env_maker, factory=own.factory, missing=own.missing)
                score = evaluate(rival, episodes, **options).mean_return
        pickles: list[Any] = [each.arrays.get("pickle/env") for each in (saved, agent.describe())]
        same_pickle = np.array_equal(*pickles)
        if score is None:
            if same_pickle and isinstance(recorded, float):
                return recorded
            return self._set_aside("cannot be compared with this agent")
        # Pickles of one factory may differ, so only another score shows that it makes another task.
        if self._of_run and not same_pickle and score != recorded:
            return self._set_aside("is of another task")
        return score

    def _set_aside(self, problem: str) -> float:
        aside = self.path.rename(free_name(self.path, "dropped"))
        warnings.warn(f"{self.path} {problem}, and is now {aside.name}.", stacklevel=1)
        return -math.inf


def _task(saved: agent_file.SavedAgent) -> list[Any]:
    settings = plain_settings(saved.settings)
    keywords = {**saved.env.get("keywords", {}), **settings["env_kwargs"]}
    spaces = saved.observation_space, saved.action_space
    return [saved.env.get("id"), keywords, spaces, *(settings[name] for name in _TASK_SETTINGS)]
