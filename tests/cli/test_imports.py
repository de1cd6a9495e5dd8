"""A downloaded folder's Python files run only if the user names them."""

import shutil
import sys

import pytest

from acktr.cli.main import main
from common.commands import finish, logged_steps, start
from common.fake_runs import write_run

TINY = ["--steps", "8", "--num-envs", "2", "--rollout-steps", "4", "--optimizer", "rmsprop"]
FILES = {
    "my_envs": "import gymnasium, my_limits\ngymnasium.register('Mine-v0', 'my_pole:Pole', **my_limits.LIMITS)",
    "my_limits": "LIMITS = dict(max_episode_steps=3)",
    "my_pole": "from gymnasium.envs.classic_control import CartPoleEnv as Pole",
    "my_wrappers": "import gymnasium\nclass Double(gymnasium.RewardWrapper):\n def reward(self, r): return 2 * r",
}
# Optional imports of pandas, TensorFlow and others, and modules that the first on the path would replace.
DECOYS = ("numexpr", "bottleneck", "pyarrow", "jax", "torch", "typing", "argparse", "ctypes", "signal", "numpy")


def plant(folder, sources):
    """Each file leaves NAME.ran behind."""
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(f"open({str(folder / name)!r} + '.ran', 'w').close()\n{source}\n")


def ran(folder):
    return {path.stem for path in folder.glob("*.ran")}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    plant(folder, FILES | dict.fromkeys(DECOYS, ""))
    words = ["my_envs:Mine-v0", "--vary", "wrappers=my_wrappers:Double", "--seeds", 0, "--workers", 1, *TINY]
    status, _, err = finish(start("sweep", *words, "--out", "out", cwd=folder))
    assert status == 0, err
    return folder


@pytest.fixture
def downloaded(swept, tmp_path, monkeypatch):
    run = shutil.copytree(next(swept.rglob("seed0")), tmp_path / "run")
    plant(run, FILES)
    monkeypatch.chdir(run)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield run
    for name in FILES:
        sys.modules.pop(name, None)


def test_jobs_and_workers_take_the_typed_modules_and_what_those_need_and_no_others(swept):
    assert ran(swept) == set(FILES)
    assert next(swept.rglob("monitor.csv")).read_text().splitlines()[2].startswith("6")


@pytest.mark.parametrize(
    "words", ["eval .", "resume . --steps 16", "train --from .", "train --config config.toml", "sweep --from . --out x"]
)
def test_a_module_that_only_a_file_names_is_not_run(words, downloaded, capsys):
    assert (main(words.split()), ran(downloaded)) == (2, set())
    assert "give --allow-import my_envs." in capsys.readouterr().err


def test_each_module_has_to_be_typed_or_allowed(downloaded, capsys):
    assert main(["eval", ".", "--env", "my_envs:Mine-v0"]) == 2
    assert ("my_wrappers" in ran(downloaded), "--allow-import my_wrappers" in capsys.readouterr().err) == (False, True)
    assert main(["eval", "--allow-import", "my_envs,my_wrappers", "."]) == 0
    assert capsys.readouterr().out.startswith("Mean return 6.00")


def test_a_file_that_is_trusted_to_run_its_pickle_may_import(downloaded):
    assert (main(["resume", ".", "--steps", "16", "--allow-pickle"]), logged_steps(downloaded)) == (0, 16)


@pytest.mark.parametrize("words", ["compare .", "train pandas:HalfCheetah-v5 --backend gymnasium " + " ".join(TINY)])
def test_no_library_finds_a_module_in_the_current_folder(words, tmp_path):
    """Typing an installed module does not open the folder to its imports."""
    plant(write_run(tmp_path, [1, 2]), dict.fromkeys(DECOYS, ""))
    process = start(*words.split(), cwd=tmp_path, prefix=["env", "-u", "PYGLFW_LIBRARY"])
    assert (finish(process)[0], ran(tmp_path)) == (0, set())
