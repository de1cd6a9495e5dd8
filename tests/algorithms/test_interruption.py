"""Ctrl-C at any line of an update leaves the agent as it was before the update, or as it is after it."""

import contextlib
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import acktr
from acktr import ACKTR
from common.toy_envs import Bandit

PACKAGE = str(Path(acktr.__file__).parent)
SMALL = {"num_envs": 2, "rollout_steps": 8, "hidden_sizes": [4], "total_steps": 10_000}


@contextlib.contextmanager
def interrupting(seen):
    """Raise KeyboardInterrupt at the first of the package's lines that is not in `seen`, and add it."""

    def trace(frame, event, _):
        place = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and place not in seen:
            seen.add(place)
            raise KeyboardInterrupt
        # A tracer can also strike as a `with` lets go of its lock, which a real signal cannot.
        return trace if place[0].startswith(PACKAGE) and not place[0].endswith("blas.py") else None

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def everything(agent, observation):
    state = agent._algorithm.get_state()
    return state, agent.steps, agent.episodes, agent.recent_return, agent.predict(observation, deterministic=True)[0]


def picture_task():
    picture = spaces.Box(0, 255, (8, 8, 1), np.uint8)
    observe = lambda cue, rng: rng.integers(256, size=picture.shape, dtype=np.uint8)
    return Bandit(picture, spaces.Box(-1, 1, (1,)), observe, lambda cue, action: action[0])


def vector_task():
    observe = lambda cue, rng: rng.random(1, np.float32) + cue
    return Bandit(spaces.Box(0, 2, (1,)), spaces.Box(-1, 1, (1,)), observe, lambda cue, action: cue * action[0])


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (vector_task, {"async_critic": True, "momentum": 0.5, "kl_limit": 0.01, "target_kl": 1e-9}),
        (picture_task, {"shared_trunk": True, "center_pixels": True, "optimizer": "rmsprop"}),
        (vector_task, {"preset": "replay", "warmup_steps": 8, "memory_size": 60, "steps_per_update": 8}),
    ],
)
def test_an_update_happens_whole_or_not_at_all(task, settings):
    with ACKTR(task, **SMALL, **settings) as agent:
        learner, observation = agent._algorithm, task().reset(seed=0)[0]
        agent.learn(48)
        batch, before, back = agent.runner.collect(), everything(agent, observation), learner.restore_point()
        learner.update(batch, 10_000, overlap=True)
        after, seen, finished = everything(agent, observation), set(), False
        assert after[1] > before[1]
        back()
        while not finished:
            with contextlib.suppress(KeyboardInterrupt), interrupting(seen):
                finished = bool(learner.update(batch, 10_000, overlap=True))
            np.testing.assert_equal(everything(agent, observation), after if finished else before)
    assert len(seen) > 200
