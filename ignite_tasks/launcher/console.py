"""Copies what is printed into train.log."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import IO, Any, TextIO

CLEAR_LINE = "\r\033[K"


class _TeeStream:
    """A stream that also appends its lines, with the time, to a file."""

    def __init__(self, stream: TextIO, log: IO[bytes]) -> None:
        self._stream, self._log = stream, log
        self._line = ""

    def write(self, text: str) -> int:
        # A closed pipe, as after `| head`, or a full disk is no reason to lose the update.
        with suppress(OSError):
            clears_bar = text and not self._line and self._stream.isatty()
            self._stream.write(CLEAR_LINE + text if clears_bar else text)
        *lines, rest = (self._line + text).split("\n")
        self._line = rest[max(rest.rfind("\r"), 0) :]
        if lines and not self._log.closed:  # a logging handler may keep this stream after the run
            self.flush()
            now = time.strftime("%Y-%m-%d %H:%M:%S")
            # Only the last state of a line that was redrawn, such as a user's progress bar.
            final_lines = (line.rstrip("\r").rpartition("\r")[2] for line in lines)
            stamped = "".join(f"{now}  {line}\n" for line in final_lines)
            with suppress(OSError):
                self._log.write(stamped.encode(errors="backslashreplace"))
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def copy_output_to_log(run: Path, rank: int) -> Iterator[None]:
    """Other ranks' standard output is dropped, so that there is one table. Their errors show."""
    with ExitStack() as stack:
        log = stack.enter_context((run / "train.log").open("ab", buffering=0))
        stdout: Any = (
            _TeeStream(sys.stdout, log) if rank == 0 else stack.enter_context(open(os.devnull, "w"))
        )
        stderr: Any = _TeeStream(sys.stderr, log)
        stack.enter_context(redirect_stdout(stdout))
        stack.enter_context(redirect_stderr(stderr))
        yield
