"""The errors that the package raises on purpose."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A setting, name or file given by the user is wrong. The command line exits with status 2."""


class CheckpointError(InputError):
    """A file is not a saved agent that this release can open."""


class RunError(RuntimeError):
    """Training cannot go on. The command line exits with status 1."""


class EnvError(RunError):
    """An environment raised, died, hung or returned something that is not a number."""


class SettingWarning(UserWarning):
    """Something that the user gave has no effect, or not the one that they may expect."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the known word nearest to `word`, or "" if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.7)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Raise an InputError that lists the choices, unless `value` is one of them."""
    choices = list(choices)
    if value not in choices:
        hint = suggestion(str(value), choices)
        raise InputError(f"{name} is {value!r}, but must be one of {', '.join(choices)}.{hint}")
