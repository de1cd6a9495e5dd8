"""Seeing an environment through its rendered frames."""

import ctypes.util
import os
import sys

import gymnasium
from gymnasium import wrappers

from acktr.errors import InputError

_SIDE = 84


def has_display() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def prepare_offscreen_rendering(family: str) -> None:
    """With no display, have MuJoCo draw through EGL, unless the user chose otherwise."""
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if has_display():
        return
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    if family == "mujoco" and "MUJOCO_GL" not in os.environ:
        if not ctypes.util.find_library("EGL"):
            raise InputError(
                "Drawing MuJoCo with no display needs EGL. On Debian and Ubuntu: "
                "apt-get install libegl1 libegl-mesa0 libgl1-mesa-dri libgl1 libopengl0"
            )
        os.environ["MUJOCO_GL"] = "egl"


def observe_pixels(env: gymnasium.Env) -> gymnasium.Env:
    """Replace the observation with the rendered frame, 84×84 and grey."""
    if env.render_mode != "rgb_array":
        raise InputError("pixels needs an environment that draws frames. Make it with render_mode='rgb_array'.")
    return wrappers.GrayscaleObservation(wrappers.ResizeObservation(wrappers.AddRenderObservation(env), (_SIDE, _SIDE)))
