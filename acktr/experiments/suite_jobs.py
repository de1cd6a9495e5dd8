"""One run of a suite, which ends with a score."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from acktr.config.files import resolve_settings
from acktr.experiments.jobs import Job
from acktr.experiments.results import Result
from acktr.experiments.suites import Suite


@dataclass(frozen=True, kw_only=True)
class ScoredJob(Job):
    env: str
    steps: int
    task: str  # the environment's id, or the suite's name for a variant of one

    @classmethod
    def plan(cls, suite: Suite, preset: str, task: str, seed: int, steps: int, out: Path) -> Self:
        """The schedules run over the suite's budget, so a run that is cut at `steps` is the start of the whole one."""
        variant = suite.variants.get(task)
        settings: dict[str, Any] = {"preset": preset, "seed": seed, "total_steps": max(steps, suite.steps)}
        settings |= {"env_kwargs": variant.env_kwargs} if variant else {}
        resolve_settings(preset, settings)
        name, path = f"{preset} {task} seed {seed}", out / preset / f"{task.replace('/', '_')}-seed{seed}"
        env = variant.env if variant else task
        return cls(name=name, env=env, steps=steps, settings=settings, path=path, task=task)

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    def result(self) -> Result | None:
        """Return the result, if the run has been scored at these steps."""
        result = Result.read(self.result_file) if self.result_file.exists() else None
        return result if result and result.steps == self.steps else None

    def outcome(self) -> str:
        result = self.result()
        return "finished" if result is None or result.score is None else f"scored {result.score:,.1f}"
