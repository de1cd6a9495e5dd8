"""Writes docs/settings.md from the settings and the presets, and docs/api.md from the public docstrings."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from dataclasses import Field, fields, is_dataclass
from typing import Any

import acktr
from acktr.config.files import resolve_settings
from acktr.config.settings import PRESETS, Settings
from acktr.runners import returns
from acktr.runners.evaluation import Evaluation
from common.commands import ROOT

COMMAND = "make docs"

_SETTINGS_HEAD = """# Settings

Each is a keyword of `ACKTR`, a flag of `acktr train` and a key of a [config file](command-line.md#settings):
`max_kl=0.01`, `--max-kl 0.01`, `max_kl = 0.01`. A preset has the default unless it is named in the last column.
The environment [picks the preset](../README.md#which-preset), and [the presets' files](../acktr/config/presets) give
reasons for their values.
"""
_API_HEAD = """# The Python interface

[The agent in your own code](library.md) and [the optimiser on its own](optimizer.md) show these in use.
The agent's keywords are [the settings](settings.md), and the optimiser has [its own](optimizer.md#settings).
"""

# What only the package or an old agent uses, and the settings, which have pages of their own.
_LEFT_OUT = {
    "KfacOptimizer": {"steps_ahead", "prepare", "begin_steps", "trace_step", "end_steps"},
    "acktr": {"Settings"},
    "acktr.errors": {"check_choice", "suggestion"},
    "acktr.kfac": {"INSTEAD", "KfacSettings"},
    "acktr.runners.returns": {"explained_variance"},
    "ACKTR": {"describe", "fingerprints", "policy"},
    "Batch": {"counted", "ended", "rollout"},
    "KfacModel": {"built", "make_train_function", "train_function"},
    "LayerCollection": {"add", "approximation_for", "finalize", "tower_losses", "tower_subgraphs"},
    "Runner": {"__init__", "waiting_since"},
    "image_layout": {"shorter_end"},
}


def settings_page() -> str:
    presets = {name: resolve_settings(name, {}) for name in PRESETS}
    tables: dict[str, list[str]] = {}
    for setting in fields(Settings):
        if setting.metadata["group"] != "saved":
            tables.setdefault(setting.metadata["group"], []).append(_setting_row(setting, presets))
    head = "| Setting | Meaning | Default | In presets |\n|---|---|---|---|\n"
    return _SETTINGS_HEAD + "".join(f"\n## {name.capitalize()}\n\n{head}{''.join(x)}" for name, x in tables.items())


def _setting_row(setting: Field[Any], presets: dict[str, Settings]) -> str:
    default, about = getattr(Settings(), setting.name), setting.metadata
    allowed = [f"`{choice}`" for choice in about["choices"] if _is_shown(setting.name, choice)]
    allowed += [f"{relation} {limit:,}" for relation, limit in about["limits"].items() if limit is not None]
    meaning = about["help"].replace("|", r"\|") + (f" ({', '.join(allowed)})" if allowed else "")
    names_by_value: dict[str, list[str]] = {}
    for name, preset in presets.items():
        if setting.name != "preset" and (value := getattr(preset, setting.name)) != default:
            names_by_value.setdefault(_as_in_toml(value), []).append(name)
    others = "<br>".join(f"`{value}` {', '.join(names)}" for value, names in names_by_value.items())
    return f"| `{setting.name}` | {meaning} | `{_as_in_toml(default)}` | {others} |\n"


def _as_in_toml(value: Any) -> str:
    return str(list(value) if isinstance(value, tuple) else value).lower()


def api_page() -> str:
    parts = [_API_HEAD]
    for module in (acktr, acktr.callbacks, acktr.errors, returns, acktr.kfac):
        parts += [f"## {module.__name__}\n", *([f"{inspect.getdoc(module)}\n"] if module is not acktr else [])]
        for thing in _public(module):
            parts += _described(thing)
            if thing is acktr.evaluate:
                parts += _described(Evaluation)
    return "\n".join(parts)


def _public(module: Any) -> list[Any]:
    """Return the classes and functions in `__all__`, or with no such list, those that the module defines."""
    own = [name for name, thing in vars(module).items() if getattr(thing, "__module__", "") == module.__name__]
    names = [name for name in getattr(module, "__all__", own) if _is_shown(module.__name__, name)]
    return [thing for name in names if callable(thing := getattr(module, name))]


def _is_shown(owner: str, name: str) -> bool:
    return (name == "__init__" or not name.startswith("_")) and name not in _LEFT_OUT.get(owner, ())


def _described(thing: Any) -> Iterator[str]:
    """Yield a heading, the call or the fields, the docstring, and a list of a class's members."""
    node = _parsed(thing)[0]
    body = node.body if inspect.isclass(thing) else []
    functions = [each for each in body if isinstance(each, ast.FunctionDef) and _is_shown(node.name, each.name)]
    calls = [each for each in functions if each.name == "__init__"] if body else [node]
    lines = [textwrap.fill(_signature(call, node.name), 120, subsequent_indent="    ") for call in calls]
    lines += _fields(thing) if body else []
    yield f"### {node.name}\n"
    if lines:
        yield "```python\n" + "\n".join(lines) + "\n```\n"
    if docstring := ast.get_docstring(node):
        yield docstring + "\n"
    if members := "".join(_member(each, thing) for each in functions if each not in calls):
        yield members


def _parsed(thing: Any) -> tuple[Any, list[str]]:
    source = textwrap.dedent(inspect.getsource(thing))
    return ast.parse(source).body[0], source.splitlines()


def _fields(owner: type) -> list[str]:
    """Return their own lines, since a comment there describes each. A dataclass has those of its bases too."""
    found = []
    for each in filter(is_dataclass, reversed(owner.__mro__)) if is_dataclass(owner) else [owner]:
        node, lines = _parsed(each)
        annotated: list[Any] = [field for field in node.body if isinstance(field, ast.AnnAssign)]
        found += [lines[field.lineno - 1].strip() for field in annotated if _is_shown(node.name, field.target.id)]
    return found


def _member(function: ast.FunctionDef, owner: type) -> str:
    """Setters are left out, and so are overrides that add nothing to their base's docstring."""
    decorators, text = set(map(ast.unparse, function.decorator_list)), ast.get_docstring(function) or ""
    if f"{function.name}.setter" in decorators or (not text and hasattr(owner.__mro__[1], function.name)):
        return ""
    name = f"{owner.__name__}.{function.name}" if "classmethod" in decorators else function.name
    kind = function.returns if "property" in decorators else None
    head = f"{name}: {ast.unparse(kind)}" if kind else _signature(function, name)
    return f"- `{head}`" + ("<br>\n" + textwrap.indent(text.replace("\n\n", "\n"), "  ") if text else "") + "\n"


def _signature(function: ast.FunctionDef, name: str) -> str:
    """Without the parameters' annotations, which would double its length and mostly say `Any`."""
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    function.args.args = [each for each in function.args.args if each.arg not in ("self", "cls")]
    result = ast.unparse(function.returns) if function.returns else "None"
    return f"{name}({ast.unparse(function.args)})" + ("" if result == "None" else f" -> {result}")


def pages() -> dict[str, str]:
    """Return each page's text by its path."""
    note = f"<!-- Written by `{COMMAND}`. Change the source, and run that again. -->\n\n"
    return {"docs/settings.md": note + settings_page(), "docs/api.md": note + api_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        (ROOT / path).write_text(text, "utf-8")
