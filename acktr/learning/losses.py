"""The actor-critic loss, as an objective for the optimisers."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from acktr import kfac
from acktr.config.settings import Settings
from acktr.learning.distribution import ActionDistribution
from acktr.policies.actions import ActionCodec
from acktr.policies.network import Network


def objective_for(network: Network, actions: ActionCodec, settings: Settings) -> Callable[..., Any]:
    """Return the objective of the heads that the network has. Its third value is (policy loss, entropy, value loss).

    The arrays start [N], or [N, T] for a recurrent network. `weights` have mean 1, and are 0 on invalid steps.
    """

    @tf.autograph.experimental.do_not_convert
    def objective(data: Mapping[str, Any]) -> Any:
        if network.state_size:
            outputs, values, _ = network.unroll(data["inputs"], data["state"], data["starts"])
        else:
            (outputs, values, _), _ = network.step(data["inputs"], None, data.get("maps"))
        weights = data["weights"]
        # The optimiser's example is a whole sequence, but the trust region is that of one step.
        per_step = 1 / weights.shape[1:].num_elements()
        policy_loss = entropy = value_loss = tf.zeros([])
        predicted = []
        if outputs is not None:
            log_std = None if network.log_std is None else tf.convert_to_tensor(network.log_std)
            distribution = ActionDistribution(actions, outputs, log_std, data.get("masks"))
            policy_loss = -tf.reduce_mean(weights * data["advantages"] * distribution.log_probability(data["actions"]))
            entropy = tf.reduce_mean(weights * distribution.entropy())
            predicted += distribution.curvature(per_step)
        if values is not None:
            value_loss = tf.reduce_mean(weights * tf.square(values - data["returns"]))
            predicted.append(kfac.Normal(values, weight=settings.value_fisher * per_step))
        loss = policy_loss - data["entropy_coef"] * entropy + settings.value_coef * value_loss
        if network.name == "critic" and settings.critic_l2:
            kernels = [variable for variable in network.trainable_variables if len(variable.shape) > 1]
            loss += settings.critic_l2 * sum(tf.nn.l2_loss(tf.cast(kernel, tf.float32)) for kernel in kernels)
        return loss, predicted, {"policy_loss": policy_loss, "entropy": entropy, "value_loss": value_loss}

    return objective
