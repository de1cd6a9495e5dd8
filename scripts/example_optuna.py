"""Searching settings with Optuna, which stops the trials that fall behind."""

import optuna

import acktr
from acktr.callbacks import Callback
from acktr.runners.evaluation import Evaluation


class Pruning(Callback):
    def __init__(self, trial: optuna.Trial) -> None:
        self.trial, self.score = trial, float("nan")

    def on_evaluation(self, agent: acktr.ACKTR, evaluation: Evaluation) -> None:
        self.score = evaluation.mean_return
        self.trial.report(self.score, agent.steps)
        if self.trial.should_prune():
            raise optuna.TrialPruned


def main(trials: int = 12, steps: int = 8192) -> optuna.Study:
    def objective(trial: optuna.Trial) -> float:
        max_kl = trial.suggest_float("max_kl", 1e-7, 1e-1, log=True)
        pruning = Pruning(trial)
        # Seeds from 100 up, so that those which you report have played no part in the choice.
        with acktr.ACKTR("CartPole-v1", max_kl=max_kl, seed=100, eval_every=steps // 4, eval_episodes=5) as agent:
            agent.learn(steps, callbacks=pruning)
        return pruning.score

    sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.MedianPruner(n_startup_trials=1)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.enqueue_trial({"max_kl": acktr.Settings().max_kl})  # the default is the one to beat
    study.optimize(objective, trials)
    print(f"The best of {trials} trials scored {study.best_value:.0f}, with {study.best_params}.")
    return study


if __name__ == "__main__":
    main()
