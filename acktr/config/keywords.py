"""An environment's keywords: read as people type them, and written to JSON or TOML with their types."""

import ast
import json
import math
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from acktr.errors import InputError

_TAG = "__type__"
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_FLOAT_WORDS = {"inf": math.inf, "infinity": math.inf, "nan": math.nan}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_BASES: tuple[Any, ...] = (int, float, str, list, tuple, dict)


def read_keywords(name: str, value: Any) -> dict[str, Any]:
    """Read a mapping, what `to_plain` made of one, KEY=VALUE words or a JSON object."""
    try:
        keywords = from_plain(dict(value) if isinstance(value, Mapping) else _typed_keywords(name, value))
        kept = from_plain(to_plain(keywords))  # found now, and not at the first save
    except (TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{name} must be plain data, to be saved: {error}. Pass a factory instead.") from None
    for key in keywords:
        if not same_types(keywords[key], kept[key]):
            raise InputError(
                f"{name}: {key}={keywords[key]!r} cannot be saved with its types, so a loaded agent's environment "
                f"would get {kept[key]!r}. Give that plain value, or pass a factory instead."
            )
    return keywords


def _typed_keywords(name: str, value: Any) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for word in value if isinstance(value, list | tuple) else [value]:
        if isinstance(whole := read_literal(str(word).strip()), dict):
            keywords |= whole
            continue
        key, equals, text = str(word).partition("=")
        if not (equals and key.strip().isidentifier()):
            raise InputError(f"{name} takes KEY=VALUE pairs, but got {word!r}.")
        keywords[key.strip()] = read_literal(text.strip())
    return keywords


def read_literal(text: str) -> Any:
    """A value that is no literal is a string."""
    for read in (json.loads, lambda text: literal_of(ast.parse(text, mode="eval").body)):
        try:
            return read(text)
        except (ValueError, SyntaxError, TypeError):
            continue
    return text


def literal_of(node: ast.expr) -> Any:
    """As `ast.literal_eval`, but true, false, none, null, inf and nan count in any letter case."""
    return ast.literal_eval(_Words().visit(node))


class _Words(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        words = _WORDS | _FLOAT_WORDS
        return ast.Constant(words[node.id.lower()]) if node.id.lower() in words else node


def to_plain(value: Any) -> Any:
    """Return the value in what both JSON and TOML have. Anything else becomes a table that names its type."""
    kind = type(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufSU":
        name = "array" if isinstance(value, np.ndarray) else "scalar"
        return _tagged(name, to_plain([value.dtype.str, list(value.shape), value.ravel().tolist()]))
    if kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return [to_plain(item) for item in value]
    if kind is dict and all(type(key) is str for key in value) and _TAG not in value:
        return {key: to_plain(item) for key, item in value.items()}
    if kind is dict:
        return _tagged("dict", [[to_plain(key), to_plain(item)] for key, item in value.items()])
    if kind in _COLLECTIONS.values():
        return _tagged(kind.__name__, [to_plain(x) for x in (value if kind is tuple else sorted(value, key=repr))])
    if value is None or kind is float or isinstance(value, PurePath):
        return _tagged("none" if value is None else "float" if kind is float else "path", str(value))
    if kind is bytes:
        return _tagged("bytes", value.hex())
    for base in _BASES:  # an enum, a named tuple and the like
        if isinstance(value, base):
            return to_plain(str.__str__(value) if isinstance(value, str) else base(value))
    raise TypeError(f"a {kind.__name__} is not")


def _tagged(name: str, content: Any) -> dict[str, Any]:
    return {_TAG: name, "value": content}


def from_plain(plain: Any) -> Any:
    """Undo `to_plain`. What holds none of its tables is returned as it is."""
    if type(plain) is list:
        items = [from_plain(item) for item in plain]
        return plain if all(new is old for new, old in zip(items, plain, strict=True)) else items
    if type(plain) is not dict:
        return plain
    if _TAG not in plain:
        read = {key: from_plain(item) for key, item in plain.items()}
        return plain if all(read[key] is item for key, item in plain.items()) else read
    name, content = plain[_TAG], from_plain(plain["value"])
    if name in ("array", "scalar"):
        dtype, shape, items = content
        array = np.array(items, dtype).reshape(shape)
        return array if name == "array" else array[()]
    readers: dict[str, Any] = {"dict": dict, "none": lambda _: None, "float": float, "path": Path, **_COLLECTIONS}
    return bytes.fromhex(content) if name == "bytes" else readers[name](content)


def same_types(first: Any, second: Any) -> bool:
    """Whether two equal values also agree in the type of every part."""
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return all(map(same_types, first.items(), second.items()))
    return all(map(same_types, first, second)) if isinstance(first, list | tuple) else True
