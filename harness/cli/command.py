"""The entry point of every command: exit statuses, and error messages without a traceback."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

import harness
from commem.errors import InputError
from harness.cli.options import parse_settings
from harness.environment import check_platform

EXIT_SUCCESS, EXIT_FAILURE, EXIT_BAD_INPUT, EXIT_INTERRUPTED = 0, 1, 2, 130


def install_sigterm_handler() -> None:
    """Makes the first SIGTERM raise KeyboardInterrupt. SLURM sends it before it ends a job, and may send it twice."""

    def handle_sigterm(signal_number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, handle_sigterm)


def run_experiment(arguments: argparse.Namespace) -> int:
    """Calls `harness.run` with the parsed `arguments` of `sweep` or `evaluate`, and returns the exit status."""
    arguments.set = parse_settings(arguments.set)
    results = harness.run(**vars(arguments))
    return EXIT_FAILURE if results.failed else EXIT_SUCCESS


def run_main(main: Callable[[], int]) -> NoReturn:
    """Calls `main` and exits with its return value, or with the exit status for the error that it raises."""
    # OpenMP's threads spin for milliseconds by default, which makes a run many times slower on a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    install_sigterm_handler()
    try:
        check_platform()
        exit_status = main()
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        exit_status = EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILURE
    except KeyboardInterrupt as interrupt:
        print(f"\nStopped. {interrupt}", file=sys.stderr)
        exit_status = EXIT_INTERRUPTED
    sys.exit(exit_status)
