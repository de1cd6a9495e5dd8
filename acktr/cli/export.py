"""Write the policy as a SavedModel, or for ONNX or LiteRT, and check it against the agent."""

import argparse
from pathlib import Path

from acktr.cli.loading import load_agent
from acktr.cli.parser import add_agent_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_agent_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="PATH", help="a new file, or a SavedModel's folder")
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("savedmodel", "onnx", "litert"),
        help="default: onnx for a name that ends in .onnx, litert for .tflite, and otherwise savedmodel",
    )


def run(arguments: argparse.Namespace) -> int:
    with load_agent(arguments) as agent:
        from acktr.export import export
        from acktr.export.formats import choose_format

        inputs, difference = export(agent, arguments.out, arguments.format)
    title = choose_format(arguments.format, arguments.out).title
    print(f"The {title} is in {arguments.out}. It differs from predict by at most {difference:.1g}. Its inputs:")
    for name, spec in inputs.items():
        print(f"  {name}: {spec.dtype.name} {spec.shape.as_list()}")
    return 0
