"""Classifies the files in a data directory."""

from collections.abc import Iterator
from pathlib import Path

from ignite_tasks.data.files import walk_directory

VIDEO_SUFFIXES = (
    *(".mp4", ".avi", ".webm", ".mkv", ".mov", ".m4v", ".mpg", ".mpeg"),
    *(".wmv", ".flv", ".ogv", ".3gp", ".mts", ".m2ts", ".ts", ".gif"),
)
FRAME_SUFFIXES = (".jpg", ".jpeg", ".png")
LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".lst", ".list")


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def strip_video_suffix(name: str) -> str:
    return name.rpartition(".")[0] if is_video(name) else name


def get_stem(path: str) -> str:
    return strip_video_suffix(path.rpartition("/")[2])


def get_parent_name(path: str) -> str:
    return path.rpartition("/")[0].rpartition("/")[2]


def list_videos(directory: Path, skipped: list[str] | None = None) -> Iterator[str]:
    """Yield the relative paths of video files and of directories of frames.

    Args:
        directory: The root of the search.
        skipped: Receives the paths of other files, except for lists and documentation.
    """
    for prefix, names in walk_directory(directory):
        videos = [prefix + name for name in names if is_video(name)]
        has_frames = (
            prefix and not videos and any(n.lower().endswith(FRAME_SUFFIXES) for n in names)
        )
        if skipped is not None and len(videos) < len(names):
            expected: tuple[str, ...] = (*VIDEO_SUFFIXES, *LIST_SUFFIXES, ".md", ".db", ".ini")
            expected += FRAME_SUFFIXES if has_frames else ()
            skipped += [prefix + name for name in names if not name.lower().endswith(expected)]
        yield from [prefix.rstrip("/")] if has_frames else videos
