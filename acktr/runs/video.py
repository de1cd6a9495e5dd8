"""Writing an environment's frames to an MP4 or a GIF."""

import os
from pathlib import Path
from typing import Any

import gymnasium
import imageio_ffmpeg
import numpy as np

from acktr.errors import InputError, RunError

_ENCODINGS: dict[str, dict[str, Any]] = {
    ".mp4": {"codec": "libx264", "quality": 7, "output_params": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"]},
    ".gif": {
        "codec": "gif",
        "pix_fmt_out": "pal8",
        "quality": None,
        "output_params": ["-vf", "fps=25,split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"],
    },
}
_ATARI_STEPS_A_SECOND = 15  # 60 frames, four to a step


class VideoWriter:
    """Call it with the environment for each frame. The file appears, whole, when the `with` block ends well."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in _ENCODINGS:
            raise InputError(f"Cannot tell the format of {path}. End the name with .mp4 or .gif.")
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the video a file name.")
        self._path, self._partial = path, path.with_name(f".{path.stem}.{os.getpid()}{path.suffix}")
        self._encoder: Any = None

    def __call__(self, env: gymnasium.Env) -> None:
        frame = env.render() if env.render_mode == "rgb_array" else None
        if not isinstance(frame, np.ndarray):
            raise InputError("The environment draws no frames. It needs to support render_mode='rgb_array'.")
        if self._encoder is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            rate = _ATARI_STEPS_A_SECOND if hasattr(env.unwrapped, "ale") else env.metadata.get("render_fps", 30)
            options = {
                "fps": rate,
                "macro_block_size": 1,
                "ffmpeg_log_level": "error",
                **_ENCODINGS[self._path.suffix.lower()],
            }
            self._encoder = imageio_ffmpeg.write_frames(str(self._partial), frame.shape[1::-1], **options)
            self._encoder.send(None)
        self._encoder.send(np.ascontiguousarray(frame, np.uint8))

    def __enter__(self) -> "VideoWriter":
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        try:
            if self._encoder is not None:
                self._encoder.close()
            if error_type is None:
                if not self._partial.exists():
                    raise RunError(f"ffmpeg could not write {self._path}.")
                self._partial.replace(self._path)
        finally:
            self._partial.unlink(missing_ok=True)
