"""argparse, taking dashes or underscores, and answering a wrong flag with the right one."""

import argparse
import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

from acktr.config.foreign import foreign_advice
from acktr.config.parsing import canonical_name, parse_count
from acktr.errors import InputError


class Command(NamedTuple):
    help: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int]  # returns the exit status


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    @property
    def actions(self) -> list[argparse.Action]:
        return self._actions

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


def items(words: Sequence[str]) -> list[str]:
    """Return the items of a list typed with spaces, commas or both."""
    return [item for word in words for item in re.findall(r"[^\s,]+", word)] or list(words)


def flags_of(command: Command) -> dict[str, str]:
    """Return how each of the command's arguments is typed, by its keyword in Python."""
    command.add_arguments(parser := Parser())
    typed = {each.dest: each.option_strings[0] for each in reversed(parser.actions) if each.option_strings}
    typed |= {"env": "--env ENV"} if "env" in typed else {}
    positional = {action.dest for action in parser.actions if not action.option_strings}
    return typed | ({"env": "an id for ENV"} if positional & {"env", "envs"} else {})
