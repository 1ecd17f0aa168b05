"""A run is alive while its process holds a lock, which the kernel releases however it exits."""

import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LOCK_FILE = ".lock"
UNSUPPORTED_ERRORS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

_descriptors: set[int] = set()


def _close_inherited_descriptors() -> None:
    """A forked child would otherwise hold the lock after its parent has exited."""
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_close_inherited_descriptors)


@contextmanager
def hold_lock(path: Path) -> Iterator[bool]:
    """Lock `path` for the block, and yield whether its file system supports locks.

    Raises:
        BlockingIOError: The lock is already held.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    _descriptors.add(descriptor)
    try:
        yield _acquire_lock(descriptor)
    finally:
        if descriptor in _descriptors:
            _descriptors.remove(descriptor)
            os.close(descriptor)


def _acquire_lock(descriptor: int) -> bool:
    try:
        if command := getattr(fcntl, "F_OFD_SETLK", None):
            # A lock of the open file description. A process's POSIX lock would be released when
            # any of its code closed the file, as copying the run directory does.
            fcntl.fcntl(descriptor, command, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
        else:
            os.lockf(descriptor, os.F_TLOCK, 0)
    except PermissionError as error:
        raise BlockingIOError from error
    except OSError as error:
        if error.errno not in UNSUPPORTED_ERRORS:
            raise
        return False
    return True


def is_locked(path: Path) -> bool | None:
    """Whether the lock is held, or None if the file system supports no locks."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        os.lockf(descriptor, os.F_TEST, 0)
    except (BlockingIOError, PermissionError):
        return True
    except OSError as error:
        if error.errno not in UNSUPPORTED_ERRORS:
            raise
        return None
    finally:
        os.close(descriptor)
    return False
