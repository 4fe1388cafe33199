"""Defers SIGTERM, Ctrl-C and a scheduler's warnings until training can stop without losing work."""

import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

received = 0
"""The number of the signal that asked training to stop, or 0."""


def get_stop_signals() -> list[signal.Signals]:
    """Returns the signals on which a run saves and exits. Under `nohup`, SIGHUP stays ignored."""
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2]
    return numbers if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [*numbers, signal.SIGHUP]


def set_handler(handler: Any, numbers: Iterable[int]) -> None:
    """Sets the handler of the signals. Does nothing outside the main thread, which alone has handlers."""
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            signal.signal(number, handler)


@contextmanager
def override_handlers(handler: Any, numbers: Iterable[int]) -> Iterator[None]:
    previous_handlers = {number: signal.getsignal(number) for number in numbers}
    set_handler(handler, previous_handlers)
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            set_handler(previous_handler, [number])


def defer_stop_signals(has_received_sigterm: bool) -> None:
    """Only records the stop signals from now on. Lightning restores the handlers when `fit` ends."""
    global received
    received = signal.SIGTERM if has_received_sigterm else 0
    set_handler(_record_signal, get_stop_signals())


def exit_on_signal(number: int) -> NoReturn:
    """Exits with the shell's status for the signal, which may have reached only another rank."""
    global received
    received = 0
    sys.exit(128 + number)


def _record_signal(number: int, _: Any) -> None:
    global received
    received = number
    if number == signal.SIGINT:  # A second Ctrl-C interrupts at once.
        signal.signal(number, signal.default_int_handler)
