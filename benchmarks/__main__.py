"""Times each job beside its peer, and prints the ratios. See docs/performance.md."""

import argparse
import importlib
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

SUITES = (
    *("decoding", "glore", "kinetics", "epoch", "compiling", "temporal"),
    *("pcl", "lipschitz", "captioning", "features", "lists", "reports"),
)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    files = {"nargs": "+", "default": [], "type": parse_existing_file, "metavar": "FILE"}
    parser.add_argument("--videos", **files, help="as in Kinetics, at about 340x256 and at 720p")
    parser.add_argument("--segment-videos", **files, help="as in Something-Something")
    parser.add_argument(
        "--captions", type=parse_existing_file, metavar="FILE", help="as in YouCook2"
    )
    parser.add_argument("--repeats", type=int, default=1, help="each side's median counts")
    parser.add_argument("--compile", action="store_true", help="compile our side on a CPU too")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}. Choose from {', '.join(SUITES)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


def parse_existing_file(name: str) -> Path:
    if not Path(name).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {name}")
    return Path(name).absolute()


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def print_suite(name: str, options: argparse.Namespace) -> None:
    """A suite yields rows, and sentences about what is not a time."""
    from benchmarks.inputs import Inputs

    rows, notes = defaultdict(list), []
    files = options.videos, options.segment_videos, options.captions
    settings = {"compile": "always"} if options.compile else {}
    for _ in range(options.repeats):
        notes.clear()
        with tempfile.TemporaryDirectory() as directory:
            inputs = Inputs(Path(directory), *files, settings)
            for result in importlib.import_module(f"benchmarks.{name}").run_suite(inputs):
                (notes if isinstance(result, str) else rows[result.job]).append(result)
    print(f"\n## {name}\n\n| Job | Peer | Ours | Ratio | Target |\n|---|---|---|---|---|")
    for job, repeats in rows.items():
        our_time = statistics.median(row.ours for row in repeats)
        other = repeats[0].peer and statistics.median(row.peer for row in repeats)
        ratio = f"{other / our_time:.2f}x" if other else ""
        cells = job, format_duration(other), format_duration(our_time), ratio, repeats[0].target
        print(f"| {' | '.join(cells)} |")
    print("", *notes, sep="\n", flush=True)


def main() -> None:
    options = parse_options()

    import torch

    from ignite_tasks.core.processes import count_usable_cores

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{count_usable_cores()} cores, {gpu}, torch {torch.__version__}", flush=True)
    for name in options.suites or SUITES:
        print_suite(name, options)


if __name__ == "__main__":
    main()
