"""Writing an environment's frames to an MP4 or a GIF."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import numpy as np

from acktr.envs.action_repeat import action_repeat_of
from acktr.envs.pixels import prepare_offscreen_rendering
from acktr.errors import InputError, RunError

_ENCODINGS = {
    ".mp4": "-f mp4 -c:v libx264 -crf 15 -pix_fmt yuv420p -vf pad=ceil(iw/2)*2:ceil(ih/2)*2",
    ".gif": "-f gif -pix_fmt pal8 -vf fps=25,split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1",
}
_PIXEL_FORMATS = {(): "gray", (1,): "gray", (3,): "rgb24", (4,): "rgba"}  # by the shape of one pixel
_ATARI_STEPS_A_SECOND = 15  # 60 frames, four to a step


class VideoWriter:
    """Call it with the environment for each frame. The file appears, whole, when the `with` block ends well."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in _ENCODINGS:
            raise InputError(f"Cannot tell the format of {path}. End the name with .mp4 or .gif.")
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the video a file name.")
        self._path, self._partial = path, path.absolute().with_name(f".{path.name}.{os.getpid()}.partial")
        self._encoder: subprocess.Popen[bytes] | None = None

    def __call__(self, env: gymnasium.Env) -> None:
        frame = env.render() if env.render_mode == "rgb_array" else None
        if not isinstance(frame, np.ndarray) or frame.ndim < 2 or frame.shape[2:] not in _PIXEL_FORMATS:
            raise InputError("The environment draws no frames. It needs to support render_mode='rgb_array'.")
        if self._encoder is None:
            rate = _ATARI_STEPS_A_SECOND if hasattr(env.unwrapped, "ale") else env.metadata.get("render_fps") or 30
            self._encoder, self._shape = self._start(frame.shape, rate / action_repeat_of(env)), frame.shape
        if frame.shape != self._shape:
            raise RunError(f"The frames changed from the shape {self._shape} to {frame.shape}. A video needs one size.")
        assert self._encoder.stdin is not None
        try:
            self._encoder.stdin.write(frame.astype(np.uint8).tobytes())
        except OSError:
            raise self._failure() from None

    def __enter__(self) -> "VideoWriter":
        prepare_offscreen_rendering()  # before the agent, and with it the environment's package, is loaded
        self._messages = tempfile.TemporaryFile()
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        try:
            status = self._finish()
            if error_type is None:
                if status or not self._partial.exists():
                    raise self._failure()
                self._partial.replace(self._path)
        finally:
            self._messages.close()
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                self._partial.unlink()

    def _start(self, shape: tuple[int, ...], rate: float) -> subprocess.Popen[bytes]:
        """ffmpeg is run directly, since imageio's writer does not tell how it ended."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        source = f"-f rawvideo -pix_fmt {_PIXEL_FORMATS[shape[2:]]} -s {shape[1]}x{shape[0]} -r {float(rate)} -i -"
        words = f"-y -v error {source} {_ENCODINGS[self._path.suffix.lower()]}".split()
        command = [imageio_ffmpeg.get_ffmpeg_exe(), *words, f"file:{self._partial}"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=self._messages, stderr=self._messages)

    def _finish(self) -> int:
        if self._encoder is None:
            return 0
        if self._encoder.returncode is None:
            self._encoder.communicate()
        return self._encoder.returncode

    def _failure(self) -> RunError:
        status = self._finish()
        self._messages.seek(0)
        said = " ".join(self._messages.read().decode(errors="replace").splitlines()[-2:])
        return RunError(f"ffmpeg could not write {self._path} (status {status}). {said}".strip())
