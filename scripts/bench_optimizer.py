"""K-FAC against tuned Adam and SGD: steps and seconds to a given training loss on scikit-learn's digits.

Each optimiser's settings are chosen from a grid on one seed, by the fewest steps, and then run on three others.
The seconds leave out tracing and the checks of the loss.
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.datasets import load_digits

from acktr.cli.startup import load_tensorflow

TUNING_SEED, SEEDS = 100, (0, 1, 2)
CHECK_EVERY = 10


class Task(NamedTuple):
    target: float
    batch_size: int
    max_steps: int


TASKS = {"autoencoder": Task(0.3, 512, 4_000), "cnn": Task(0.02, 128, 1_500)}
GRIDS: dict[str, dict[str, tuple[float, ...]]] = {
    "kfac": {"learning_rate": (0.1, 0.01), "norm_constraint": (0.001, 0.0002)},
    "adam": {"learning_rate": (0.003, 0.001, 0.01, 0.03)},
    "sgd": {"learning_rate": (0.1, 0.03, 0.3, 0.01)},  # with momentum 0.9
}


def build(task: str) -> tuple[Any, Callable[..., Any]]:
    """Return the model and its objective."""
    import keras
    import tensorflow as tf
    from keras import layers

    from acktr import kfac

    if task == "autoencoder":
        hidden = [layers.Dense(units, None if units == 8 else "tanh") for units in (128, 64, 32, 8, 32, 64, 128)]
        model = keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(64)])
    else:
        convolutions = [layers.Conv2D(16, 3, activation="relu"), layers.Conv2D(16, 3, activation="relu")]
        model = keras.Sequential(
            [keras.Input((64,)), layers.Reshape((8, 8, 1)), *convolutions, layers.Flatten(), layers.Dense(10)]
        )

    def objective(images: tf.Tensor, labels: tf.Tensor) -> Any:
        outputs = model(images)
        if task == "autoencoder":
            return tf.reduce_mean(tf.reduce_sum((outputs - images) ** 2, 1)) / 2, kfac.Normal(outputs)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs)), kfac.Categorical(
            outputs
        )

    return model, objective


def stepper(
    name: str, settings: dict[str, float], model: Any, objective: Callable[..., Any], seed: int
) -> Callable[..., Any]:
    import keras
    import tensorflow as tf

    from acktr import kfac

    variables = model.trainable_variables
    if name == "kfac":
        return kfac.KfacOptimizer(objective, variables, seed=seed, **settings).step
    optimizer = keras.optimizers.Adam(**settings) if name == "adam" else keras.optimizers.SGD(momentum=0.9, **settings)
    optimizer.build(variables)

    @tf.function
    def step(*batch: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = objective(*batch)[0]
        optimizer.apply(tape.gradient(loss, variables), variables)

    return step


def race(task: str, name: str, settings: dict[str, float], seed: int, max_steps: float) -> tuple[float, float]:
    """Return the steps and seconds until the loss on all the data reaches the target, or infinities."""
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(seed)
    digits, rng = load_digits(), np.random.default_rng(seed)
    images, labels = (digits.data / 16).astype(np.float32), digits.target
    model, objective = build(task)
    step, full_loss = stepper(name, settings, model, objective, seed), tf.function(lambda: objective(images, labels)[0])
    seconds = 0.0
    for count in range(1, int(max_steps) + 1):
        rows = rng.choice(len(images), TASKS[task].batch_size, replace=False)
        start = time.perf_counter()
        step(images[rows], labels[rows])
        seconds += (time.perf_counter() - start) * (count not in (1, 6))  # K-FAC traces again after its cold steps
        if count % CHECK_EVERY == 0 and not (loss := float(full_loss())) > TASKS[task].target:
            return (count, seconds) if math.isfinite(loss) else (math.inf, math.inf)
    return math.inf, math.inf


def tuned(task: str, name: str) -> dict[str, float]:
    candidates = [dict(zip(GRIDS[name], values, strict=True)) for values in itertools.product(*GRIDS[name].values())]
    best, fewest = candidates[0], float(TASKS[task].max_steps)
    for settings in candidates:
        if (steps := race(task, name, settings, TUNING_SEED, fewest)[0]) < fewest:
            best, fewest = settings, steps
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    tasks = parser.parse_args().tasks
    load_tensorflow()
    print("| Task | Optimiser | Settings | Steps, each seed | Mean | Seconds, each seed | Mean |\n" + "|---" * 7 + "|")
    for task, name in itertools.product(tasks, GRIDS):
        settings = tuned(task, name)
        steps, seconds = np.transpose([race(task, name, settings, seed, TASKS[task].max_steps) for seed in SEEDS])
        cells = [task, name, ", ".join(f"{key} {value}" for key, value in settings.items())]
        for values, digits in ((steps, 0), (seconds, 1)):
            *each, mean = (f"{x:,.{digits}f}" if math.isfinite(x) else "not reached" for x in [*values, values.mean()])
            cells += ["; ".join(each), mean]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
