"""Options that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path


def parse_count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not an integer >= 0")
    return int(text)


def add_gpu(parser: ArgumentParser, accepts_auto: bool = False) -> None:
    auto = "auto or auto:4 to queue for free GPUs; " * accepts_auto
    parser.add_argument(
        "-g",
        "--gpu",
        help=f"0; 0,1,2,3 for one process per GPU; {auto}-1 for the CPU "
        "(default: GPU 0 if there is one)",
    )


def add_loaders(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-l",
        "--loader_threads",
        type=parse_count,
        metavar="N",
        help="loader processes per rank; 0 loads in the main process (default: fits the cores)",
    )


def add_out(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        default=Path("results"),
        help="parent of the run directories (default: results)",
    )


def add_set(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="replace a top-level setting; repeatable",
    )


def add_weights(parser: ArgumentParser) -> None:
    parser.add_argument("--weights", metavar="FILE", help="default: best.pt, else model.pt")
