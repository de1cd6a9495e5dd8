"""A replay buffer on disk comes back whole, and saving it touches nothing of anyone else's."""

import shutil
import warnings

import numpy as np
import pytest
from gymnasium import spaces

from acktr import ACKTR, Batch
from acktr.cli.main import main
from acktr.errors import CheckpointError
from acktr.storage.archive import read_archive, write_archive
from common.released import AGENTS, replay_entries

pytestmark = pytest.mark.filterwarnings("error:The replay buffer")
BOX = spaces.Box(-1, 1, (1,))
SIZE = 100
SMALL = {"preset": "replay", "hidden_sizes": [4], "critic_hidden_sizes": [4], "num_envs": 1, "memory_size": SIZE}
SMALL |= {"warmup_steps": 50, "steps_per_update": 10**6}  # no step falls due, and so nothing is traced


def new_agent(**settings):
    return ACKTR(observation_space=BOX, action_space=BOX, **SMALL | settings)


def feed(agent, entries, seed=0):
    """Add one episode. Only its observations depend on the seed."""
    seen = np.random.default_rng([seed, agent.steps]).uniform(-1, 1, (entries, 1, 1))
    zeros = np.zeros((entries - 1, 1))
    flags = {"rewards": zeros, "terminated": zeros, "truncated": zeros}
    agent.update(Batch(observations=seen[:-1], next_observations=seen[1:], actions=zeros[..., None], **flags))
    return agent


def save(agent, path, **options):
    agent.save(path, memory=True, **options)
    return replay_entries(agent)


def stored(path):
    return replay_entries(ACKTR.load(path))


def pieces(folder):
    return sorted((folder / "memory").iterdir())


def lengths(folder):
    return [len(read_archive(piece)[1]["reward"]) for piece in pieces(folder)]


@pytest.mark.parametrize("other", ["stranger", "twin", "smaller twin", "fork", "copy", "renamed"])
def test_an_agent_that_wraps_round_leaves_anothers_memory_and_the_users_files(other, tmp_path):
    ours, theirs, agent = tmp_path / "a.acktr", tmp_path / "b", new_agent()
    if other in ("fork", "copy", "renamed"):
        expected = [save(feed(agent, 40), ours) for _ in range(2)][-1]
        (shutil.move if other == "renamed" else shutil.copy)(ours, theirs)
        if other == "fork":
            expected = save(feed(ACKTR.load(theirs), 15, seed=1), theirs)
    else:
        second = new_agent()
        expected = [save(feed(second, 40, seed=int(other == "stranger")), theirs) for _ in range(3)][-1]
        agent = new_agent(memory_size=60, warmup_steps=30) if other == "smaller twin" else agent
        feed(feed(agent, 40), 40)
    mine = [tmp_path / "memory" / name for name in ("3-x.npz", "000000000003-00000000.npz")]
    for path in mine:
        np.savez(path, x=np.ones(1))
    for _ in range(8):
        own = save(feed(agent, 40), ours)
    np.testing.assert_equal((stored(theirs), stored(ours)), (expected, own))
    assert all(path.exists() for path in mine)
    assert len(pieces(tmp_path)) <= 2 + 3 + 3


def test_a_fork_that_wraps_round_leaves_its_parents_memory_and_one_that_is_yet_to_read_keeps_its_own(tmp_path):
    parent = feed(new_agent(), 80)
    expected = save(parent, tmp_path / "a")
    fork, waiting = ACKTR.load(tmp_path / "a"), ACKTR.load(tmp_path / "a")
    for _ in range(3):
        save(feed(fork, 60, seed=1), tmp_path / "b")
    np.testing.assert_equal(stored(tmp_path / "a"), expected)
    save(feed(parent, 150), tmp_path / "a")
    np.testing.assert_equal(replay_entries(waiting), expected)


@pytest.mark.parametrize(("between", "kept"), [(30, [30] * 5), (SIZE, [SIZE] * 2), (250, [SIZE] * 2)])
def test_the_folder_holds_what_the_last_two_checkpoints_need_and_no_more(between, kept, tmp_path):
    agent, path, previous, states = new_agent(), tmp_path / "agent", tmp_path / "previous", []
    for turn in range(8):
        states.append(save(feed(agent, between), path, keep_old_as=previous))
        if turn == 1:
            agent.save(tmp_path / "best")
        agent = ACKTR.load(path) if turn % 3 == 2 else agent
    assert lengths(tmp_path) == kept
    np.testing.assert_equal([stored(previous), stored(path)], states[-2:])


