"""What seems wrong with a run, and what to try. Each check gives a finding or None.

A finding should be rare on a run that went well, so each asks for a change that is both large and beyond the noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import gymnasium
import numpy as np
import pandas as pd

from acktr.compute.cores import usable_cores
from acktr.config.files import resolve_settings
from acktr.config.settings import Settings, family_of_preset
from acktr.config.upgrades import upgraded
from acktr.envs.infos import one_number
from acktr.errors import InputError
from acktr.storage.directory import RunConfig, RunDirectory, as_word
from acktr.storage.tables import read_table

if TYPE_CHECKING:
    from acktr.agent import ACKTR

_FEWEST_EPISODES = 10  # in any mean that is compared
_PLAYED_EPISODES = 10
_COLUMNS = ("entropy", "explained_variance", "skipped_steps", "env_seconds")


class Finding(NamedTuple):
    name: str
    evidence: str
    advice: str  # its first code span is the likeliest cure: flags for `acktr train`, or a command

    def __str__(self) -> str:
        return f"{self.name.replace('_', ' ').capitalize()}: {self.evidence}\n  {self.advice}"


@dataclass(frozen=True)
class RunLog:
    path: Path
    settings: Settings
    planned_steps: int
    progress: pd.DataFrame
    returns: np.ndarray  # of the training episodes, in order
    lengths: np.ndarray

    @classmethod
    def read(cls, path: Path) -> Self:
        if not (file := RunDirectory(path).config).is_file():
            raise InputError(f"{path} is not a run directory: it has no {file.name}. A diagnosis needs a run's logs.")
        config = RunConfig.read(file)
        settings = resolve_settings("control", upgraded(config.settings) if config.is_record else config.settings)
        progress = read_table(path / "progress.csv", ["steps", "seconds"], _COLUMNS).rows
        if progress.empty:
            raise InputError(f"{path} has logged no step yet.")
        episodes = read_table(path / "monitor.csv", ["r", "l"]).rows
        progress = progress.reindex(columns=["steps", "seconds", *_COLUMNS])
        return cls(path, settings, config.steps or 0, progress, episodes["r"].to_numpy(), episodes["l"].to_numpy())

    @property
    def steps(self) -> int:
        return int(self.progress["steps"].iloc[-1])

    @property
    def horizon(self) -> float:
        """How many steps ahead the agent looks by now, which is fewer while γ still rises."""
        s = self.settings
        if s.replay:
            pace = s.pace(self.planned_steps)
            idle = 0 if s.head_start else pace.warmup_steps
            critic_steps = max(self.steps - idle, 0) / pace.steps_per_update
        else:
            updates = self.steps / (s.num_envs * s.rollout_length(self.planned_steps))
            critic_steps = updates * (1 if s.shared_trunk else s.critic_steps)
        gamma = s.gamma_after(critic_steps)
        return 1 / (1 - gamma) if gamma < 1 else math.inf

    def between(self, first: float, last: float) -> np.ndarray:
        """Return the returns of the episodes that ended between these shares of the run."""
        ends = np.cumsum(self.lengths) / max(self.lengths.sum(), 1)
        return self.returns[(first < ends) & (ends <= last)]

    def column(self, name: str, first: float = 0, last: float = 1) -> pd.Series:
        shares = self.progress["steps"] / max(self.steps, 1)
        return self.progress[name][(first <= shares) & (shares <= last)].dropna()

    def smoothed(self) -> np.ndarray:
        """Return the mean of every run of episodes that is a twentieth of them."""
        return pd.Series(self.returns).rolling(self.window).mean().dropna().to_numpy()

    @property
    def window(self) -> int:
        return max(_FEWEST_EPISODES, len(self.returns) // 20)

    @property
    def span(self) -> float:
        """How far apart the best and the worst of those means are. It is the scale of what matters."""
        return float(np.ptp(smoothed)) if len(smoothed := self.smoothed()) else 0.0

    def shorter_steps(self) -> str:
        s = self.settings
        if s.optimizer == "kfac":
            return f"--max-kl {min(s.max_kl / 4, resolve_settings(s.preset, {}).max_kl):.2g}"
        return f"--{s.optimizer}-learning-rate {getattr(s, f'{s.optimizer}_learning_rate') / 4:.2g}"


def from_logs(run: RunLog) -> list[Finding]:
    return [finding for check in _CHECKS if (finding := check(run))]


def with_play(findings: list[Finding], run: RunLog, agent: "ACKTR") -> list[Finding]:
    """Add what shows only when the agent plays."""
    from acktr.runners.evaluation import evaluate

    env = agent.make_env()
    try:
        watched = _Watched(env, agent) if isinstance(env, gymnasium.Env) else None
        greedy = np.array(evaluate(agent, _PLAYED_EPISODES, env=watched).returns)
    finally:
        env.close()
    sampled = np.array(evaluate(agent, _PLAYED_EPISODES, deterministic=False).returns)
    more = [_greedy_play_is_worse(run, greedy, sampled)]
    if watched is not None:
        more += [_actions_at_bounds(run, np.concatenate(watched.sides)), _early_gain(run, watched.rewards)]
    return list({finding.name: finding for finding in [*findings, *more] if finding}.values())


def _exceeds(higher: np.ndarray, lower: np.ndarray, gap: float, errors: float) -> bool:
    """Whether one mean is above the other by the gap, and by that many standard errors."""
    if min(len(higher), len(lower)) < _FEWEST_EPISODES:
        return False
    error = math.sqrt(higher.var(ddof=1) / len(higher) + lower.var(ddof=1) / len(lower))
    return bool(higher.mean() - lower.mean() > max(gap, errors * error))


def _shown(number: Any) -> str:
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.3g}"


# From the logs


def _no_return_differed(run: RunLog) -> Finding | None:
    if len(run.returns) < _FEWEST_EPISODES or np.ptp(run.returns):
        return None
    evidence = f"all {len(run.returns):,} episodes returned {_shown(run.returns[0])}, so no action looked better."
    further = f"--action-repeat {4 * run.settings.action_repeat}" if run.settings.replay else "--preset replay"
    advice = (
        f"If there is a reward to find, `{further}` explores further. Or give recorded episodes, or reward progress."
    )
    return Finding("no_return_differed", evidence, advice)


def _still_improving(run: RunLog) -> Finding | None:
    before, last = run.between(0.6, 0.8), run.between(0.8, 1)
    if not _exceeds(last, before, 0.15 * run.span, 3):
        return None
    evidence = f"the return rose from {_shown(before.mean())} to {_shown(last.mean())} in the last fifth of the steps."
    longer = "" if run.steps < run.planned_steps else f" --steps {3 * (run.planned_steps or run.steps)}"
    return Finding("still_improving", evidence, f"Train on with `acktr resume {as_word(run.path)}{longer}`.")


def _fell_from_its_best(run: RunLog) -> Finding | None:
    if not len(smoothed := run.smoothed()):
        return None
    best, last = run.returns[smoothed.argmax() :][: run.window], run.returns[-run.window :]
    if not _exceeds(best, last, run.span / 3, 5):
        return None
    share = run.lengths[: smoothed.argmax() + run.window].sum() / run.lengths.sum()
    evidence = f"the return was {_shown(best.mean())} at {share:.0%} of the run, and is {_shown(last.mean())} now."
    advice = f"Take shorter steps with `{run.shorter_steps()}`. `--eval-every {run.steps // 20}` keeps the best agent."
    return Finding("fell_from_its_best", evidence, advice)


def _certain_early(run: RunLog) -> Finding | None:
    """From replay the entropy is held up. On-policy it is near 0 for good only if the actions are discrete."""
    first, later = run.column("entropy").head(1).sum(), run.column("entropy", 0.2)
    if run.settings.replay or later.empty or not 0 <= later.min() <= later.quantile(0.9) < 0.02 * first:
        return None
    evidence = f"the entropy began at {first:.2f}, and was about {later.median():.1g} after a fifth of the run."
    s = run.settings
    flags = f"{run.shorter_steps()} --entropy-coef {max(4 * s.entropy_coef, 0.1):.2g} --entropy-decay 2"
    return Finding("certain_early", evidence, f"If a better policy exists, explore for longer with `{flags}`.")


def _critic_explains_nothing(run: RunLog) -> Finding | None:
    """Its targets end in its own values, which explain a little. Equal returns leave nothing to explain."""
    explained, returns = run.column("explained_variance", 0.5), run.between(0.5, 1)
    if explained.empty or len(returns) < _FEWEST_EPISODES or explained.median() > 0.25:
        return None
    if np.mean(returns != np.median(returns)) < 0.25 or run.settings.lstm_size:
        return None
    evidence = f"in the second half of the run it explained {max(explained.median(), 0):.0%} of the returns' variance."
    advice = "If an observation lacks what matters, add memory with `--lstm-size 64`, or frames with `--frame-stack 4`."
    return Finding("critic_explains_nothing", evidence, advice)


def _long_episodes(run: RunLog) -> Finding | None:
    """A game is long, but pays for each move within seconds."""
    length = np.median(run.lengths[-run.window :]) if len(run.lengths) else 0
    if length < 20 * run.horizon or family_of_preset(run.settings.preset) == "atari":
        return None
    return _short_horizon(run, length, f"episodes last {length:,.0f} steps")


def _short_horizon(run: RunLog, length: float, seen: str) -> Finding:
    """On-policy the advantages must reach further too, and a batch should hold whole episodes."""
    s, flags = run.settings, f"--gamma {1 - 10.0 ** -math.ceil(math.log10(length) + 0.1):.7g}"
    if not s.replay and length > 4 * s.rollout_steps:
        flags += f" --gae-lambda 0.98 --num-envs 4 --rollout-steps {min(length, 1000):.0f}"
        flags += "" if s.shared_trunk else " --critic-steps 20"
    evidence = f"{seen}, and the agent looks only about {run.horizon:,.0f} steps ahead."
    return Finding("short_horizon", evidence, f"If an action pays off later than that, look further with `{flags}`.")


def _skipped_steps(run: RunLog) -> Finding | None:
    if not (skipped := run.column("skipped_steps").tail(1).sum()):
        return None
    evidence = f"{skipped:,.0f} gradient step(s) were left out, since the loss or the curvature was not finite."
    flags = run.shorter_steps() if run.settings.normalize_observations else "--normalize-observations true"
    return Finding("skipped_steps", evidence, f"Try `{flags}`, and look for overflow in any network of your own.")


def _slow_environment(run: RunLog) -> Finding | None:
    s, shares = run.settings, (run.progress["env_seconds"] / run.progress["seconds"].diff()).dropna()
    share = shares.median() if len(shares) and run.progress["seconds"].iloc[-1] > 10 else 0  # tracing takes a few rows
    workers = min(len(usable_cores()), s.num_envs)
    cures = [f"step it in parallel with `--workers {workers}`"] * (
        s.backend == "gymnasium" and workers > max(s.workers, 1)
    )
    cures += ["learn more from each step with `--preset replay`"] * (not s.replay)
    if share < 0.9 or not cures:
        return None
    advice = ", or ".join(cures)
    return Finding("slow_environment", f"it took {share:.0%} of the time.", f"{advice[0].upper()}{advice[1:]}.")


_CHECKS: tuple[Callable[[RunLog], Finding | None], ...] = (
    *(_skipped_steps, _no_return_differed, _fell_from_its_best, _certain_early),
    *(_critic_explains_nothing, _long_episodes, _still_improving, _slow_environment),
)


# From playing


class _Watched(gymnasium.Wrapper):
    """Keeps each episode's rewards, and for each continuous action ±1 if it is near a bound, or else 0."""

    def __init__(self, env: gymnasium.Env, agent: "ACKTR") -> None:
        super().__init__(env)
        self._codec = agent.policy.actions
        self.rewards: list[list[float]] = []
        self.sides: list[np.ndarray] = []

    def reset(self, **keywords: Any) -> Any:
        self.rewards.append([])
        return self.env.reset(**keywords)

    def step(self, action: Any) -> Any:
        scaled = self._codec.encode(action, 1)["continuous"][:, self._codec.bounded]
        self.sides.append(np.sign(scaled) * (np.abs(scaled) > 0.98))
        result = self.env.step(action)
        self.rewards[-1].append(one_number(result[1]))
        return result


