"""Videos need no display."""

import ctypes.util
import os
import subprocess
import sys

import imageio_ffmpeg
import numpy as np
import pytest

from acktr import ACKTR

PACKAGE = """
import gymnasium, mujoco, numpy as np

class Ball(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"]}
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.model = mujoco.MjModel.from_xml_string('<mujoco><worldbody><light/><geom size="1"/></worldbody></mujoco>')
        self.data = mujoco.MjData(self.model)

    def reset(self, *, seed=None, options=None):
        mujoco.mj_forward(self.model, self.data)
        return np.zeros(1, "f4"), {}

    def step(self, action):
        return np.zeros(1, "f4"), 0.0, True, False, {}

    def render(self):
        with mujoco.Renderer(self.model, 32, 32) as renderer:
            renderer.update_scene(self.data)
            return renderer.render()

gymnasium.register("OwnRenderer-v0", "own_renderer:Ball")
"""


@pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="needs EGL")
def test_a_mujoco_task_from_another_package_draws_through_egl(tmp_path, monkeypatch):
    pytest.importorskip("mujoco")
    (tmp_path / "own_renderer.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(tmp_path)
    ACKTR("own_renderer:OwnRenderer-v0", num_envs=1).save(tmp_path / "agent.acktr")
    unset = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM")
    env = {name: value for name, value in os.environ.items() if name not in unset}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", "acktr", "play", tmp_path / "agent.acktr", "--video", tmp_path / "ball.mp4"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    _, frame = imageio_ffmpeg.read_frames(tmp_path / "ball.mp4")
    assert np.ptp(np.frombuffer(frame, np.uint8)) > 20
