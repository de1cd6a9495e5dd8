"""Write the policy as a TensorFlow SavedModel, and check it against the agent."""

import argparse
from pathlib import Path

from acktr.cli.loading import load_agent
from acktr.cli.parser import add_agent_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_agent_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder for the model")


def run(arguments: argparse.Namespace) -> int:
    with load_agent(arguments) as agent:
        from acktr.runs.export import export

        inputs, difference = export(agent, arguments.out)
    print(f"The SavedModel is in {arguments.out}. It differs from predict by at most {difference:.1g}. Its inputs:")
    for name, spec in inputs.items():
        print(f"  {name}: {spec.dtype.name} {spec.shape.as_list()}")
    return 0
