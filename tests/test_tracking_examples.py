"""The examples of docs/experiments.md, cut short."""

import optuna

from scripts import example_mlflow, example_optuna, example_wandb


def test_optuna_prunes_a_trial_that_falls_behind():
    first, second = example_optuna.main(trials=2, steps=4096).trials
    assert (first.state, second.state) == (optuna.trial.TrialState.COMPLETE, optuna.trial.TrialState.PRUNED)
    assert list(first.intermediate_values) == [1024, 2048, 3072, 4096]
    assert len(second.intermediate_values) < 4


def test_wandb_gets_the_settings_and_the_curves_offline(tmp_path, monkeypatch):
    for name in ("CONFIG", "DATA", "CACHE"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    run = example_wandb.main(tmp_path, steps=1024)
    (log,) = run.glob("*.wandb")
    assert run.name.startswith("offline-run")
    assert all(name in log.read_bytes() for name in (b"max_kl", b"entropy", b"eval/return"))


def test_mlflow_gets_the_settings_and_the_curves_offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client, run_id = example_mlflow.main(tmp_path, steps=1024)
    assert client.get_run(run_id).data.params["max_kl"] == "0.005"
    assert [point.step for point in client.get_metric_history(run_id, "eval/return")] == [512, 1024]
