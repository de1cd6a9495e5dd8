"""A small recorded network and its batches, for tests of the optimiser that need any model."""

from typing import Any

from acktr import kfac
from common.reference_models import batches, build_model, build_objective, load_case

CASE = load_case("mlp_regular")
BATCHES = batches(CASE)


def classifier(**settings: Any) -> tuple[Any, kfac.KfacOptimizer]:
    model = build_model(CASE)
    return model, kfac.KfacOptimizer(build_objective(CASE, model), model.trainable_variables, **settings)


def run(optimizer: kfac.KfacOptimizer, start: int, stop: int) -> list[kfac.StepReport]:
    return [optimizer.step(*BATCHES[index % len(BATCHES)]) for index in range(start, stop)]
