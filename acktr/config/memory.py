"""A rough estimate of the memory that training takes, to refuse hopeless settings before anything is built."""

import itertools
from pathlib import Path

import psutil

from acktr.config.settings import Settings, family_of_preset
from acktr.errors import InputError

_BASE = 700e6  # Python with TensorFlow
_WORKER = 60e6
_ENVIRONMENT = {"atari": 2e6, "mujoco": 500e3}
_WIDEST_FACTOR = 4096
_COPIES = 8  # of a weight: itself, gradients, the velocity and temporaries. A factor has about as many.


def estimate_bytes(settings: Settings, features: int, pixels: int, outputs: int) -> float:
    """`features` and `pixels` count one encoded observation's vector and image elements."""
    lstm = [4 * settings.lstm_size] if settings.lstm_size else []
    hidden = max(settings.hidden_sizes, settings.critic_hidden_sizes, key=sum)
    filters = settings.conv_filters if pixels else (0,)
    widths = [features + pixels * filters[-1] // 512, *hidden, *lstm, outputs]
    weights = sum(a * b for a, b in itertools.pairwise(widths))
    weights += sum(16 * a * b for a, b in itertools.pairwise(filters))
    factors = sum(2 * width**2 for width in widths if width <= _WIDEST_FACTOR)
    networks = (1 if settings.shared_trunk else 2) * 4 * _COPIES * (weights + factors)
    stored = settings.batch_size * (24 * features + 4 * pixels + 16 * outputs + 100)
    activations = settings.batch_size / settings.micro_batches * 16 * (pixels * sum(filters) / 128 + sum(widths))
    environments = (
        settings.num_envs * _ENVIRONMENT.get(family_of_preset(settings.preset), 20e3) + settings.workers * _WORKER
    )
    return _BASE + networks + stored + activations + environments


def memory_limit() -> int:
    """Return the machine's memory, or the container's if that is less."""
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    return min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else 2**63)


def check_memory(settings: Settings, features: int = 1, pixels: int = 0, outputs: int = 1) -> None:
    needed, limit = estimate_bytes(settings, features, pixels, outputs), memory_limit()
    if needed > limit:
        filters = f", conv_filters ({list(settings.conv_filters)})" if pixels else ""
        raise InputError(
            f"These settings need about {needed / 1e9:,.1f} GB of memory, and this machine has {limit / 1e9:.1f} GB. "
            f"Lower num_envs ({settings.num_envs:,}), rollout_steps ({settings.rollout_steps:,}){filters} or "
            f"hidden_sizes ({list(max(settings.hidden_sizes, settings.critic_hidden_sizes, key=sum))}), "
            "or raise micro_batches."
        )
