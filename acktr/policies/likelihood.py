"""The policy's distribution over encoded actions, on the host. `learning/distribution.py` is its twin in TensorFlow."""

import math
from collections.abc import Mapping

import numpy as np
from scipy import special

from acktr.policies.actions import ActionCodec

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def log_choices(codec: ActionCodec, outputs: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    """Return the log-probability of each option of each choice, as [N, logits]. A masked one has −∞."""
    logits = outputs[:, : codec.num_logits].astype(np.float64)
    logits = logits if masks is None else np.where(masks, logits, -np.inf)
    return np.concatenate([logits[:, :0], *(special.log_softmax(logits[:, c], 1) for c in codec.logit_columns)], 1)


def log_probabilities(
    codec: ActionCodec,
    outputs: np.ndarray,
    log_std: np.ndarray,
    masks: np.ndarray | None,
    actions: Mapping[str, np.ndarray],
) -> np.ndarray:
    """Return log π of N encoded actions. One that lies at a bound has the probability of the tail beyond it."""
    starts = np.array([columns.start for columns in codec.logit_columns], int)
    chosen = np.take_along_axis(log_choices(codec, outputs, masks), actions["choices"] + starts, 1)
    z = (actions["reals"] - outputs[:, codec.num_logits :]) * np.exp(-log_std)
    reals, clipped = -0.5 * z * z - log_std - LOG_ROOT_TWO_PI, actions["sides"] != 0
    reals[clipped] = special.log_ndtr(-(actions["sides"] * z)[clipped])
    return chosen.sum(1) + reals.sum(1)
