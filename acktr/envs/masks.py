"""Action masks, by the conventions in use. A mask has one flag for each option of each discrete choice."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

MASK_KEY = "action_mask"


def flat_mask(mask: Any) -> np.ndarray:
    """Join a tuple of masks, as Gymnasium gives for MultiDiscrete, along the last axis."""
    if isinstance(mask, Mapping):
        mask = tuple(mask.values())
    if isinstance(mask, tuple) and np.ndim(mask[0]):
        return np.concatenate([flat_mask(part) for part in mask], axis=-1)
    return np.array(mask, bool)


def find_mask(observation: Any, info: Mapping[str, Any], method: Callable[[], Any] | None = None) -> np.ndarray | None:
    if isinstance(observation, Mapping) and MASK_KEY in observation:
        return flat_mask(observation[MASK_KEY])
    if info.get(MASK_KEY) is not None:
        return flat_mask(info[MASK_KEY])
    return flat_mask(method()) if method else None


def mask_method(env: gymnasium.Env) -> Callable[[], Any] | None:
    return env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None


def stack_masks(masks: list[np.ndarray | None]) -> np.ndarray | None:
    """Return the masks as one array. Where one is missing, everything is legal."""
    given = next((mask for mask in masks if mask is not None), None)
    return None if given is None else np.array([np.ones_like(given) if mask is None else mask for mask in masks])
