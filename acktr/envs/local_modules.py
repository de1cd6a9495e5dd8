"""Importing from the current folder, which may be a downloaded run, only what the user has named."""

import contextlib
import inspect
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder


class LocalModules:
    """A finder of the named modules in a folder, and of those that they import or register as entry points.

    With the folder on `sys.path`, any library's optional import would be found there too.
    """

    def __init__(self, folder: str, names: Iterable[str], importers: Iterable[str]) -> None:
        self.folder, self._names = folder, {_package(name) for name in names}
        self._importers = set(importers)  # and whatever has come from the folder; a name that is installed never does

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, [self.folder]) if path is None else None
        if spec is None or not (name in self._names or self._is_needed(name)):
            return None
        self._importers.add(name)
        return spec

    def _is_needed(self, name: str) -> bool:
        return bool(self._importers) and (_importer() in self._importers or name in _entry_points())


@contextlib.contextmanager
def allowing(names: Iterable[str], importers: Iterable[str] = ()) -> Iterator[None]:
    """Let these modules, and any that the packages `importers` ask for, come from the current folder.

    One that is installed goes first.
    """
    sys.meta_path.append(finder := LocalModules(os.getcwd(), names, importers))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def finders() -> list[LocalModules]:
    """Return what a child process adds to its `sys.meta_path` to import as this one does."""
    return [finder for finder in sys.meta_path if isinstance(finder, LocalModules)]


def is_local(name: str) -> bool:
    return any(PathFinder.find_spec(name, [finder.folder]) for finder in finders())


def import_advice(error: ImportError) -> str:
    name = _package(error.name or "")
    if name and name not in sys.modules and is_local(name):
        return f"It is in the current folder, but you did not type it. If you trust it, give --allow-import {name}."
    return "Install it, or set PYTHONPATH."


def _package(module: str) -> str:
    return module.partition(".")[0]


def _importer() -> str:
    """Return the package whose code asked for the import under way."""
    frame = inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module != __name__ and "importlib" not in _package(module):
            return _package(module)
        frame = frame.f_back
    return ""


def _entry_points() -> set[str]:
    specs = getattr(sys.modules.get("gymnasium"), "registry", {}).values()
    points = [
        point
        for spec in specs
        for point in (spec.entry_point, spec.vector_entry_point, *(w.entry_point for w in spec.additional_wrappers))
    ]
    return {_package(point.partition(":")[0]) for point in points if isinstance(point, str)}
