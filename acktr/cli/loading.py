"""What `eval`, `play` and `export` share: opening the agent, and playing episodes with it."""

import argparse
import contextlib
from typing import TYPE_CHECKING, Any

from acktr.cli.startup import load_tensorflow
from acktr.config.parsing import parse_settings
from acktr.envs.infos import SUCCESS_KEYS
from acktr.storage import agent_file
from acktr.storage.directory import find_agent

if TYPE_CHECKING:
    from acktr.agent import ACKTR
    from acktr.runners.evaluation import Evaluation


def load_agent(arguments: argparse.Namespace) -> "ACKTR":
    path = find_agent(arguments.run, arguments.best)
    saved = agent_file.read(path)  # a bad file is refused before the slow import
    typed = {name: vars(arguments).get(name) for name in ("env_kwargs", "info_keys")}
    changes = parse_settings({name: words for name, words in typed.items() if words})
    if "env_kwargs" in changes and arguments.env in (None, saved.env["id"]):
        changes["env_kwargs"] = saved.settings.env_kwargs | changes["env_kwargs"]
    load_tensorflow()
    from acktr.agent import ACKTR

    return ACKTR.load(path, allow_pickle=arguments.allow_pickle, **changes)


def play_episodes(
    agent: "ACKTR", arguments: argparse.Namespace, render_mode: str | None = None, **options: Any
) -> "Evaluation":
    from acktr.compute.chatter import without_chatter
    from acktr.runners.evaluation import MAX_STEPS, evaluate

    arguments.max_steps = arguments.max_steps or MAX_STEPS
    with without_chatter():
        env = (
            agent.env_maker.make_other(arguments.env, agent.settings, agent.observation_space, render_mode)
            if arguments.env
            else agent.make_env(render_mode)
        )
    with contextlib.closing(env):
        return evaluate(
            agent,
            arguments.episodes,
            deterministic=not arguments.stochastic,
            seed=arguments.seed,
            max_steps=arguments.max_steps,
            env=env,
            **options,
        )


def describe(result: "Evaluation", max_steps: int) -> str:
    count = len(result.returns)
    text = f"Mean return {result.mean_return:,.2f} ± {result.std_return:,.2f} over {count} episode{'s' * (count > 1)}."
    if result.success_rate is not None:
        text += f" Success rate {result.success_rate:.0%}."
    if result.success_once_rate is not None:
        text += f" Success at any step {result.success_once_rate:.0%}."
    text += "".join(f" Mean {key} {mean:,.4g}." for key, mean in result.mean_info.items() if key not in SUCCESS_KEYS)
    return f"{text} {sum(result.cut)} cut at {max_steps:,} steps." if any(result.cut) else text
