"""Show how a data directory or an annotation file will be read."""

import ast
import io
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ignite_tasks.config.values import split_overrides
from ignite_tasks.core.errors import DataError, check_choice

SETTINGS = (
    *("train_path", "val_path", "test_path", "class_names", "column_map", "label_type"),
    *("group_pattern", "val_share", "split_seed"),
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", type=Path, help="a directory, list or class file")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help=f"an argument of VideoFolder: {', '.join(SETTINGS)}",
    )
    parser.add_argument("--verify-decode", action="store_true", help="decode every file")


def run(options: Namespace) -> int:
    from ignite_tasks.data.inspection import inspect_class_file, inspect_images
    from ignite_tasks.video import inspection
    from ignite_tasks.video.layout import is_class_file

    settings = {
        check_choice("--set", name, SETTINGS): _parse_value(name, text)
        for name, text in split_overrides(options.set).items()
    }
    if isinstance(sys.stdout, io.TextIOWrapper):  # names need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    path = options.data.expanduser()
    if not path.exists():
        raise DataError(f"There is no file or directory {path}.")
    if not settings and path.is_file() and _is_caption_file(path):
        _inspect_captions(path)
    elif not settings and path.is_file() and is_class_file(path):
        inspect_class_file(path)
    elif not settings and path.is_dir() and inspection.is_image_dataset(path):
        return 2 if inspect_images(path, options.verify_decode) else 0
    elif inspection.inspect_videos(path, settings, options.verify_decode):
        return 2
    return 0


def _parse_value(name: str, text: str) -> Any:
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text
    return text if name.endswith(("_path", "_pattern")) and value is not None else value


def _is_caption_file(path: Path) -> bool:
    from ignite_tasks.video.layout import read_text_prefix

    text = read_text_prefix(path)
    return any(key in text for key in ('"timestamps"', '"database"', "caption,", "caption\t"))


def _inspect_captions(path: Path) -> None:
    from ignite_tasks.captioning.annotations import Annotations
    from ignite_tasks.data.inspection import format_range

    videos = Annotations(path).videos
    events = [event for timeline in videos.values() for event in timeline.events]
    print(f"Captions: {len(events)} events in {len(videos)} videos")
    print(f"  Seconds per video: {format_range([video.duration for video in videos.values()])}")
    print(f"  Seconds per event: {format_range([event.end - event.start for event in events])}")
    print(f"  Words per event: {format_range([len(event.sentence.split()) for event in events])}")
    print(f"  First event: {events[0].start:g} to {events[0].end:g} s, {events[0].sentence!r}")
