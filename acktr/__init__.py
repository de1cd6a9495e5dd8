"""ACKTR: actor-critic reinforcement learning with K-FAC natural gradients.

The public names are imported on first use, so that `acktr --help` and environment workers never load TensorFlow.
"""

import importlib

TYPE_CHECKING = False  # `python -m acktr` runs this file while it would still take `typing` from the current folder
if TYPE_CHECKING:
    from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "ACKTR": "acktr.agent",
    "Batch": "acktr.data.batch",
    "Inspection": "acktr.policies.inspection",
    "KfacModel": "acktr.keras_model",
    "Runner": "acktr.runners.runner",
    "Settings": "acktr.config.settings",
    "UpdateReport": "acktr.algorithms.base",
    "evaluate": "acktr.runners.evaluation",
}
_MODULES = ("callbacks", "errors", "kfac")
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> "Any":
    if name in _MODULES:
        return importlib.import_module(f"acktr.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'acktr' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
