"""Rebuilds the tables and curves of docs/benchmarks.md from docs/results/.

Given the folders that `acktr reproduce` wrote, it first copies their runs' results there.
"""

import argparse
import re
from dataclasses import replace
from pathlib import Path

from acktr.experiments import report
from acktr.experiments.results import Result
from acktr.experiments.suites import SUITES, find_suite, task_of
from acktr.storage.directory import RunConfig
from scripts import bench_ablations, bench_learning, bench_minutes
from scripts.bench_learning import RESULTS

PAGE = RESULTS.parent / "benchmarks.md"
PLOTS = RESULTS.parent / "plots"
_OTHER_TABLES = {
    "ablations": bench_ablations.table,
    "small-tasks": bench_learning.table,
    "minutes": bench_minutes.table,
}
_TABLE = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.S)


def recorded(name: str) -> list[Result]:
    """Suites that share a preset share its folder. There, a run is of the suite that has figures for its task."""
    suite = find_suite(name)
    results = [Result.read(path) for preset in suite.presets for path in sorted((RESULTS / preset).glob("*.json"))]
    is_shared = any(find_suite(other).presets[0] in suite.presets for other in SUITES if other != name)
    return [result for result in results if not is_shared or task_of(result.env) in suite.published[0].scores]


def _file_of(result: Result, run: str) -> Path:
    """A run replaces the earlier one of its task and seed, unless it is of a longer budget with published figures."""
    is_longer = any(
        str(result.steps) in source.longer and task_of(result.env) in source.scores
        for name in SUITES
        for source in find_suite(name).published
    )
    return RESULTS / result.preset / (f"{run}-{result.steps}.json" if is_longer else f"{run}.json")


def rebuilt_page() -> str:
    def table(name: str) -> str:
        return report.table(find_suite(name), recorded(name)) if name in SUITES else _OTHER_TABLES[name]() + "\n"

    return _TABLE.sub(lambda match: match[1] + table(match[2]) + match[3], PAGE.read_text("utf-8"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, metavar="DIR")
    for folder in parser.parse_args().folders:
        if not (files := sorted(folder.glob("*/*/result.json"))):
            parser.error(f"{folder} holds no finished run of `acktr reproduce`")
        for path in files:
            result = Result.read(path)
            result = replace(result, settings=result.settings or RunConfig.read(path.with_name("config.toml")).settings)
            (RESULTS / result.preset).mkdir(exist_ok=True)
            result.write(_file_of(result, path.parent.name))
    PAGE.write_text(rebuilt_page(), "utf-8")
    for name in SUITES:
        report.draw(find_suite(name), recorded(name), PLOTS / f"{name}.png")
    bench_ablations.draw(PLOTS / "ablations.png")
    bench_minutes.draw(PLOTS / "minutes.png")


if __name__ == "__main__":
    main()
