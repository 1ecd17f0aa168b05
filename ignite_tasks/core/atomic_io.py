"""Writing files so that a kill or a full disk leaves the old version intact."""

import errno
import json
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ignite_tasks.core.errors import RunError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def write_atomically(target: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path beside `target`, and rename it to `target` once the block has written it.

    A durable file is on the disk before it takes the name, so it also survives a power cut.
    """
    # The name is short because the target's may already be at the file system's limit.
    partial = target.with_name(f".{target.name[:40]}.{threading.get_native_id()}{PARTIAL_SUFFIX}")
    try:
        yield partial
        if durable:
            _sync_path(partial)
        os.replace(partial, target)
        if durable:
            _sync_path(target.parent)
    except OSError as error:
        raise RunError(f"Could not write {target}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):  # no such operation
            raise
    finally:
        os.close(descriptor)


def write_json(target: Path, value: Any, durable: bool = True) -> None:
    """Write strict JSON: NaN and infinity become null."""
    with write_atomically(target, durable) as partial:
        partial.write_text(json.dumps(replace_non_finite(value), indent=4, allow_nan=False) + "\n")


def replace_non_finite(value: Any) -> Any:
    """`value` with null in place of the numbers that JSON lacks."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_non_finite(item) for item in value]
    return value
