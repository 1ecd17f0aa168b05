"""Write the bare network, with class names and preprocessing."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ignite_tasks.cli import options as shared
from ignite_tasks.core.memory import import_torch
from ignite_tasks.runs.directory import find_run


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("file", metavar="FILE", type=Path, help="a .pt, .safetensors or .onnx file")
    shared.add_weights(parser)


def run(options: Namespace) -> None:
    import_torch()
    from ignite_tasks.inference.export import export_run
    from ignite_tasks.inference.trained_run import TrainedRun

    export_run(TrainedRun(find_run(options.run), weights=options.weights), options.file)
    print(f"Result: {options.file}")
