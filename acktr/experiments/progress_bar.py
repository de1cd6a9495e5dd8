"""The live progress bar."""

import math

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from acktr.callbacks import Callback, describe_briefly
from acktr.protocols import Agent, Report
from acktr.runners.evaluation import Evaluation


class ProgressBar(Callback):
    def __init__(self) -> None:
        self.display = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.completed:,.0f}/{task.total:,.0f}"),
            TextColumn("{task.fields[speed]} steps/s"),
            TimeRemainingColumn(),
            TextColumn("left  return {task.fields[recent]}"),
            console=Console(stderr=True),
            refresh_per_second=2,
        )

    def on_start(self, agent: Agent) -> None:
        self._task = self.display.add_task("", total=agent.target_steps, completed=agent.steps, speed="-", recent="-")

    def on_update(self, agent: Agent, report: Report) -> None:
        speed = self.display.tasks[0].speed
        recent = "-" if math.isnan(agent.recent_return) else f"{agent.recent_return:,.2f}"
        self.display.update(self._task, completed=agent.steps, speed=f"{speed:,.0f}" if speed else "-", recent=recent)

    def on_evaluation(self, agent: Agent, evaluation: Evaluation) -> None:
        line = f"{agent.steps:>11,} steps  evaluation {describe_briefly(evaluation)}"
        self.display.console.print(line, highlight=False)
