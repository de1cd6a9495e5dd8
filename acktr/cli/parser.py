"""argparse, taking dashes or underscores, and answering a wrong flag with the right one."""

import argparse
import difflib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from acktr.config.foreign import foreign_advice
from acktr.config.parsing import canonical_name, parse_count
from acktr.errors import InputError


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    @property
    def actions(self) -> list[argparse.Action]:
        return self._actions

    def flags(self) -> dict[str, str]:
        """Return how each argument is typed, by its keyword in Python."""
        typed = {each.dest: each.option_strings[0] for each in reversed(self.actions) if each.option_strings}
        typed |= {"env": "--env ENV"} if "env" in typed else {}
        positional = {action.dest for action in self.actions if not action.option_strings}
        return typed | ({"env": "an id for ENV"} if positional & {"env", "envs"} else {})

    def parse(self, typed_words: Sequence[str]) -> argparse.Namespace:
        words, known = list(typed_words), self._option_string_actions
        for index, word in enumerate(words):
            if word.startswith("--") and word != "--":
                typed, equals, value = word.partition("=")
                flag = typed.replace("_", "-")
                if flag not in known:
                    value = value if equals else [*words, "VALUE"][index + 1]
                    advice = foreign_advice(canonical_name(flag), value) if "--num-envs" in known else ""
                    raise InputError(f"`{self.prog}` has no flag {typed}.{advice or _nearest(flag, known)}")
                words[index] = flag + equals + value
        return self.parse_args(_with_negative_values_attached(words))


def _nearest(flag: str, known: Iterable[str]) -> str:
    """The dashes are left out of the comparison, where they would make any two short flags look alike."""
    names = [name.removeprefix("--") for name in known if name.startswith("--")]
    typed = flag.removeprefix("--").lower()
    begun = [name for name in names if name.startswith(f"{typed}-")]
    near = difflib.get_close_matches(typed, names, n=1, cutoff=0.8) or (begun if len(begun) == 1 else [])
    return f" Did you mean '--{near[0]}'?" if near else ""


def _with_negative_values_attached(words: list[str]) -> list[str]:
    """argparse would take -1e-3 for a flag."""
    joined: list[str] = []
    for word in words:
        if (
            joined
            and joined[-1].startswith("--")
            and "=" not in joined[-1]
            and word[:1] == "-"
            and word[1:2] in set("0123456789.")
        ):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def count(name: str, minimum: int) -> Callable[[str], int]:
    """Return an argparse type for whole numbers as people type them."""

    def parse(text: str) -> int:
        try:
            return parse_count(name, text, minimum)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error).removesuffix(".")) from None

    return parse


def add_agent_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="DIR", help="a run directory, or a saved agent")
    parser.add_argument("--best", action="store_true", help="the run's best agent in evaluation, instead of its last")
    add_trust_arguments(parser)


def add_trust_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--allow-pickle", action="store_true", help="let a file that you trust run its stored code")
    import_help = "let a run or a config file that you trust import this module from the current folder"
    parser.add_argument("--allow-import", action="append", metavar="MODULE", help=import_help)


def add_episode_arguments(parser: argparse.ArgumentParser, episodes: int) -> None:
    parser.add_argument(
        "--episodes", type=count("episodes", 1), default=episodes, metavar="N", help="default: %(default)s"
    )
    parser.add_argument("--seed", type=count("seed", 0), default=0, metavar="N", help="of the first episode")
    parser.add_argument("--stochastic", action="store_true", help="sample actions instead of taking the most likely")
    parser.add_argument(
        "--max-steps", type=count("max-steps", 1), metavar="N", help="cut an episode here (default: 27,000)"
    )
    parser.add_argument("--env", help="play this environment instead of the one it was trained on")
    keywords_help = "keywords for gymnasium.make, on top of those that it was trained with"
    parser.add_argument("--env-kwargs", nargs="+", action="extend", metavar="KEY=VALUE", help=keywords_help)


def add_curve_arguments(parser: argparse.ArgumentParser, column: str, episodes: int) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="DIR", help="runs, folders of runs, or monitor files")
    y_help = (
        f"return, length, eval, eval/NAME, success_rate, success_once_rate or any logged column (default: {column})"
    )
    parser.add_argument("--y", metavar="COLUMN", help=y_help)
    window_help = f"values to average (default: {episodes} episodes, or one row of another log)"
    parser.add_argument("--window", type=count("window", 1), metavar="N", help=window_help)
    skip_help = "divides the episode lengths of other toolkits (default: 4 for Stable-Baselines3 on NoFrameskip games)"
    parser.add_argument("--frame-skip", type=count("frame-skip", 1), metavar="N", help=skip_help)
