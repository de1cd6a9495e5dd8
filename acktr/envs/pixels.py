"""Seeing an environment through its rendered frames."""

import ctypes.util
import functools
import os
import sys
from typing import Any

import gymnasium
from gymnasium import wrappers

from acktr.errors import InputError

_SIDE = 84
_LLVM_SYMBOL = "_ZN4llvm19raw_svector_ostream10write_implEPKcm"
INSTALL_EGL = "On Debian and Ubuntu: apt-get install libegl1 libegl-mesa0 libgl1-mesa-dri libgl1 libopengl0"


def has_display() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def prepare_offscreen_rendering() -> None:
    """With no display, have MuJoCo draw through EGL, unless the user chose otherwise.

    MuJoCo chooses when it is imported, so this comes before anything is known about the environment.
    """
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if sys.platform == "linux" and hasattr(ctypes.CDLL(None), _LLVM_SYMBOL):
        # TensorFlow 2.20 exports its LLVM, which crashes Mesa's faster software renderer.
        os.environ.setdefault("GALLIUM_DRIVER", "softpipe")
        os.environ.setdefault("DRAW_USE_LLVM", "0")
    if has_display():
        return
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    if "MUJOCO_GL" not in os.environ and _has_egl():
        os.environ["MUJOCO_GL"] = "egl"


@functools.cache
def _has_egl() -> bool:
    return bool(ctypes.util.find_library("EGL"))


def _is_mujoco(env: Any) -> bool:
    own = vars(getattr(env, "unwrapped", env)).values()
    return _mujoco_renderer(env) is not None or any(type(value).__name__ == "MjModel" for value in own)


def _mujoco_renderer(env: Any) -> Any:
    """Return the renderer of a MuJoCo task, or of the one that a maze is built around."""
    core = getattr(env, "unwrapped", env)
    owners = [core, *(value for value in vars(core).values() if isinstance(value, gymnasium.Env))]
    return next((owner.mujoco_renderer for owner in owners if hasattr(owner, "mujoco_renderer")), None)


def prepare_drawing(env: Any, *, follow: bool) -> None:
    """With `follow`, draw a MuJoCo robot through the camera that moves with it, if it has one."""
    prepare_offscreen_rendering()
    if not has_display() and "MUJOCO_GL" not in os.environ and _is_mujoco(env):
        raise InputError(f"Drawing MuJoCo with no display needs EGL. {INSTALL_EGL}")
    if (renderer := _mujoco_renderer(env)) is not None:
        cameras = [renderer.model.camera(index).name for index in range(renderer.model.ncam)]
        if follow and "track" in cameras and renderer.camera_id == -1:
            renderer.camera_id = cameras.index("track")


def claim_gl_context(env: Any) -> None:
    """MuJoCo draws with whichever OpenGL context is current. Once any environment has been closed, none is."""
    if (viewer := getattr(_mujoco_renderer(env), "viewer", None)) is not None:
        viewer.make_context_current()


class _OwnContext(gymnasium.Wrapper):
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        claim_gl_context(self)
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        claim_gl_context(self)
        return self.env.step(action)

    def render(self) -> Any:
        claim_gl_context(self)
        return self.env.render()


def with_own_gl_context(env: gymnasium.Env) -> gymnasium.Env:
    """Return an environment that keeps drawing, whichever others are opened or closed."""
    return _OwnContext(env) if env.render_mode not in (None, "human") and _mujoco_renderer(env) else env


def observe_pixels(env: gymnasium.Env) -> gymnasium.Env:
    """Replace the observation with the rendered frame, 84×84 and grey."""
    if env.render_mode != "rgb_array":
        raise InputError("pixels needs an environment that draws frames. Make it with render_mode='rgb_array'.")
    prepare_drawing(env, follow=False)
    env = with_own_gl_context(env)
    return wrappers.GrayscaleObservation(wrappers.ResizeObservation(wrappers.AddRenderObservation(env), (_SIDE, _SIDE)))
