"""Listing the files of a data directory, identifying them, and reading text."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ignite_tasks.core.errors import DataError

FINGERPRINT_BLOCK_BYTES = 4096


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


def list_subdirectories(directory: Path) -> list[Path]:
    return sorted(
        Path(e.path) for e in os.scandir(directory) if e.is_dir() and not is_hidden(e.name)
    )


def walk_directory(
    directory: str | Path, prefix: str = "", parents: tuple[str, ...] = ()
) -> Iterator[tuple[str, list[str]]]:
    """Yield each directory's relative prefix and sorted file names. Symlink cycles are skipped."""
    real = os.path.realpath(directory)
    if real in parents:
        return
    files: list[str] = []
    subdirectories: list[str] = []
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                if not is_hidden(entry.name):
                    (subdirectories if entry.is_dir() else files).append(entry.name)
    except OSError as error:
        raise DataError(f"Cannot list {directory}: {error.strerror}.") from None
    yield prefix, sorted(files)
    for name in sorted(subdirectories):
        yield from walk_directory(
            os.path.join(directory, name), f"{prefix}{name}/", (*parents, real)
        )


def compute_fingerprint(path: str | Path) -> str:
    """Hash the size and the first, middle and last block. An unreadable file gives ""."""
    if not os.path.isfile(path):  # opening a named pipe would block
        return ""
    try:
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            digest = hashlib.blake2b(str(size).encode(), digest_size=8)
            for offset in (0, size // 2, max(0, size - FINGERPRINT_BLOCK_BYTES)):
                digest.update(os.pread(file.fileno(), FINGERPRINT_BLOCK_BYTES, offset))
    except OSError:
        return ""
    return digest.hexdigest()


def read_text(path: Path, advice: str = "") -> str:
    """`advice` follows the message about a file that cannot be opened."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.{advice}") from None
    if "\0" in text:
        raise DataError(f"{path} is not UTF-8 text. Save it again as UTF-8.")
    return text


def read_json(path: Path, advice: str = "") -> Any:
    try:
        return json.loads(read_text(path, advice))
    except ValueError as error:
        raise DataError(f"{path} is not valid JSON: {error}.") from None


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines, without empty rows, comments and a spreadsheet's padding."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        line = line.strip().rstrip(",; \t")
        if line.strip('",;\t ') and not line.startswith(("# ", "sep=")):
            yield number, line
