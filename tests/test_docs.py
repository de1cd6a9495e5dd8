import json
import re
import shlex
from dataclasses import asdict, fields

import pytest

from acktr.cli import main
from acktr.config.files import resolve_settings
from acktr.config.parsing import parse_settings
from acktr.curvature.settings import KfacSettings
from acktr.experiments.configs import differences
from common.commands import ROOT
from scripts import bench_ablations, publish_results


@pytest.mark.parametrize("page", ["docs/optimizer.md", "docs/library.md", "docs/experiments.md"])
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S))
    (tmp_path / "page.py").write_text(code)
    exec(compile(code, str(tmp_path / "page.py"), "exec"), {"__name__": "__main__"})
    first_number = float(capsys.readouterr().out.split()[0])
    assert first_number < 0.2 if "optimizer" in page else first_number > 200


def test_every_setting_of_the_optimiser_is_described():
    text = (ROOT / "docs" / "optimizer.md").read_text()
    assert [field.name for field in fields(KfacSettings) if f"`{field.name}`" not in text] == []


def test_the_benchmarks_tables_are_those_of_the_recorded_runs():
    text = publish_results.PAGE.read_text("utf-8")
    assert "| HalfCheetah-v5 | mujoco | 1M | 0: " in text
    assert publish_results.rebuilt_page() == text


def changed_since(run, **ablated):
    recorded = run["settings"]
    own = {name: recorded[name] for name in ("seed", "total_steps", "env_kwargs")}
    return differences(recorded, resolve_settings(recorded["preset"], parse_settings(own | ablated)))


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
    "page", ["docs/experiments.md", "docs/command-line.md", "docs/paper.md", "docs/replay.md", "docs/export.md"]
)
def test_the_commands_on_a_page_parse(page, monkeypatch):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.S)
    commands = [shlex.split(line, comments=True) for line in "".join(blocks).splitlines() if line.startswith("acktr ")]
    for command in main._COMMANDS.values():
        monkeypatch.setattr(command, "run", lambda arguments: 0)
    assert {main.main(words[1:]) for words in commands} == {0}
