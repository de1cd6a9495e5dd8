"""Kills a run with SIGKILL at random moments, half of them during a save, and checks that it ends with whole logs."""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

from acktr.storage.archive import read_archive
from common.commands import finish, log_problems, logged_steps, start, wait_until


def saved_steps(run: Path) -> int:
    return read_archive(run / "agent.acktr")[0]["steps"]


def memory_problems(run: Path) -> list[str]:
    """The memory is larger than the run, so a step that any kill lost would be missing from it."""
    from acktr import ACKTR

    agent = ACKTR.load(run)
    print(f"The memory holds {agent.memory_steps:,} steps.")
    return ["the memory lacks steps"] * (agent.memory_steps != agent.steps)


def check(run: Path, kills: int, rng: random.Random, replay: bool) -> list[str]:
    task = ["Pendulum-v1", "--preset", "replay"] if replay else ["CartPole-v1"]
    command = ["train", *task, "--steps", "1G", "--out", str(run), "--checkpoint-seconds", "0.3"]
    during_saves, before = 0, 0
    for kill in range(kills):
        process = start(*command)
        # Getting past the last checkpoint shows that it resumed.
        wait_until(lambda: (run / "agent.acktr").exists() and saved_steps(run) > before, process)  # noqa: B023
        time.sleep(rng.uniform(0, 1.5))
        if kill % 2:
            wait_until(lambda: any(run.glob(".agent.acktr.*.partial")), process, interval=0.0005)
        process.kill()
        finish(process)
        interrupted = any(run.glob(".agent.acktr.*.partial"))
        during_saves += interrupted
        before, command = saved_steps(run), ["resume", str(run)]
        print(
            f"kill {kill + 1}{' during a save' * interrupted}: saved {before:,}, logged {logged_steps(run):,}",
            flush=True,
        )
    status, _, err = finish(start(*command, "--steps", before + 5000))
    if status:
        return [f"the last resume failed: {err}"]
    print(f"{kills} kills, {during_saves} of them during a save. Finished at step {saved_steps(run):,}.")
    problems = log_problems(run) + (memory_problems(run) if replay else [])
    return problems + ["no kill came during a save"] * (not during_saves)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replay", action="store_true", help="train from replay, and check the memory too")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        problems = check(Path(folder) / "run", arguments.kills, random.Random(arguments.seed), arguments.replay)
    print("\n".join(problems) or "The logs are whole.")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
