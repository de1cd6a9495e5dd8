import importlib

import pytest


@pytest.mark.parametrize(("name", "least"), [("environment", 0.9), ("network", 200), ("loop", 200)])
def test_example_learns(name, least):
    assert importlib.import_module(f"scripts.example_{name}").main() > least
