"""A stop signal only sets a flag, which the trainer reads between updates and batches."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# Schedulers announce a time limit with SIGTERM, SIGUSR1, SIGUSR2 or SIGXCPU.
STOP_SIGNALS = (
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)

received = 0


@contextmanager
def use_signal_handler(numbers: Iterable[int], handler: Any) -> Iterator[None]:
    """Install `handler` for the block. Only the main thread can, so others change nothing."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main_thread}
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, signal.SIG_DFL if previous_handler is None else previous_handler)


def list_stop_signals() -> list[signal.Signals]:
    """Under `nohup`, SIGHUP is ignored and must stay so."""
    ignores_hangup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (ignores_hangup and number == signal.SIGHUP)]


@contextmanager
def catch_stop_signals() -> Iterator[None]:
    global received
    with use_signal_handler(list_stop_signals(), _record_signal):
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            received = 0


def _record_signal(number: int, frame: FrameType | None) -> None:
    global received
    if received == number == signal.SIGINT:
        raise KeyboardInterrupt  # the second Ctrl-C does not wait for a snapshot
    received = received or number
