import json
import re
import shlex
import tomllib
from dataclasses import asdict, fields

import keras
import pytest

from acktr import ACKTR, __version__, callbacks
from acktr.cli import main
from acktr.config.files import resolve_settings
from acktr.config.parsing import parse_settings
from acktr.config.settings import PRESETS
from acktr.curvature.settings import KfacSettings
from acktr.experiments.configs import differences
from acktr.experiments.suites import find_suite
from common.commands import ROOT
from scripts import bench_ablations, publish_results, write_references

PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def read(page):
    return (ROOT / page).read_text("utf-8")


def code_spans(text):
    return re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.S))


@pytest.mark.parametrize(
    ("page", "low", "high"),
    [
        ("README.md", -2, 0),
        ("docs/optimizer.md", 0, 0.2),
        ("docs/library.md", 200, 500),
        ("docs/experiments.md", 100, 500),
        ("docs/migrating.md", 200, 500),
    ],
)
def test_the_code_on_a_page_runs(page, low, high, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", read(page), re.S))
    (tmp_path / "page.py").write_text(code)
    exec(compile(code, str(tmp_path / "page.py"), "exec"), {"__name__": "__main__"})
    assert low <= float(capsys.readouterr().out.split()[0]) <= high


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_table_of_logged_steps_becomes_data_that_an_agent_learns_from(tmp_path, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    (tmp_path / "log.csv").write_text(
        "episode,stock,order,reward,next_stock,done\n1,5,2,-1,6,0\n1,6,0,-2,3,1\n2,4,1,0,5,0\n"
    )
    exec(re.search(r"```python\n(.*?)```", read("docs/replay.md"), re.S)[1], names := {})
    agent = ACKTR(preset="replay", data="store/2026-v0", **names["spaces"])
    agent._open_sources()
    entries = agent._algorithm.recorded.entries(0, 5)
    assert entries["observation0"][:, 0].tolist() == [5, 6, 3, 4, 5]
    assert entries["terminated"].tolist() == [False, False, True, False, False]


def our_side(section):
    """Return the code in the right column of a table that sets another toolkit beside ours."""
    text = read("docs/migrating.md").split(f"## {section}\n")[1].split("\n## ")[0]
    spans = [span for row in re.findall(r"^\|.*\|(.*)\|$", text, re.M) for span in code_spans(row)]
    assert len(spans) > 5
    return spans


@pytest.mark.filterwarnings("error::acktr.errors.SettingWarning")
@pytest.mark.parametrize("call", dict.fromkeys(our_side("Algorithms")))
def test_our_side_of_each_algorithm_builds_an_agent(call):
    names = {"ACKTR": ACKTR, "env": "Pendulum-v1", "model": keras.Sequential([keras.layers.Dense(8)])}
    with eval(call, names) as agent, agent.make_env() as env:
        assert agent.predict(env.reset()[0])[0] in env.action_space


def test_our_side_of_each_call_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env, steps = "CartPole-v1", 32
    with ACKTR(env, num_envs=1) as agent, ACKTR(env, seed=1) as other:
        names = {"ACKTR": ACKTR, "agent": agent, "other": other, "env": env, "n": steps, **vars(callbacks)}
        names |= {"observation": agent.observation_space.sample(), "action": 0}
        *_, loaded = [eval(call, names) for call in our_side("Calls")]
    with loaded:
        assert loaded.steps == 3 * steps
    assert (tmp_path / "best.acktr").is_file() and (tmp_path / "logs" / "tensorboard").is_dir()


@pytest.mark.parametrize("keywords", our_side("Settings"))
def test_our_side_of_each_setting_is_one(keywords):
    given = eval(f"dict({keywords})")
    settings = asdict(resolve_settings("control", parse_settings(given)))
    assert json.loads(json.dumps({name: settings[name] for name in given})) == given


def test_the_references_are_not_stale():
    stale = [page for page, text in write_references.pages().items() if read(page) != text]
    assert not stale, f"Run `{write_references.COMMAND}`."


def test_the_readme_says_what_each_preset_is_for():
    assert set(PRESETS) - set(code_spans(read("README.md"))) == {"adam-replay"}  # only a control in the benchmarks


def test_the_version_is_the_same_everywhere():
    newest = re.search(r"^## (.*)", read("CHANGELOG.md"), re.M)[1]
    assert tomllib.loads(read("pyproject.toml"))["project"]["version"] == newest == __version__


def test_the_paths_and_names_in_the_architecture_exist():
    spans = code_spans(read("docs/architecture.md"))
    paths = {span for span in spans if re.fullmatch(r"[\w/]+(/|\.py|\.toml)", span)}
    names = {name for span in set(spans) - paths if " " not in span for name in span.split(".")}
    words = {word for path in (ROOT / "acktr").rglob("*.py") for word in re.findall(r"\w+", path.read_text("utf-8"))}
    assert "data/replay_buffer.py" in paths and "ReplayBuffer" in names
    assert [path for path in paths if not ((ROOT / "acktr" / path).exists() or (ROOT / path).exists())] == []
    assert names - words == set()


@pytest.mark.parametrize("page", PAGES)
def test_the_links_on_a_page_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", read(page), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], target


def test_every_setting_of_the_optimiser_is_described():
    text = (ROOT / "docs" / "optimizer.md").read_text()
    assert [field.name for field in fields(KfacSettings) if f"`{field.name}`" not in text] == []


def test_the_benchmarks_tables_are_those_of_the_recorded_runs():
    text = publish_results.PAGE.read_text("utf-8")
    assert "| HalfCheetah-v5 | mujoco | 1M | 0: " in text
    assert publish_results.rebuilt_page() == text


def changed_since(run, **ablated):
    recorded = run["settings"]
    own = {name: recorded[name] for name in ("seed", "total_steps", "env_kwargs", "action_repeat") if name in recorded}
    today = resolve_settings(recorded["preset"], parse_settings(own | ablated), goals=bool(recorded.get("hindsight")))
    changes = differences(recorded, today)
    if today.rollout_length(run.get("steps", 0)) == today.rollout_steps:
        changes.pop("fewest_updates", None)
    if run.get("env") in find_suite("goals").envs:
        changes.pop("pessimism", None)  # it applies once an episode has terminated, and theirs never do
    return changes


def test_no_preset_has_changed_since_its_runs_were_recorded():
    runs = {path: json.loads(path.read_text()) for path in publish_results.RESULTS.rglob("*.json")}
    assert len(runs) > 70
    ablated = {bench_ablations.FOLDER / name: arm.settings for name, arm in bench_ablations.ARMS.items()}
    changes = {path: changed_since(run, **ablated.get(path.parent, {})) for path, run in runs.items()}
    assert {path: changed for path, changed in changes.items() if changed} == {}


def test_a_changed_preset_is_noticed_even_in_a_setting_that_the_record_lacks():
    settings = asdict(resolve_settings("mujoco", {"gamma": 0.5}))
    del settings["async_critic"]
    assert changed_since({"settings": settings}) == {"gamma": (0.5, 0.993), "async_critic": (False, True)}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search(r"```sh\n[^`]*^acktr ", read(page), re.M)] + ["docs/migrating.md"]
)
def test_the_commands_on_a_page_parse(page, monkeypatch):
    lines = "".join(re.findall(r"```sh\n(.*?)```", read(page), re.S)).splitlines()
    lines += our_side("Commands") if page == "docs/migrating.md" else []
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("acktr ")]
    for name, command in main.COMMANDS.items():
        monkeypatch.setitem(main.COMMANDS, name, command._replace(run=lambda arguments: 0))
    assert {main.main(words[1:]) for words in commands} == {0}
