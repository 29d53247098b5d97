"""Defers SIGINT and SIGTERM until the workers have saved their checkpoints."""

import contextlib
import signal
import threading
from collections.abc import Iterator

STOP_TIMEOUT_SECONDS = 10


@contextlib.contextmanager
def defer_stop_signals() -> Iterator[threading.Event]:
    """Yields an event that SIGINT or SIGTERM sets.

    KeyboardInterrupt is then raised on exit, on a subsequent SIGINT, or after STOP_TIMEOUT_SECONDS.
    """
    stop_event, main_thread = threading.Event(), threading.main_thread()
    timer = threading.Timer(STOP_TIMEOUT_SECONDS, signal.pthread_kill, [main_thread.ident, signal.SIGINT])

    def handle_signal(signal_number: int, frame: object) -> None:
        if not stop_event.is_set():
            stop_event.set()
            timer.start()
        elif signal_number == signal.SIGINT:
            raise KeyboardInterrupt

    with preserve_signal_handlers():
        for signal_number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is main_thread else ():
            signal.signal(signal_number, handle_signal)
        try:
            yield stop_event
        finally:
            timer.cancel()
    if stop_event.is_set():
        raise KeyboardInterrupt


@contextlib.contextmanager
def preserve_signal_handlers() -> Iterator[None]:
    """Restores the signal handlers on exit, because Ray and Tune replace them."""
    original_handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield
    finally:
        for signal_number, handler in original_handlers.items():
            if handler is not None and signal.getsignal(signal_number) is not handler:
                signal.signal(signal_number, handler)
