import re
from dataclasses import fields

import pytest

from acktr.curvature.settings import KfacSettings
from common.commands import ROOT
from scripts import publish_results


@pytest.mark.parametrize("page", ["docs/optimizer.md", "docs/library.md"])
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
