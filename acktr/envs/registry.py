"""Environment ids and wrapper names, looked up with errors that say what to type instead."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from acktr.config.keywords import literal_of
from acktr.envs.backends.atari import register_games
from acktr.envs.local_modules import import_advice
from acktr.errors import InputError, suggestion


class MultiAgentSpec(EnvSpec):
    """A parallel environment of PettingZoo's. Its entry point makes all of it."""


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence notices about versions and MuJoCo's model files."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        warnings.filterwarnings("ignore", module="gymnasium.envs.mujoco|mujoco")
        yield


def find_spec(env_id: str) -> EnvSpec:
    """Return the registration of `Name-v0` or `module:Name-v0`, of Gymnasium's or PettingZoo's."""
    module, _, name = env_id.rpartition(":")
    if module:
        _import(module, env_id)
    if name not in gymnasium.registry and (team := _find_multi_agent(module, name)) is not None:
        return team
    if name not in gymnasium.registry:
        register_games()
    stem, marker, version = name.rpartition("-v")
    stem = stem if marker and version.isdigit() else name
    versions = [spec for spec in gymnasium.registry.values() if spec.id.rpartition("-v")[0] == stem]
    newest = max(versions, key=lambda spec: spec.version or 0, default=None)
    spec = gymnasium.registry.get(name)
    retired = spec is not None and getattr(spec.entry_point, "__name__", "").startswith("_raise")
    if spec is not None and not retired:
        return spec
    if newest is not None and newest is not spec:
        problem = (
            "needs a version"
            if stem == name
            else "is retired"
            if int(version) < (newest.version or 0)
            else "does not exist"
        )
        raise InputError(f"The environment {name} {problem}. Use {newest.id}.")
    hint = (
        suggestion(name, {*gymnasium.registry, *_registered_multi_agent()} - {name})
        or " For your own, give module:Name-v0."
    )
    raise InputError(f"There is no environment {name!r}.{hint}")


def _find_multi_agent(package: str, name: str) -> MultiAgentSpec | None:
    """Look in PettingZoo's registry, and for a module of the package that has a `parallel_env`."""
    if name in _registered_multi_agent():
        return MultiAgentSpec(name, functools.partial(sys.modules["pettingzoo"].make, "parallel", name))
    path = f"{package}.{name}"
    if hasattr(sys.modules.get(package), "__path__") and name.isidentifier() and importlib.util.find_spec(path):
        make = getattr(_import(path, path), "parallel_env", None)
        return make and MultiAgentSpec(name, make)
    return None


def _registered_multi_agent() -> Collection[str]:
    return getattr(sys.modules.get("pettingzoo"), "parallel_registry", ())


def family_of(spec: EnvSpec) -> str:
    """Return "atari", "mujoco" or "control"."""
    entry_point = spec.entry_point if isinstance(spec.entry_point, str) else ""
    if entry_point.startswith("ale_py."):
        return "atari"
    return "mujoco" if entry_point.startswith("gymnasium.envs.mujoco") else "control"


def find_wrapper(text: str) -> Callable[[gymnasium.Env], gymnasium.Env]:
    """Return the wrapper for `Name`, `module:Name` or either with literals, as in `ClipReward(max_reward=1)`."""
    path, bracket, rest = text.partition("(")
    module_name, _, name = path.strip().replace(":", ".").rpartition(".")
    module = _import(module_name or "gymnasium.wrappers", text)
    wrapper = getattr(module, name, None)
    # Only wrapper classes, because this text can come from a saved agent.
    if not (isinstance(wrapper, type) and issubclass(wrapper, gymnasium.Wrapper)):
        raise InputError(
            f"{module.__name__} has no Gymnasium wrapper {name!r}.{suggestion(name, set(dir(module)) - {name})}"
        )
    try:
        call = ast.parse(f"f({rest}" if bracket else "f()", mode="eval").body
        if not isinstance(call, ast.Call):
            raise ValueError
        arguments = [literal_of(node) for node in call.args]
        keywords = {str(keyword.arg): literal_of(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError):
        raise InputError(f"Cannot read the arguments of the wrapper {text!r}. Write Name(key=1, other='a').") from None
    return functools.partial(_wrap, wrapper, arguments, keywords)


def _wrap(wrapper: type, arguments: list[Any], keywords: dict[str, Any], env: gymnasium.Env) -> gymnasium.Env:
    try:
        return wrapper(env, *arguments, **keywords)
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(f"The wrapper {wrapper.__name__} cannot be applied: {error}") from None


def _import(module: str, wanted: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"Cannot import {module!r} for {wanted}: {error}. {import_advice(error)}") from None
