"""Which code a command may take from the current folder: what the user typed, and `--allow-import`."""

import argparse
import contextlib
import importlib.util
import os
import re
from collections.abc import Iterable
from pathlib import Path

from acktr.cli.parser import items
from acktr.envs import local_modules

_UNPICKLERS = ("acktr", "cloudpickle", "__main__")  # the packages that import what a pickle names


def add_trust_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--allow-pickle", action="store_true", help="let a file that you trust run its stored code")
    import_help = "let a run or a config file that you trust import this module from the current folder"
    parser.add_argument("--allow-import", action="append", metavar="MODULE", help=import_help)


def allowed(arguments: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    _pin_glfw()
    return local_modules.allowing(named(arguments), _UNPICKLERS if vars(arguments).get("allow_pickle") else ())


def flags(arguments: argparse.Namespace) -> str:
    """Return the flags that let `acktr resume` run the same code."""
    local = [name for name in named(arguments) if local_modules.is_local(name)]
    return f" --allow-import {','.join(local)}" * bool(local) + " --allow-pickle" * arguments.allow_pickle


def modules_of(wrappers: Iterable[str]) -> list[str]:
    """Return the packages that `module:Name(...)` and `module.Name(...)` name."""
    return [found[1] for wrapper in wrappers if (found := re.match(r"\s*([\w-]+)[.:]", wrapper))]


def named(arguments: argparse.Namespace) -> tuple[str, ...]:
    typed = vars(arguments)
    ids = items([typed.get("env") or "", *(typed.get("envs") or ())])
    names = modules_of([*(each for each in ids if ":" in each), *(typed.get("wrappers") or ())])
    return tuple(dict.fromkeys([*names, *(name.partition(".")[0] for name in items(typed.get("allow_import") or ()))]))


def _pin_glfw() -> None:
    """MuJoCo imports glfw, which unless it is told its library runs Python in the current folder to search there."""
    spec = importlib.util.find_spec("glfw")
    session = "wayland" if os.environ.get("XDG_SESSION_TYPE") == "wayland" else "x11"
    for package in map(Path, (spec and spec.submodule_search_locations) or ()):
        variant = package / os.environ.get("PYGLFW_LIBRARY_VARIANT", session).lower()
        for library in [*package.glob("libglfw*"), *variant.glob("libglfw*")]:
            os.environ.setdefault("PYGLFW_LIBRARY", str(library))