def _greedy_play_is_worse(run: RunLog, greedy: np.ndarray, sampled: np.ndarray) -> Finding | None:
    if not _exceeds(sampled, greedy, run.span / 4, 3):
        return None
    evidence = f"the most likely actions score {_shown(greedy.mean())}, and sampled ones {_shown(sampled.mean())}."
    advice = (
        f"Sample, as in `acktr eval {as_word(run.path)} --stochastic`. "
        "If states that need different actions look alike, train with `--frame-stack 4`."
    )
    return Finding("greedy_play_is_worse", evidence, advice)


def _actions_at_bounds(run: RunLog, sides: np.ndarray) -> Finding | None:
    """A good policy may often be at a bound, now one and now the other. A stuck one hardly ever leaves them."""
    stuck = int(np.sum((np.abs(sides.mean(0)) > 0.95) | (np.abs(sides).mean(0) > 0.99)))
    if not stuck or stuck < sides.shape[1] / 2:
        return None
    evidence = f"{stuck} of {sides.shape[1]} continuous actions are at a bound in over 95% of the steps."
    advice = f"If that is not the best there is, the actor outran the critic. Try `{run.shorter_steps()}`."
    return Finding("actions_at_bounds", evidence, advice)


def _early_gain(run: RunLog, rewards: list[list[float]]) -> Finding | None:
    """An agent that looks too few steps ahead takes a quick gain, and then stalls."""
    length, total = np.median([len(each) for each in rewards]), sum(map(sum, rewards))
    if length < 5 * run.horizon or total <= 0:
        return None
    share = sum(sum(each[: round(run.horizon)]) for each in rewards) / total
    if share < 0.5:
        return None
    seen = f"{min(share, 1):.0%} of the return comes in the first {run.horizon:,.0f} of {length:,.0f} steps"
    return _short_horizon(run, length, seen)
