"""State as named arrays, its place in a `tf.train.Checkpoint`, and changes to it that happen whole or not at all."""

import io
from abc import abstractmethod
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf


def prefixed(prefix: str, arrays: Mapping[str, object]) -> dict[str, np.ndarray]:
    return {f"{prefix}/{name}": np.array(array) for name, array in arrays.items()}


def section(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Undo `prefixed`. The arrays are copies."""
    start = f"{prefix}/"
    return {name.removeprefix(start): np.array(array) for name, array in arrays.items() if name.startswith(start)}


class Checkpointable(tf.train.experimental.PythonState):
    """Lets `tf.train.Checkpoint` save whatever `get_state` returns."""

    @abstractmethod
    def get_state(self) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def set_state(self, state: Mapping[str, np.ndarray]) -> None: ...

    def serialize(self) -> bytes:
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **self.get_state())
        return buffer.getvalue()

    def deserialize(self, string_value: bytes) -> None:
        with np.load(io.BytesIO(string_value), allow_pickle=False) as arrays:
            self.set_state(dict(arrays))


Undo = Callable[[], None]


def remember(*owners: object) -> Undo:
    """Return a function that gives each owner the attributes that it has now.

    Nothing is copied, so this holds for owners that replace their arrays and containers instead of changing them.
    """
    saved = [(owner, dict(vars(owner))) for owner in owners]

    def undo() -> None:
        for owner, attributes in saved:
            for name in vars(owner).keys() - attributes.keys():
                delattr(owner, name)
            vars(owner).update(attributes)

    return undo


def together(*undos: Undo) -> Undo:
    def undo() -> None:
        for each in undos:
            each()

    return undo
