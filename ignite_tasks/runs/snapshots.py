"""The snapshot files in a run directory."""

import re
import zipfile
from pathlib import Path

# Present from a run's creation until its first snapshot, so that deleted snapshots are noticed.
NO_SNAPSHOT_MARKER = ".no-snapshot-yet"


def get_snapshot_path(run: Path, iteration: int) -> Path:
    return run / f"snapshot_iter_{iteration}.pt"


def list_snapshots(run: Path) -> dict[int, Path]:
    """The snapshots by iteration, oldest first."""
    matches = (re.fullmatch(r"snapshot_iter_(\d+)\.pt", path.name) for path in run.iterdir())
    return dict(sorted((int(match[1]), run / match[0]) for match in matches if match))


def find_newest_snapshot(run: Path) -> Path | None:
    return next(reversed(list_snapshots(run).values()), None)


def verify_snapshot(snapshot: Path) -> bool:
    """Whether every checksum is correct. `torch.load` does not detect flipped bits."""
    try:
        with zipfile.ZipFile(snapshot) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError, RuntimeError):
        return False
