"""Logging to Weights & Biases, offline. Nothing leaves the machine until you run `wandb sync`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import acktr
from acktr.callbacks import Callback
from acktr.runners.evaluation import Evaluation


class Logging(Callback):
    def __init__(self, run: Any) -> None:
        self.run = run

    def on_update(self, agent: acktr.ACKTR, report: acktr.UpdateReport) -> None:
        self.run.log({"return": agent.recent_return, "entropy": report.entropy}, step=agent.steps)

    def on_evaluation(self, agent: acktr.ACKTR, evaluation: Evaluation) -> None:
        self.run.log({"eval/return": evaluation.mean_return}, step=agent.steps)


def main(folder: Path = Path("runs/wandb-example"), steps: int = 20_000) -> Path:
    os.environ["WANDB_ERROR_REPORTING"] = "false"  # read on import; offline mode alone leaves it on
    import wandb

    folder.mkdir(parents=True, exist_ok=True)
    private = wandb.Settings(x_disable_meta=True, x_disable_stats=True, x_disable_machine_info=True, console="off")
    with (
        acktr.ACKTR("CartPole-v1", eval_every=steps // 2) as agent,
        wandb.init(project="acktr", mode="offline", dir=folder, config=asdict(agent.settings), settings=private) as run,
    ):
        agent.learn(steps, callbacks=Logging(run))
    wandb.teardown()
    return Path(run.dir).parent


if __name__ == "__main__":
    main()
