"""The `ignite-tasks` program. Commands import torch only once they need it."""

import argparse
import os
import re
import sys
from collections.abc import Sequence

from ignite_tasks.cli import (
    evaluate,
    export,
    features,
    inspect,
    new,
    predict,
    prepare,
    report,
    stop,
    train,
)
from ignite_tasks.core.memory import keep_freed_memory
from ignite_tasks.launcher.exit_status import run_with_error_handling

COMMANDS = (train, stop, evaluate, predict, export, report, inspect, prepare, new, features)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ignite-tasks", description="A Chainer-style trainer on PyTorch Ignite."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command._negative_number_matcher = re.compile(r"-\d+(,-?\d+)*$")  # -g -1,-1 is a value
        command.set_defaults(run_command=module.run)
        module.add_arguments(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    # By default torch's idle threads spin for milliseconds, on cores that loaders are waiting for.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    keep_freed_memory()
    options = build_parser().parse_args(sys.argv[1:] if arguments is None else arguments)
    return run_with_error_handling(lambda: options.run_command(options))
