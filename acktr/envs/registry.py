"""Environment ids and wrapper names, looked up with errors that say what to type instead."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from acktr.config.keywords import literal_of
from acktr.envs.backends import pool
from acktr.envs.backends.atari import register_games
from acktr.envs.local_modules import import_advice
from acktr.errors import InputError, suggestion

_EXTRAS = {"envpool": "envpool", "Box2D": "box2d", "pettingzoo": "pettingzoo"}  # by the package that each installs


class ForeignSpec(EnvSpec):
    """An id outside Gymnasium's registry, such as one of PettingZoo's. Its entry point makes the whole environment."""


class PoolSpec(ForeignSpec):
    """One of EnvPool's ids."""


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence notices about versions and MuJoCo's model files."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        warnings.filterwarnings("ignore", module="gymnasium.envs.mujoco|mujoco")
        yield


def find_spec(env_id: str) -> EnvSpec:
    """Return the registration of `Name-v0` or `module:Name-v0`: Gymnasium's, or else PettingZoo's or EnvPool's.

    An id that Gymnasium has retired is refused. `envpool:Name-v0` is EnvPool's in any case.
    """
    module, _, name = env_id.rpartition(":")
    if module == "envpool" and name in pool.task_ids():
        return _pool_spec(name)
    if module:
        _import(module, env_id)
    if name not in gymnasium.registry and (multi_agent := _find_multi_agent(module, name)) is not None:
        return multi_agent
    if name not in gymnasium.registry:
        register_games()
    spec = gymnasium.registry.get(name)
    if spec is not None and not getattr(spec.entry_point, "__name__", "").startswith("_raise"):
        return spec
    version, newest = _split_id(name)[1], _newest(name, gymnasium.registry)
    if newest and 0 <= version < _split_id(newest)[1]:
        raise InputError(f"The environment {name} is retired. Use {newest}.")
    pool_ids = pool.task_ids() if module in ("", "envpool") else []
    if spec is None and name in pool_ids:
        return _pool_spec(name)
    if (newest := newest or _newest(name, pool_ids)) and newest != name:
        problem = "needs a version" if version < 0 else "does not exist"
        raise InputError(f"The environment {name} {problem}. Use {newest}.")
    known = {*gymnasium.registry, *_registered_multi_agent(), *pool_ids} - {name}
    hint = suggestion(name, known) or " For your own, give module:Name-v0."
    if not (module or pool.is_installed()):
        hint += " DeepMind Control, Fetch and EnvPool's other tasks need `pip install 'acktr[envpool]'`."
    raise InputError(f"There is no environment {name!r}.{hint}")


def _split_id(name: str) -> tuple[str, int]:
    """Return an id without its version, and the version, which is -1 if it has none."""
    stem, marker, version = name.rpartition("-v")
    return (stem, int(version)) if marker and version.isdecimal() else (name, -1)


def _newest(name: str, known: Iterable[str]) -> str | None:
    stem = _split_id(name)[0]
    return max((other for other in known if _split_id(other)[0] == stem), key=_split_id, default=None)


def _pool_spec(name: str) -> PoolSpec:
    return PoolSpec(name, functools.partial(pool.PoolEnv, name))


def _find_multi_agent(package: str, name: str) -> ForeignSpec | None:
    """Look in PettingZoo's registry, and for a module of the package that has a `parallel_env`."""
    if name in _registered_multi_agent():
        return ForeignSpec(name, functools.partial(sys.modules["pettingzoo"].make, "parallel", name))
    path = f"{package}.{name}"
    if hasattr(sys.modules.get(package), "__path__") and name.isidentifier() and importlib.util.find_spec(path):
        make = getattr(_import(path, path), "parallel_env", None)
        return make and ForeignSpec(name, make)
    return None


def _registered_multi_agent() -> Collection[str]:
    return getattr(sys.modules.get("pettingzoo"), "parallel_registry", ())


def family_of(spec: EnvSpec) -> str:
    """Return "atari", "mujoco" or "control"."""
    if isinstance(spec, PoolSpec):
        return "mujoco" if pool.package_of(spec.id).startswith(pool.MUJOCO) else "control"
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
        advice = install_advice(error) or import_advice(error)
        raise InputError(f"Cannot import {module!r} for {wanted}: {error}. {advice}") from None


def install_advice(error: BaseException) -> str | None:
    """Return the command for the extra whose absence caused an error, if one did."""
    cause = error if isinstance(error, ImportError) else error.__cause__
    extra = _EXTRAS.get(str(cause.name).partition(".")[0]) if isinstance(cause, ModuleNotFoundError) else None
    return extra and f"Install it with `pip install 'acktr[{extra}]'`."