def test_a_script_that_is_run_again_does_not_fill_the_folder(tmp_path):
    for seed in range(3):
        save(feed(new_agent(), 40 + seed, seed), tmp_path / "agent")
    assert lengths(tmp_path) == [42]


@pytest.mark.parametrize("new_entries", [0, 20])
@pytest.mark.parametrize("harm", ["folder", "piece", "contents"])
def test_what_is_lost_during_training_is_written_again(harm, new_entries, tmp_path):
    agent = new_agent()
    for _ in range(2):
        save(feed(agent, 30), tmp_path / "agent")
    first, second = pieces(tmp_path)
    {"folder": lambda: shutil.rmtree(first.parent), "piece": first.unlink}.get(
        harm, lambda: shutil.copy(second, first)
    )()
    expected = save(feed(agent, new_entries) if new_entries else agent, tmp_path / "agent")
    np.testing.assert_equal(stored(tmp_path / "agent"), expected)


@pytest.mark.parametrize("harm", ["folder", "piece", "damage"])
def test_what_is_lost_before_loading_is_reported_once(harm, tmp_path):
    agent, path = new_agent(), tmp_path / "agent"
    for _ in range(2):
        save(feed(agent, 30), path)
    first = pieces(tmp_path)[0]
    {"folder": lambda: shutil.rmtree(first.parent), "piece": first.unlink}.get(harm, lambda: first.write_text("PK"))()
    with pytest.warns(UserWarning, match="goes on (empty|with its last 30 observations)") as said:
        expected = save(feed(ACKTR.load(path), 20), path)
    assert (len(said), len(expected["reward"])) == (1, 20 if harm == "folder" else 50)
    np.testing.assert_equal(stored(path), expected)


def test_an_agent_that_was_saved_without_its_memory_misses_nothing(tmp_path):
    feed(new_agent(), 30).save(tmp_path / "agent")
    assert (ACKTR.load(tmp_path / "agent").memory_steps, len(list(tmp_path.iterdir()))) == (0, 1)


@pytest.mark.parametrize("contents", ["another's", "edited", "unchecked", "no piece"])
def test_a_piece_with_the_right_name_and_other_contents_is_refused(contents, tmp_path):
    for name, seed in [("theirs", 1), ("ours", 0)]:
        agent = new_agent()
        expected = [save(feed(agent, 30, seed), tmp_path / name / "agent") for _ in range(2)][-1]
    piece = pieces(tmp_path / "ours")[0]
    right, (header, arrays) = piece.read_bytes(), read_archive(piece)
    if contents == "another's":
        shutil.copy(pieces(tmp_path / "theirs")[0], piece)
    elif contents == "no piece":
        np.savez(piece, **arrays)
    else:
        header = header if contents == "edited" else {key: header[key] for key in ("start", "digest", "continues")}
        write_archive(piece, header, arrays | {"reward": arrays["reward"] + 1})
    loaded = ACKTR.load(tmp_path / "ours" / "agent")
    with pytest.raises(CheckpointError, match=f"{piece.name} does not hold this agent's steps"):
        feed(loaded, 10)
    piece.write_bytes(right)
    np.testing.assert_equal(replay_entries(loaded), expected)


def test_a_save_that_fails_leaves_the_old_file_its_memory(tmp_path):
    agent = feed(new_agent(), 80)
    expected = save(agent, tmp_path / "agent")
    feed(agent, 150).metadata["no JSON"] = object()
    with pytest.raises(TypeError):
        save(agent, tmp_path / "agent")
    np.testing.assert_equal(stored(tmp_path / "agent"), expected)


def test_a_file_that_replaces_a_link_has_its_memory_beside_it(tmp_path):
    agent = feed(new_agent(), 80)
    old = save(agent, tmp_path / "old" / "agent")
    (tmp_path / "latest").symlink_to(tmp_path / "old" / "agent")
    new = save(feed(agent, 150), tmp_path / "latest")
    np.testing.assert_equal([stored(tmp_path / "old" / "agent"), stored(tmp_path / "latest")], [old, new])


def test_resuming_a_released_run_without_its_memory_says_so_once(tmp_path, capsys):
    run = shutil.copytree(AGENTS / "version-1-replay" / "run", tmp_path / "run")
    shutil.rmtree(run / "memory")
    warnings.filterwarnings("always", "The replay buffer")
    assert main(["resume", str(run), "--steps", "480"]) == 0
    assert capsys.readouterr().err.count("The replay buffer goes on empty") == 1
    assert ACKTR.load(run).memory_steps == 32
