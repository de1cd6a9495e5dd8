"""Logging to MLflow, in a local database. See it with `mlflow ui --backend-store-uri` and the address printed."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import acktr
from acktr.callbacks import Callback
from acktr.runners.evaluation import Evaluation


class Logging(Callback):
    def __init__(self, client: Any, run_id: str) -> None:
        self.client, self.run_id = client, run_id

    def on_update(self, agent: acktr.ACKTR, report: acktr.UpdateReport) -> None:
        self.client.log_metric(self.run_id, "return", agent.recent_return, step=agent.steps)

    def on_evaluation(self, agent: acktr.ACKTR, evaluation: Evaluation) -> None:
        self.client.log_metric(self.run_id, "eval/return", evaluation.mean_return, step=agent.steps)


def main(folder: Path = Path("runs/mlflow-example"), steps: int = 20_000) -> tuple[Any, str]:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # read on import
    import mlflow

    folder.mkdir(parents=True, exist_ok=True)
    mlflow.set_tracking_uri(f"sqlite:///{folder.absolute() / 'mlflow.db'}")
    client = mlflow.MlflowClient()
    with acktr.ACKTR("CartPole-v1", eval_every=steps // 2) as agent, mlflow.start_run() as run:
        mlflow.log_params(asdict(agent.settings))
        agent.learn(steps, callbacks=Logging(client, run.info.run_id))
    print(f"The run is in {mlflow.get_tracking_uri()}")
    return client, run.info.run_id


if __name__ == "__main__":
    main()
