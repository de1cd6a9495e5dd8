import importlib

import pytest

# The decoder explains 0.85 to 0.98 of the variance, by its first weights, and less than none without its loss.
LEAST = {"environment": 0.9, "network": 200, "loop": 200, "minigrid": 0.9, "auxiliary_loss": 0.7}


@pytest.mark.parametrize("name", LEAST)
def test_example_learns(name):
    assert importlib.import_module(f"scripts.example_{name}").main() > LEAST[name]
