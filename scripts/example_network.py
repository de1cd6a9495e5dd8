"""A Keras model of your own as the trunk. It has no K-FAC code, and the agent adds the heads."""

import keras

import acktr


def residual_trunk() -> keras.Model:
    observations = keras.Input((4,))
    hidden = keras.layers.Dense(32)(observations)
    branch = keras.layers.Dense(32, activation="gelu")(keras.layers.LayerNormalization()(hidden))
    return keras.Model(observations, keras.layers.Activation("tanh")(hidden + branch))


def main() -> float:
    with acktr.ACKTR("CartPole-v1", network=residual_trunk) as agent:
        agent.learn(30_000)
        print(agent.optimizers["actor"].summary())
        score = acktr.evaluate(agent).mean_return
    print(f"Return {score:.0f} of 500.")
    return score


if __name__ == "__main__":
    main()
