"""The cores that this process may use. Under a scheduler, or beside other runs, they are fewer than the machine's."""

import os

FEW_CORES = 4  # up to so many, it pays to act on one of them and leave the others to the environments


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
