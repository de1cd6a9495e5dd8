"""Saving how to make the environment and a custom network: as data if possible, and otherwise as a pickle."""

import copy
import functools
import io
import json
import pickle
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import cloudpickle
import keras
import numpy as np

from acktr.compute.state import prefixed, section
from acktr.config.keywords import from_plain, to_plain
from acktr.envs.maker import EnvMaker
from acktr.errors import CheckpointError

_MODEL_CLASSES = {"Sequential", "Functional", "DTypePolicy", "__keras_tensor__", "__tuple__"}
_SAFE_MODULES = ("layers", "initializers", "regularizers", "constraints")
_RUNS_CODE = {"Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"}
_READS_FILES = {"StringLookup", "IntegerLookup", "TextVectorization"}
_MOVED = {  # modules whose functions and wrappers the pickles of 0.1.0 can name
    "acktr.saving.recipes": "acktr.storage.custom_parts",
    "acktr.envs.atari": "acktr.envs.backends.atari",
    "acktr.envs.vector": "acktr.envs.backends.vector",
}
_RENAMED = {("acktr.envs.atari", "_FireOnReset"): "_Started"}
_TRUST = "If you trust the file, pass allow_pickle=True (--allow-pickle)"


def describe_env(maker: EnvMaker) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the JSON and the arrays that stand for the environment."""
    arrays, maker = prefixed("wrappers", maker.latest_statistics()), maker.detached()
    if maker.env_id is not None:
        return {"id": maker.env_id, "keywords": to_plain(maker.keywords), "raw": maker.raw}, arrays
    return {"id": None}, arrays | ({} if maker.factory is None else _pickled("env", maker.factory))


def restore_env(described: Mapping[str, Any], arrays: Mapping[str, np.ndarray], allow_pickle: bool) -> EnvMaker:
    if described["id"] is not None:
        maker = EnvMaker(str(described["id"]), dict(from_plain(described["keywords"])), raw=bool(described["raw"]))
    elif "pickle/env" in arrays:
        maker = EnvMaker(factory=_StoredFactory(arrays["pickle/env"].tobytes(), allow_pickle))
    else:
        maker = EnvMaker(missing="This agent was saved without its environment. Pass env= to ACKTR.load.")
    return with_saved_statistics(maker, arrays)


def with_saved_statistics(maker: EnvMaker, arrays: Mapping[str, np.ndarray]) -> EnvMaker:
    """Return the maker with what the saved agent's wrappers had learnt."""
    return replace(maker, statistics=section("wrappers", arrays))


class _StoredFactory:
    """A pickled factory. It is unpickled only when an environment is needed, and saved again as it came."""

    def __init__(self, payload: bytes, allowed: bool) -> None:
        self.payload, self._allowed = payload, allowed

    def __call__(self) -> Any:
        if not self._allowed:
            raise CheckpointError(
                f"This agent's environment is stored as a pickle, which can run code. {_TRUST}, or env=."
            )
        return self._factory()

    @functools.cached_property
    def _factory(self) -> Any:
        return _unpickled(self.payload)


def describe_network(models: list[Any], factory: Any) -> tuple[dict[str, Any] | None, dict[str, np.ndarray]]:
    """`factory` is what made the models, if the user gave a function."""
    if not models:
        return None, {}
    try:
        configs = json.loads(json.dumps([keras.saving.serialize_keras_object(model) for model in models]))
    except (TypeError, ValueError, NotImplementedError):
        configs = None
    # A config tells which layers are frozen, but not which single weights.
    frozen = [[index for index, weight in enumerate(model.weights) if not weight.trainable] for model in models]
    if configs is not None and _is_plain(configs):
        return {"keras": configs, "frozen": frozen}, {}
    if factory is None and configs is not None:
        # Keras's own pickling finds classes by name, which fails for those of a script that is not there.
        classes = {type(layer).__name__: type(layer) for model in models for layer in _all_layers(model)}
        factory = functools.partial(_rebuild, configs[0], classes, frozen[0])
    return {"keras": None}, {} if factory is None else _pickled("network", factory)


def restore_network(described: Mapping[str, Any] | None, arrays: Mapping[str, np.ndarray], allow_pickle: bool) -> Any:
    """Return a function that makes the custom network, or None if there is none."""
    if described is None:
        return None
    if described["keras"] is not None:
        if not _is_plain(described["keras"]):
            raise CheckpointError("The saved network names something other than Keras's own layers. It was not built.")
        configs, frozen = iter(described["keras"]), iter(described.get("frozen", ()))
        return lambda: _freeze(keras.saving.deserialize_keras_object(next(configs), safe_mode=True), next(frozen, ()))
    if "pickle/network" not in arrays:
        raise CheckpointError("This agent's network could not be saved. Pass network= to ACKTR.load.")
    if not allow_pickle:
        raise CheckpointError(f"This agent's network is stored as a pickle, which can run code. {_TRUST}, or network=.")
    return _unpickled(arrays["pickle/network"].tobytes())


class _Unpickler(pickle.Unpickler):
    """Finds what a pickle from an earlier release names, also in a pickled environment inside it."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_pickle", "loads"):
            return _unpickled
        return super().find_class(_MOVED.get(module, module), _RENAMED.get((module, name), name))


def _unpickled(payload: bytes) -> Any:
    return _Unpickler(io.BytesIO(payload)).load()


def _pickled(name: str, factory: Any) -> dict[str, np.ndarray]:
    try:
        payload = factory.payload if isinstance(factory, _StoredFactory) else cloudpickle.dumps(factory)
    except Exception:  # the agent is still worth saving, and loading says what to pass
        return {}
    return {f"pickle/{name}": np.frombuffer(payload, np.uint8)}


def _all_layers(layer: Any) -> list[Any]:
    return [layer, *(inner for child in getattr(layer, "layers", []) for inner in _all_layers(child))]


def _rebuild(config: dict[str, Any], classes: dict[str, type], frozen: Collection[int] = ()) -> Any:
    own = {name: kind for name, kind in classes.items() if not kind.__module__.startswith("keras.")}
    config = copy.deepcopy(config)  # Keras's Lambda changes it, and a separate critic needs it again
    return _freeze(keras.saving.deserialize_keras_object(config, custom_objects=own, safe_mode=False), frozen)


def _freeze(model: Any, frozen: Collection[int]) -> Any:
    for index, weight in enumerate(model.weights):
        weight.trainable = weight.trainable and index not in frozen
    return model


def _is_plain(config: Any) -> bool:
    """Whether a Keras config names only Keras's own layers, none of which runs code or reads files."""
    if isinstance(config, list):
        return all(map(_is_plain, config))
    if not isinstance(config, dict):
        return True
    if "class_name" in config:
        name, module = config["class_name"], config.get("module")
        if name in _MODEL_CLASSES:
            allowed = module in (None, "keras", "keras.models", "keras.src.models.functional")
        else:
            homes = [getattr(keras, home) for home in _SAFE_MODULES if module == f"keras.{home}"]
            allowed = name not in _RUNS_CODE | _READS_FILES and any(
                isinstance(getattr(h, name, None), type) for h in homes
            )
        if not allowed or config.get("registered_name") not in (None, name):
            return False
    return all(map(_is_plain, config.values()))
