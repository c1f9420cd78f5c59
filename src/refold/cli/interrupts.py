"""Ctrl-C ends the program without a traceback, whenever it comes."""

import atexit
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STATUS_INTERRUPTED = 128 + signal.SIGINT


@contextmanager
def quiet_interrupts() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether Ctrl-C was pressed.

    The first press raises KeyboardInterrupt, so that the job saves its work. A second one kills.
    """
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield lambda: False  # a background job, which Ctrl-C is not meant for
        return
    presses = []

    def interrupt(number: int, frame: object) -> None:
        presses.append(number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        raise KeyboardInterrupt

    def kill_if_swallowed(unraisable: "sys.UnraisableHookArgs") -> None:
        """End the program, since Python only prints what a finalizer raises, and carries on."""
        if presses:
            signal.raise_signal(signal.SIGINT)
        usual_hook(unraisable)

    usual_hook, sys.unraisablehook = sys.unraisablehook, kill_if_swallowed
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield lambda: bool(presses)
    finally:
        # Registered last, so that it runs before the other exit handlers.
        atexit.register(signal.signal, signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = usual_hook
