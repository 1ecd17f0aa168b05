"""Print a run's prediction for each input."""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path

from ignite_tasks.cli import options as shared
from ignite_tasks.cli.prediction_formats import format_prediction, write_prediction_csv
from ignite_tasks.config.values import split_overrides
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.memory import import_torch
from ignite_tasks.distributed import devices
from ignite_tasks.runs.directory import find_run

PRINTED_SCORE_COUNT, PRINTED_TIMELINE_SCORE_COUNT = 5, 2


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, directory or list")
    parser.add_argument("--json", action="store_true", help="print one JSON array, in full")
    parser.add_argument("--csv", metavar="FILE", type=Path, help="write a row for each input")
    parser.add_argument("--top-k", metavar="N", type=int, help="keep the N highest scores")
    parser.add_argument(
        "--interval", metavar="SECONDS", type=float, help="give a timeline of each video"
    )
    shared.add_weights(parser)
    shared.add_set(parser)
    shared.add_gpu(parser)


def run(options: Namespace) -> int:
    if options.csv:
        _check_csv_path(options.csv, options.inputs)
    import_torch()
    from ignite_tasks.distributed.context import DistributedContext
    from ignite_tasks.inference.prediction import iterate_predictions, limit_scores
    from ignite_tasks.inference.trained_run import TrainedRun

    trained = TrainedRun(find_run(options.run), split_overrides(options.set), options.weights)
    context = DistributedContext(devices.check_gpus(devices.parse_gpus(options.gpu))[0])
    default_count = PRINTED_TIMELINE_SCORE_COUNT if options.interval else PRINTED_SCORE_COUNT
    results, out = [], sys.stdout
    with redirect_stdout(sys.stderr):  # what the experiment prints is no part of the answer
        arguments = trained, options.inputs, context, options.top_k, options.interval
        for result in iterate_predictions(*arguments):
            results.append(result)
            if "error" in result:
                print(f"Error: {result['input']}: {result['error']}")
            elif not options.json:
                text = format_prediction(limit_scores(result, options.top_k or default_count))
                print(text, file=out, flush=True)
    if options.json:
        print("[" + ",\n ".join(json.dumps(result) for result in results) + "]")
    if options.csv:
        write_prediction_csv(options.csv, results, is_ranked=options.top_k is not None)
        print(f"Result: {options.csv}", file=sys.stderr if options.json else out)
    return 2 if any("error" in result for result in results) else 0


def _check_csv_path(path: Path, inputs: list[str]) -> None:
    if path.suffix.lower() != ".csv":  # a forgotten file name would make the first input the target
        raise UserError(f"--csv takes a file name that ends in .csv, got {path}.")
    if not path.parent.is_dir():
        raise UserError(f"--csv {path}: there is no directory {path.parent}.")
    if path.resolve() in (Path(name).resolve() for name in inputs):
        raise UserError(f"--csv {path} would overwrite an input. Choose another name.")
