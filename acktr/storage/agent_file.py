"""What an agent's file holds, and its format version. Nothing here imports TensorFlow."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

import acktr
from acktr.config.files import plain_settings
from acktr.config.parsing import parse_settings
from acktr.config.settings import Settings
from acktr.config.upgrades import upgraded
from acktr.envs.spaces import build_space, describe_space
from acktr.errors import CheckpointError, InputError
from acktr.storage.archive import checksum, read_archive, write_archive

FORMAT = "acktr-agent"
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class SavedAgent:
    settings: Settings
    observation_space: Space
    action_space: Space
    env: Mapping[str, Any]  # as `custom_parts` describes it, like `network`
    network: Mapping[str, Any] | None
    steps: int
    episodes: int
    recent_returns: tuple[float, ...]
    random_state: Mapping[str, Any]
    metadata: dict[str, Any]
    arrays: Mapping[str, np.ndarray]

    @property
    def fingerprint(self) -> tuple[int, int]:
        """Tells one agent at one moment from any other."""
        return self.steps, checksum(array for name, array in self.arrays.items() if name.startswith("weights/"))


def write(path: Path, saved: SavedAgent, keep_old_as: Path | None = None) -> None:
    header = {"format": FORMAT, "version": VERSION, "written_by": acktr.__version__, **vars(saved)}
    header |= {name: describe_space(getattr(saved, name)) for name in ("observation_space", "action_space")}
    header["settings"] = plain_settings(saved.settings)
    del header["arrays"]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_archive(path, header, saved.arrays, keep_old_as)


def read(path: Path) -> SavedAgent:
    header, arrays = read_archive(path)
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise CheckpointError(f"{path} is a zip file, but not a saved acktr agent.")
    with blaming(path):
        if header["version"] > VERSION:
            raise CheckpointError(
                f"{path} has format version {header['version']}, and this release reads up to {VERSION}. Upgrade acktr."
            )
        header["settings"]["seed"]  # every release has written it
        saved = SavedAgent(
            settings=Settings(**upgraded(parse_settings(header["settings"]))),
            observation_space=build_space(header["observation_space"]),
            action_space=build_space(header["action_space"]),
            env=dict(header["env"]),
            network=header["network"],
            steps=int(header["steps"]),
            episodes=int(header["episodes"]),
            recent_returns=tuple(map(float, header["recent_returns"])),
            random_state=dict(header["random_state"]),
            metadata=dict(header["metadata"]),
            arrays=arrays,
        )
        _check_widths(saved)
    return saved


def _check_widths(saved: SavedAgent) -> None:
    """Refuse layers that the file has no weights for, before anything is allocated for them."""
    s, shapes = saved.settings, [array.shape for name, array in saved.arrays.items() if name.startswith("weights/")]
    claimed = [4 * s.lstm_size, *_layer_widths(saved.network)]
    if saved.network is None:
        claimed += [*s.hidden_sizes, *(() if s.shared_trunk else s.critic_hidden_sizes)]
        claimed += s.conv_filters if any(len(shape) == 4 and shape[0] == 8 for shape in shapes) else ()
    if max(claimed) > max(length for shape in shapes for length in shape):
        raise ValueError(f"it describes a layer of {max(claimed):,} units, and has no weights that wide")


def _layer_widths(config: Any) -> Iterator[int]:
    for key, value in config.items() if isinstance(config, dict) else enumerate(config or ()):
        if isinstance(value, dict | list):
            yield from _layer_widths(value)
        elif key in ("units", "filters", "input_dim", "output_dim", "key_dim", "num_heads") and value:
            yield value


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Call the file damaged if what it holds does not fit together. Run none of the user's code inside."""
    try:
        yield
    except InputError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AssertionError) as error:
        raise CheckpointError(f"{path} is damaged: {error!r}.") from error
