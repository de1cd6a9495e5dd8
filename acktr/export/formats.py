"""Each format: how a model is written, and how its own runtime runs it."""

import contextlib
import importlib.util
import io
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from acktr.compute.chatter import without_chatter
from acktr.errors import InputError, RunError, check_choice
from acktr.export.graph import PolicyGraph

Run = Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]

_ONNX_OPSET = 17


class Format(NamedTuple):
    title: str
    write: Callable[[PolicyGraph, Path], None]
    open: Callable[[Path], Run]
    suffixes: tuple[str, ...] = ()
    narrow: bool = False  # it lacks float64 and the rarer integers
    needs: tuple[str, ...] = ()  # packages, which the extra of the format's name brings

    @property
    def is_folder(self) -> bool:
        return not self.suffixes


def _write_saved_model(graph: PolicyGraph, path: Path) -> None:
    module = tf.Module()
    module.weights, module.act = graph.variables, tf.function(lambda **given: graph.act(given))
    tf.saved_model.save(module, str(path), signatures=module.act.get_concrete_function(**graph.inputs))


def _open_saved_model(path: Path) -> Run:
    model = tf.saved_model.load(str(path))

    def run(given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = model.signatures["serving_default"](**{name: tf.constant(array) for name, array in given.items()})
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    return run


def _write_onnx(graph: PolicyGraph, path: Path) -> None:
    import tf2onnx

    act = tf.function(lambda *tensors: graph.act(dict(zip(graph.inputs, tensors, strict=True))))
    specs = [tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in graph.inputs.items()]
    with _converting("tf2onnx cannot convert this network"):
        model, _ = tf2onnx.convert.from_function(act, specs, opset=_ONNX_OPSET)
    model.graph.output.sort(key=lambda output: graph.output_names.index(output.name))  # TensorFlow's is alphabetical
    path.write_bytes(model.SerializeToString())


def _open_onnx(path: Path) -> Run:
    import onnxruntime

    with _converting("ONNX Runtime cannot run this network"):
        session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda given: dict(zip(names, session.run(names, given), strict=True))


def _write_litert(graph: PolicyGraph, path: Path) -> None:
    saved = path.with_name("saved")
    _write_saved_model(graph, saved)
    with _converting("LiteRT cannot express this network"):
        model = tf.lite.TFLiteConverter.from_saved_model(str(saved)).convert()
    path.write_bytes(_in_order(bytearray(model), graph))


def _in_order(model: bytearray, graph: PolicyGraph) -> bytearray:
    """Put a LiteRT model's inputs and outputs in the spaces' order, for those who read them by position."""
    from tensorflow.lite.python.schema_py_generated import Model

    root = Model.GetRootAs(model)
    signature = root.SignatureDefs(0)
    subgraph = root.Subgraphs(signature.SubgraphIndex())
    for places, entry, names in [
        (subgraph.InputsAsNumpy(), signature.Inputs, list(graph.inputs)),
        (subgraph.OutputsAsNumpy(), signature.Outputs, graph.output_names),
    ]:
        tensors = {entry(index).Name().decode(): entry(index).TensorIndex() for index in range(len(names))}
        places[:] = [tensors[name] for name in names]  # a view of the model's bytes
    return model


def _open_litert(path: Path) -> Run:
    with _converting("LiteRT cannot run this network"):
        # TensorFlow carries the same interpreter, and says that it prefers the separate package.
        home = "ai_edge_litert.interpreter" if importlib.util.find_spec("ai_edge_litert") else None
        interpreter = (importlib.import_module(home) if home else tf.lite).Interpreter
        runner = interpreter(model_content=path.read_bytes()).get_signature_runner()

    def run(given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        with _converting("LiteRT cannot run this network"):
            return runner(**given)

    return run


@contextlib.contextmanager
def _converting(failure: str) -> Iterator[None]:
    """Hold back a converter's notices, and give its failure one line."""
    try:
        with without_chatter(), warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    except OSError:
        raise
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
        cause = next((line for line in lines if line.startswith("TF Select ops")), lines[0])
        raise RunError(f"{failure}: {cause[:300]}. A SavedModel can hold any.") from None


FORMATS = {
    "savedmodel": Format("SavedModel", _write_saved_model, _open_saved_model),
    "onnx": Format("ONNX model", _write_onnx, _open_onnx, (".onnx",), needs=("tf2onnx", "onnxruntime")),
    "litert": Format("LiteRT model", _write_litert, _open_litert, (".tflite", ".litert"), narrow=True),
}


def choose_format(name: str | None, out: Path) -> Format:
    implied = next((key for key, kind in FORMATS.items() if out.suffix.lower() in kind.suffixes), None)
    name = name or implied or "savedmodel"
    check_choice("format", name, FORMATS)
    if implied not in (None, name):
        raise InputError(f"The name {out.name} says {implied}, but the format is {name}. Change one of them.")
    if missing := [package for package in FORMATS[name].needs if not importlib.util.find_spec(package)]:
        raise InputError(f"The format {name} needs {' and '.join(missing)}. Install the extra `{name}`.")
    return FORMATS[name]
