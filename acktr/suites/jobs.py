"""One run of a suite, and running many of them side by side."""

import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from acktr.compute.cores import usable_cores
from acktr.config.files import read_config, resolve_settings
from acktr.config.parsing import parse_settings
from acktr.errors import InputError
from acktr.runs.curves import NO_DIFFERENCE
from acktr.runs.directory import RunDirectory
from acktr.runs.signals import stopping_on_signals
from acktr.suites.results import Result

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Job:
    """The schedules run over `budget`, so a run that is cut at `steps` is the start of the whole one."""

    preset: str
    env: str
    seed: int
    steps: int
    budget: int
    out: Path

    def __str__(self) -> str:
        return f"{self.preset} {self.env} seed {self.seed}"

    @property
    def directory(self) -> RunDirectory:
        return RunDirectory(self.out / self.preset / f"{self.env.replace('/', '_')}-seed{self.seed}")

    @property
    def result_file(self) -> Path:
        return self.directory.path / "result.json"

    @property
    def log_file(self) -> Path:
        return self.directory.path / "output.txt"

    def result(self) -> Result | None:
        """Return the result, if the run has been scored at these steps."""
        result = Result.read(self.result_file) if self.result_file.exists() else None
        return result if result and result.steps == self.steps else None

    def check_directory(self) -> None:
        """Refuse to go on with a run that is not this one."""
        settings = resolve_settings(self.preset, {"seed": self.seed, "total_steps": self.budget})
        if not self.directory.config.exists():
            return
        saved = read_config(self.directory.config)
        env, steps = saved.pop("env", None), saved.pop("steps", 0)
        found = asdict(resolve_settings(self.preset, parse_settings(saved))) | {"env": env}
        wanted = asdict(settings) | {"env": self.env}
        problems = [
            f"{name} is {found[name]!r} there, not {value!r}"
            for name, value in wanted.items()
            if (name == "seed" or name not in NO_DIFFERENCE) and found[name] != value
        ]
        problems += [f"it runs for {steps:,} steps, more than {self.steps:,}"] if steps > self.steps else []
        if problems:
            raise InputError(f"{self.directory.path} holds another run: {problems[0]}. Choose another --out.")


def run_jobs(
    jobs: Sequence[Job], at_once: int, arguments: Callable[[Job, list[int]], list[str]]
) -> tuple[list[Job], list[int]]:
    """Run Python with each job's arguments, on cores of its own. Return the jobs that failed and the signals received.

    At a signal, the runs under way save and stop, and no other begins.
    """
    cores, at_once = usable_cores(), min(at_once, len(jobs))
    free = [cores[slot::at_once] or cores for slot in range(at_once)]
    waiting, failed = list(jobs), []
    running: dict[subprocess.Popen[bytes], tuple[Job, list[int]]] = {}

    def stop() -> None:
        waiting.clear()
        for process in list(running):
            process.send_signal(signal.SIGTERM)

    with stopping_on_signals(stop) as received:
        try:
            while waiting or running:
                if waiting and free:
                    job, share = waiting.pop(0), free.pop(0)
                    running[_start(job, arguments(job, share))] = job, share
                    if received:  # it came before the new process could be told
                        stop()
                    continue
                time.sleep(_POLL_SECONDS)
                for process in [process for process in running if process.poll() is not None]:
                    job, share = running.pop(process)
                    free.append(share)
                    failed += [job] * bool(process.returncode and not received)
                    _announce(job, process.returncode, bool(received), len(waiting) + len(running))
        finally:
            stop()
    return failed, received


def _start(job: Job, arguments: list[str]) -> subprocess.Popen[bytes]:
    job.directory.path.mkdir(parents=True, exist_ok=True)
    print(f"{job}: started; its output is in {job.log_file}", file=sys.stderr, flush=True)
    with job.log_file.open("ab") as log:
        # In a session of its own, so that Ctrl-C reaches it once, through us.
        return subprocess.Popen(
            [sys.executable, *arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )


def _announce(job: Job, status: int, interrupted: bool, left: int) -> None:
    if status:
        errors = [line for line in job.log_file.read_text("utf-8", "replace").splitlines() if "rror" in line]
        outcome = "stopped" if interrupted else f"failed with status {status}. {errors[-1] if errors else ''}".strip()
    else:
        result = job.result()
        outcome = "finished" if result is None or result.score is None else f"scored {result.score:,.1f}"
    print(f"{job}: {outcome}" + ("" if interrupted else f" ({left} left)"), file=sys.stderr, flush=True)
