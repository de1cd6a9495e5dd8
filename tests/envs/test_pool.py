"""The ids that only EnvPool has."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest

from acktr import ACKTR, Settings, evaluate
from acktr.envs.backends import pool
from acktr.envs.maker import EnvMaker
from acktr.envs.spaces import row, stack
from acktr.errors import InputError

needs_envpool = pytest.mark.skipif(not pool.is_installed(), reason="needs the extra envpool")


@needs_envpool
@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("CheetahRun-v1", {"env_kwargs": {"max_episode_steps": 7}}),
        ("CheetahRun-v1", {"env_kwargs": {"max_episode_steps": 7}, "action_repeat": 2, "frame_stack": 3}),
        ("FetchReach-v4", {"action_repeat": 4}),
        ("envpool:CartPole-v1", {"action_repeat": 3}),  # its episodes end at different steps
        ("Snake-v1", {"action_repeat": 3}),  # its masks stop the repeat
    ],
)
def test_a_pool_trains_on_the_task_that_one_environment_plays(env_id, options):
    maker, settings, count = EnvMaker(env_id), Settings(**options), 3
    assert maker.choose_backend(settings) == "envpool"
    with contextlib.closing(maker.open(settings, count, 5)) as envs:
        singles = [maker.make_one(settings) for _ in range(count)]
        assert (envs.observation_space, envs.action_space) == (singles[0].observation_space, singles[0].action_space)
        space, ends = envs.observation_space, 0
        np.testing.assert_equal(envs.reset(5)[0], stack(space, [e.reset(seed=5 + i)[0] for i, e in enumerate(singles)]))
        envs.action_space.seed(0)
        for _ in range(30):
            actions = np.array([envs.action_space.sample() for _ in singles])
            step = envs.step(actions)
            for i, env in enumerate(singles):
                seen, *rest, _ = env.step(actions[i]) if step.valid[i] else env.reset()
                np.testing.assert_equal(row(space, step.observations, i), seen)
                if step.valid[i]:
                    assert [step.rewards[i], step.terminated[i], step.truncated[i]] == rest
            ends += step.episode_over.sum()
    assert ends >= count


@needs_envpool
def test_a_seed_repeats_an_episode_and_observations_lie_in_their_space():
    env = EnvMaker("CheetahRun-v1").make_one(Settings())
    first, other, again = (env.reset(seed=seed)[0] for seed in (1, 2**40, 1))
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first["position"], other["position"])
    assert first in env.observation_space


@needs_envpool
@pytest.mark.parametrize("settings", [{}, {"wrappers": ["FlattenObservation"], "workers": 1}])
def test_an_agent_trains_and_is_evaluated_after_loading(settings, tmp_path):
    small = {"num_envs": 2, "rollout_steps": 8, "hidden_sizes": [4], "env_kwargs": ["max_episode_steps=9"]}
    with ACKTR("CartpoleSwingup-v1", action_repeat=2, **small, **settings) as agent:
        assert agent.learn(32).episodes >= 4
        assert agent.settings.preset == "mujoco"
        agent.save(tmp_path / "agent")
        result = evaluate(agent, 2)
    assert result.lengths == (5, 5)
    assert evaluate(ACKTR.load(tmp_path / "agent"), 2) == result


@needs_envpool
@pytest.mark.parametrize("prelude", ["", "import envpool"])
def test_a_task_is_drawn_after_training_on_it_or_an_error_says_why_not(prelude):
    """In a new process, since it depends on what was imported first."""
    code = f"""{prelude}
from acktr.config.settings import Settings
from acktr.envs.maker import EnvMaker
maker, settings = EnvMaker("CheetahRun-v1"), Settings(env_kwargs=dict(render_width=48, render_height=32))
maker.open(settings, 1, 0).reset(0)
env = maker.make_one(settings, "rgb_array")
frames = [(env.reset(seed=0), env.render())[1] for _ in range(2)]
print(frames[0].shape, frames[0].std() > 10, (frames[0] == frames[1]).all())"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if "needs EGL" in done.stderr:
        pytest.skip("needs EGL")
    if prelude and sys.platform == "linux":
        assert "imported before EGL was loaded" in done.stderr
    else:
        assert done.stdout == "(32, 48, 3) True True\n"


@needs_envpool
def test_a_task_is_shown_in_a_window_unless_it_has_no_picture(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with contextlib.closing(EnvMaker("Game2048-v1").make_one(Settings(action_repeat=2), "human")) as env:
        env.reset()
        assert env.window.get_size() == (256, 256)
    with pytest.raises(InputError, match="EnvPool cannot draw Catch-v0"):
        EnvMaker("Catch-v0").make_one(Settings(), "human").reset()


@needs_envpool
@pytest.mark.parametrize(
    ("env_id", "keywords", "message"),
    [
        ("CheetaRun-v1", {}, "Did you mean 'CheetahRun-v1'"),
        ("cheetah-run", {}, "Did you mean 'CheetahRun-v1'"),
        ("CheetahRun", {}, "needs a version. Use CheetahRun-v1"),
        ("CheetahRun-v0", {}, "does not exist. Use CheetahRun-v1"),
        ("common.toy_envs:CheetahRun-v1", {}, "There is no environment"),
        ("Go9x9-v1", {}, "is for 2 players"),
        ("CheetahRun-v1", {"max_episode_step": 5}, "Did you mean 'max_episode_steps'"),
        ("CheetahRun-v1", {"seed": 5}, "takes no keyword 'seed' from you"),
        ("CheetahRun-v1", {"frame_skip": 1.5}, "must be of the type int"),
    ],
)
def test_wrong_input_is_named(env_id, keywords, message):
    with pytest.raises(InputError, match=message):
        EnvMaker(env_id).open(Settings(env_kwargs=keywords), 1, 0)


@pytest.mark.parametrize(
    ("env_id", "package", "extra"),
    [
        ("CheetahRun-v1", "envpool", "envpool"),
        ("envpool:CheetahRun-v1", "envpool", "envpool"),
        ("LunarLander-v3", "Box2D", "box2d"),
        ("pettingzoo.sisl:pursuit_v4", "pettingzoo", "pettingzoo"),
    ],
)
def test_a_missing_extra_gets_the_command_that_installs_it(env_id, package, extra, monkeypatch):
    for name in [name for name in sys.modules if name.startswith((package, "gymnasium.envs.box2d"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=rf"pip install 'acktr\[{extra}\]'"):
        EnvMaker(env_id).make_one(Settings())
