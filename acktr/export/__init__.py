"""The deterministic policy as a model that runs without this package: raw observations in, actions out."""

import os
import shutil
import tempfile
from pathlib import Path

import tensorflow as tf

from acktr.agent import ACKTR
from acktr.errors import InputError, RunError
from acktr.export.checking import TOLERANCE, largest_difference
from acktr.export.formats import choose_format
from acktr.export.graph import PolicyGraph


def export(
    agent: ACKTR, out: str | os.PathLike[str], format_name: str | None = None
) -> tuple[dict[str, tf.TensorSpec], float]:
    """Write the agent's deterministic policy to `out`, a new file or a SavedModel's new folder.

    `format_name` is "savedmodel", "onnx" or "litert"; by default the end of the name decides. The model is kept only
    if its own runtime agrees with `predict`. Return its inputs by name, and the largest difference from `predict`.
    """
    out = Path(out)
    kind = choose_format(format_name, out)
    if out.exists() and not (kind.is_folder and out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} exists already. Choose another --out.")
    graph = PolicyGraph(agent.policy, narrow=kind.narrow)
    try:
        # TensorFlow takes brackets and stars in a path for a pattern, so it never sees the user's.
        with tempfile.TemporaryDirectory(prefix="acktr-export-") as folder:
            model = Path(folder) / "model"
            kind.write(graph, model)
            difference = largest_difference(graph, kind.open(model))
            if not difference <= TOLERANCE:
                raise RunError(f"The {kind.title} differs from predict by {difference:.2g}, so it was not written.")
            _move_whole(model, out)
    except (OSError, tf.errors.OpError) as error:
        cause = error.strerror if isinstance(error, OSError) else error.message.strip().splitlines()[0]
        raise RunError(f"Cannot write {out}: {cause or error}") from None
    return graph.inputs, difference


def _move_whole(model: Path, out: Path) -> None:
    """It appears complete or not at all, also on another file system."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export.", dir=out.parent) as beside:
        Path(shutil.move(model, Path(beside) / "model")).replace(out)
