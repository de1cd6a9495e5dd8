import importlib

import pytest

LEAST = {"environment": 0.9, "network": 200, "loop": 200, "minigrid": 0.9, "auxiliary_loss": 0.9}


@pytest.mark.learning
@pytest.mark.parametrize("name", LEAST)
def test_example_learns(name):
    assert importlib.import_module(f"scripts.example_{name}").main() > LEAST[name]
