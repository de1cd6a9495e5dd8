"""Rebuilds the tables and curves of docs/benchmarks.md from docs/results/.

Given the folders that `acktr reproduce` wrote, it first copies their runs' results there.
"""

import argparse
import re
from dataclasses import replace
from pathlib import Path

from acktr.experiments import report
from acktr.experiments.results import Result
from acktr.experiments.suites import SUITES, find_suite
from acktr.storage.directory import RunConfig
from scripts import bench_ablations, bench_learning
from scripts.bench_learning import RESULTS

PAGE = RESULTS.parent / "benchmarks.md"
PLOTS = RESULTS.parent / "plots"
_OTHER_TABLES = {"ablations": bench_ablations.table, "small-tasks": bench_learning.table}
_TABLE = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.S)


def recorded(suite: str) -> list[Result]:
    folders = [RESULTS / preset for preset in find_suite(suite).presets]
    return [Result.read(path) for folder in folders for path in sorted(folder.glob("*.json"))]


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
            result.write(RESULTS / result.preset / f"{path.parent.name}.json")
    PAGE.write_text(rebuilt_page(), "utf-8")
    for name in SUITES:
        report.draw(find_suite(name), recorded(name), PLOTS / f"{name}.png")
    bench_ablations.draw(PLOTS / "ablations.png")


if __name__ == "__main__":
    main()
