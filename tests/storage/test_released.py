"""What released code wrote, in tests/storage/agents, opens, acts the same and trains on."""

import json
import shutil

import gymnasium
import numpy as np
import pytest

from acktr import ACKTR
from acktr.cli.main import main
from acktr.storage.custom_parts import restore_network
from common.commands import log_problems
from common.released import AGENTS, facts, recorded


def assert_facts(agent, expected, tolerance):
    found = facts(agent)
    assert found["steps"] == expected["steps"]
    np.testing.assert_allclose(found["weight_sums"], expected["weight_sums"], rtol=tolerance, atol=tolerance)
    return found


@pytest.mark.parametrize("name", recorded(1))
def test_a_released_agent_acts_the_same_and_takes_the_same_next_step(name, tmp_path):
    expected = recorded(1)[name]
    with ACKTR.load(AGENTS / "version-1" / name) as agent:
        agent.save(tmp_path / "again")
        for each in (agent, ACKTR.load(tmp_path / "again")):
            found = assert_facts(each, expected["saved"], 1e-6)
            assert found["episodes"] == expected["saved"]["episodes"]
            np.testing.assert_allclose(found["actions"], expected["saved"]["actions"], rtol=1e-4, atol=1e-4)
        # Other processors round otherwise, so the step is compared to a share of its length.
        moved = np.subtract(expected["trained_on"]["weight_sums"], expected["saved"]["weight_sums"])
        assert_facts(agent.learn(1), expected["trained_on"], 1e-2)
        missed = np.subtract(facts(agent)["weight_sums"], expected["trained_on"]["weight_sums"])
    assert np.linalg.norm(missed) < 0.1 * np.linalg.norm(moved)


def test_an_agent_from_before_most_settings_existed():
    expected = json.loads((AGENTS / "version-1.json").read_text())
    with ACKTR.load(AGENTS / "version-1.acktr") as agent:
        actions, _ = agent.predict(np.array(expected["observations"]), deterministic=True)
        np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
        assert agent.steps == expected["steps"]
        assert agent.learn(1).optimizers["actor"].steps == expected["updates"] + 1


def test_an_agent_whose_pickled_network_and_environment_name_the_modules_of_their_release():
    expected = json.loads((AGENTS / "version-1-pickled.json").read_text())
    with ACKTR.load(AGENTS / "version-1-pickled.acktr", allow_pickle=True) as agent:
        actions, _ = agent.predict(np.array(expected["observations"]), deterministic=True)
        np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
        assert agent.make_env().unwrapped.g == 3
        assert agent.learn(1).steps == 16


@pytest.mark.parametrize(
    "name", ["atari._FireOnReset", "atari._Started", "legacy._OldGymAdapter", "pixels._OwnContext", "vector.OnlyMember"]
)
def test_an_old_pickle_finds_each_wrapper_that_make_env_has_added(name):
    payload = "cacktr.envs.{}\n{}\n.".format(*name.split(".")).encode()  # the pickle of that class
    found = restore_network({"keras": None}, {"pickle/network": np.frombuffer(payload, np.uint8)}, allow_pickle=True)
    assert issubclass(found, gymnasium.Env)


def test_a_released_run_directory_resumes_with_its_logs(tmp_path):
    run = shutil.copytree(AGENTS / "version-1" / "run", tmp_path / "run")
    before = (run / "monitor.csv").read_text().splitlines()
    assert main(["resume", str(run), "--steps", "512"]) == 0
    after = (run / "monitor.csv").read_text().splitlines()
    assert [line.split(",")[:3] for line in after[2 : len(before)]] == [line.split(",") for line in before[2:]]
    assert (ACKTR.load(run / "agent.acktr").steps, log_problems(run)) == (512, [])
