"""Mirror a video data directory in a form that decodes fast."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ignite_tasks.cli.options import parse_count
from ignite_tasks.core.errors import format_truncated_list
from ignite_tasks.core.processes import count_usable_cores


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", type=Path)
    parser.add_argument("target", metavar="DST", type=Path)
    parser.add_argument(
        "--short-side",
        type=parse_count,
        default=288,
        metavar="PIXELS",
        help="shrink larger videos to this; 0 keeps every size (default: 288)",
    )
    parser.add_argument("-j", "--jobs", type=parse_count, help="processes (default: all cores)")


def run(options: Namespace) -> None:
    from ignite_tasks.video.prepare import prepare_dataset

    process_count = options.jobs or count_usable_cores()
    result = prepare_dataset(options.source, options.target, options.short_side, process_count)
    for error in result.errors:
        print(f"Could not read {error}", file=sys.stderr)
    if result.removed:
        names = format_truncated_list(result.removed)
        print(f"Removed {len(result.removed)} copies whose source is gone: {names}")
    print(
        f"{result.written_count} files written, {result.current_count} up to date, "
        f"{len(result.errors)} unreadable. Train with --set data={options.target}"
    )
    print(f"Result: {options.target}")
