"""One run of a suite, which ends with a score."""

from pathlib import Path
from typing import Self

from acktr.config.files import resolve_settings
from acktr.runs.jobs import Job
from acktr.suites.results import Result


class ScoredJob(Job):
    @classmethod
    def plan(cls, preset: str, env: str, seed: int, steps: int, budget: int, out: Path) -> Self:
        """The schedules run over `budget`, so a run that is cut at `steps` is the start of the whole one."""
        settings = {"preset": preset, "seed": seed, "total_steps": budget}
        resolve_settings(preset, settings)
        path = out / preset / f"{env.replace('/', '_')}-seed{seed}"
        return cls(f"{preset} {env} seed {seed}", env, steps, settings, path)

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
