import numpy as np
import pytest

from common.reference_models import FOLDER, batches, build_optimizer, load_case

CASES = sorted(path.stem for path in FOLDER.glob("*.json"))


def test_all_cases_are_present():
    assert len(CASES) == 18


@pytest.mark.parametrize("name", CASES)
def test_replays_the_original(name):
    case = load_case(name)
    model, optimizer = build_optimizer(case)
    tolerance = 1e-8 if case["dtype"] == "float64" else 1e-3
    before = case["weights"]
    for batch, after, damping, rho in zip(
        batches(case), case["weights_after"], case["damping_after"], case["rho"], strict=True
    ):
        report = optimizer.step(*batch)
        for ours, theirs, old in zip(model.get_weights(), after, before, strict=True):
            assert np.abs(ours - theirs).max() <= tolerance * np.abs(np.subtract(theirs, old)).max()
        assert report.damping == pytest.approx(damping)
        assert report.rho == pytest.approx(np.nan if rho is None else rho, nan_ok=True)
        before = after
