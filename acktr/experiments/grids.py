"""A sweep's choices of settings, and the folder that each one's runs get."""

import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from acktr.config.keywords import to_plain
from acktr.config.parsing import canonical_name, parse_count, parse_settings
from acktr.errors import InputError
from acktr.experiments.configs import readable
from acktr.experiments.finding import describe
from acktr.storage.directory import folder_name

KEYWORD = "env_kwargs."  # a name that starts so is one keyword of the environment
_LONGEST_FOLDER = 120
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|.""", re.S)


def read_axes(words: Sequence[str]) -> dict[str, list[Any]]:
    """Read NAME=A,B words. A word with no name has more values for the name before it."""
    typed: dict[str, list[str]] = {}
    for word in words:
        if named := re.fullmatch(r"\s*([\w.-]+)\s*=(.*)", word, re.S):
            setting, dot, key = named[1].partition(".")
            name, word = canonical_name(setting).lower() + dot + key, named[2]
            if name in typed:
                raise InputError(f"--vary has {name} twice. Give all its values once, as in {name}=A,B.")
            typed[name] = []
        elif not typed:
            raise InputError(f"--vary takes NAME=A,B, as in gamma=0.99,0.999, but got {word!r}.")
        typed[name] += _split(word)
    return {name: _values(name, texts) for name, texts in typed.items()}


def count(axes: Mapping[str, list[Any]]) -> int:
    return math.prod(map(len, axes.values()))


def choices(axes: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """The names are sorted, so that the order in which they were typed changes neither folders nor shards."""
    names = sorted(axes)
    return [dict(zip(names, values, strict=True)) for values in itertools.product(*(axes[name] for name in names))]


def applied(choice: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with the choice on top. Keywords of the environment add to those that there are."""
    keywords = {name.removeprefix(KEYWORD): value for name, value in choice.items() if name.startswith(KEYWORD)}
    keywords = settings.get("env_kwargs", {}) | choice.get("env_kwargs", {}) | keywords
    own = {name: value for name, value in choice.items() if not name.startswith(KEYWORD) and name != "steps"}
    return {**settings, **own, **({"env_kwargs": keywords} if keywords else {})}


def name_of(choice: Mapping[str, Any]) -> str:
    return describe({name: _shown(name, value) for name, value in choice.items()})


def folders_of(all_choices: Sequence[Mapping[str, Any]]) -> list[str]:
    """A name ends in a digest if it had to be changed to suit a file system, or one could take it for another."""
    names = [name_of(choice).replace(" ", "+") or "default" for choice in all_choices]
    uses = Counter(name.casefold() for name in names)

    def folder(name: str, choice: Mapping[str, Any]) -> str:
        is_unique = uses[name.casefold()] == 1
        if is_unique and name == folder_name(name) and len(name) <= _LONGEST_FOLDER:
            return name
        digest = hashlib.sha256((name if is_unique else repr(choice)).encode()).hexdigest()[:8]
        return f"{folder_name(name)[:_LONGEST_FOLDER]}-{digest}"

    return list(map(folder, names, all_choices))


def _shown(name: str, value: Any) -> Any:
    if name.startswith("env_kwargs"):
        return readable(to_plain(value))
    return "x".join(map(str, value)) if isinstance(value, tuple) else value


def _split(text: str) -> list[str]:
    """Split at the commas that are not in brackets or quotes."""
    items, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items if item.strip()]


def _values(name: str, texts: list[str]) -> list[Any]:
    if name in ("seed", "seeds"):
        raise InputError("Give seeds with --seeds, as in --seeds 0 1 2.")
    if not texts:
        raise InputError(f"--vary gives {name} no values. Write {name}=A,B.")
    values = [_value(name, text) for text in texts]
    if len({repr(value) for value in values}) < len(values):
        hint = " Write one that has commas in brackets, as in [64,64],[128,128]." * isinstance(values[0], tuple)
        raise InputError(f"--vary gives {name} the same value twice, in {','.join(texts)}.{hint}")
    return values


def _value(name: str, text: str) -> Any:
    if name == "steps":
        return parse_count(name, text, 1)
    if name.startswith(KEYWORD):
        (value,) = parse_settings({"env_kwargs": f"{name.removeprefix(KEYWORD)}={text}"})["env_kwargs"].values()
        return value
    return parse_settings({name: text})[name]
