"""Write the feature files that captioning trains on, from a folder of videos."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ignite_tasks.captioning.run_backbone import open_run
from ignite_tasks.cli import options as shared
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.memory import import_torch
from ignite_tasks.distributed import devices
from ignite_tasks.runs.directory import find_run


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="VIDEOS", type=Path)
    parser.add_argument("target", metavar="FOLDER", type=Path)
    parser.add_argument("--run", help="a run that classifies clips (default: torchvision's S3D)")
    parser.add_argument(
        "--weights", metavar="FILE", help="default: the run's own, or S3D's from Kinetics-400"
    )
    parser.add_argument("--rate", type=float, default=1.0, help="features a second (default: 1)")
    shared.add_gpu(parser)


def run(options: Namespace) -> int:
    import_torch()
    from ignite_tasks.captioning.extraction import videos_by_id, write_features
    from ignite_tasks.captioning.extractor import S3D, Extractor
    from ignite_tasks.distributed.context import DistributedContext
    from ignite_tasks.inference.backend import use_device

    gpus = devices.check_gpus(devices.parse_gpus(options.gpu))
    if len(gpus) > 1:
        raise UserError("`features` uses one device. Give -g a single number.")
    videos, context = videos_by_id(options.source), DistributedContext(gpus[0])
    network = str(find_run(options.run).path) if options.run else S3D
    with use_device(context):
        extractor = Extractor(network, options.weights, options.rate, context.device, open_run)
        failures = write_features(videos, options.target, extractor, options.source)
    for failure in failures:
        print(f"Error: {failure}", file=sys.stderr)
    print(f"{len(videos) - len(failures)} of {len(videos)} videos have features.")
    print(f"Result: {options.target}")
    return 2 if failures else 0
