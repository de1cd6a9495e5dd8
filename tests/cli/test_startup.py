import gc

from acktr.cli.startup import load_tensorflow


def test_only_what_the_first_import_made_is_kept_from_the_collector():
    frozen = gc.get_freeze_count()  # conftest.py has loaded TensorFlow
    load_tensorflow()
    assert gc.isenabled()
    assert 100_000 < gc.get_freeze_count() <= frozen
