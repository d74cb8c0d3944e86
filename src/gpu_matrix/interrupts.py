"""Ctrl-C and SIGTERM unwind the program once, and then leave its clean-up alone."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_code = 128 + number


@contextmanager
def interruptible() -> Iterator[None]:
    """The first signal raises `Interrupted`; later ones are dropped."""
    received: list[int] = []

    def raise_once(number: int, frame: FrameType | None) -> None:
        if not received:
            received.append(number)
            raise Interrupted(number)

    with _handled_by(raise_once):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold signals back until the block is done."""
    received: list[int] = []
    with _handled_by(lambda number, frame: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    # Under nohup, closing the terminal must go on meaning nothing.
    hangups_ignored = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    numbers = [number for number in _SIGNALS if not (hangups_ignored and number == signal.SIGHUP)]
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
