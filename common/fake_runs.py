"""Run directories with made-up logs, for what only reads them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from acktr.config.files import config_text, resolve_settings
from acktr.config.parsing import parse_settings

FOREIGN_HEADER = '#{"t_start": 100.0, "env_id": "Game-v0"}\n'


def write_monitor(folder: Path, text: str, name: str = "monitor.csv") -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text.encode())
    return folder


def write_run(
    folder: Path, returns: Sequence[float], env: str = "A-v0", planned: int | None = None, **settings: Any
) -> Path:
    """Write a run in which an episode of 5 steps ends every second, and a second is 10 steps."""
    write_monitor(folder, "r,l,t\n" + "".join(f"{value},5,{t}\n" for t, value in enumerate(returns, 1)))
    rows = "".join(f"{10 * t},{t},{t},{1 / t}\n" for t in range(1, len(returns) + 1))
    (folder / "progress.csv").write_text("steps,seconds,episodes,entropy\n" + rows)
    resolved = resolve_settings("control", parse_settings(settings))
    (folder / "config.toml").write_text(config_text(env, planned or max(10 * len(returns), 1), resolved))
    return folder
