"""An auxiliary loss: the trunk must also rebuild its observation. The agent adds whatever `add_loss` is given."""

from typing import Any

import keras
import numpy as np

import acktr


class Reconstructing(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = keras.layers.Dense(32, "tanh"), keras.layers.Dense(4)

    def call(self, observations: Any) -> Any:
        features = self.encoder(observations)
        self.add_loss(0.1 * keras.ops.mean(keras.ops.square(self.decoder(features) - observations)))
        return features


def main() -> float:
    keras.utils.set_random_seed(0)  # The agent's seed reaches only the layers that are made while it calls `network`.
    trunk = Reconstructing()
    with acktr.ACKTR("CartPole-v1", network=lambda: trunk, shared_trunk=True) as agent:
        agent.learn(20_000)
        score = acktr.evaluate(agent).mean_return
    standardized = np.random.default_rng(0).standard_normal((1000, 4), np.float32)
    explained = 1 - float(np.mean(np.square(trunk.decoder(trunk.encoder(standardized)) - standardized)))
    print(f"Return {score:.0f} of 500. The decoder explains {explained:.0%} of an observation's variance.")
    return explained


if __name__ == "__main__":
    main()
