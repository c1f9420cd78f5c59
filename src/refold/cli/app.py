"""The `refold` program: how it starts, and the status with which it ends."""

import os
import sys

from refold.basics.errors import DifferenceError, RefoldError, VerificationError
from refold.cli.interrupts import STATUS_INTERRUPTED, quiet_interrupts
from refold.cli.tuning import tune_process


def main() -> None:
    tune_process()
    with quiet_interrupts() as interrupted:
        try:
            status = _run()
        except BaseException as error:
            # A library may turn Ctrl-C into an error of its own.
            status = STATUS_INTERRUPTED if interrupted() else _explain(error)
        if status == STATUS_INTERRUPTED:
            _print_error_document("Interrupted.")
    sys.exit(status)


def _run() -> int:
    from refold.cli.commands import app
    from refold.cli.terminal import escape_what_cannot_be_encoded

    escape_what_cannot_be_encoded()
    # On Windows, Typer would match a glob of tensors against the files of the working folder.
    return app(prog_name="refold", standalone_mode=False, windows_expand_args=False) or 0


def _explain(error: BaseException) -> int:
    """Say why the command failed, and return its exit status."""
    from refold.cli.terminal import say

    if isinstance(error, SystemExit):
        # Typer exits with 1 when the reader of `--help` has gone.
        return 0 if isinstance(error.__context__, BrokenPipeError) else int(error.code or 0)
    if hasattr(error, "format_message") and hasattr(error, "show"):  # a usage error of Typer's
        error.show()
        _print_error_document(error.format_message())
        return 2
    message = _message(error)
    say(f"error: {message}")
    lifted = {"accept": error.accept} if isinstance(error, DifferenceError) else {}
    _print_error_document(message, **lifted)
    return 1 if isinstance(error, VerificationError) else 2


def _message(error: BaseException) -> str:
    if isinstance(error, RefoldError):
        return str(error)
    if os.environ.get("REFOLD_TRACEBACK"):
        raise error
    if isinstance(error, MemoryError):
        return "The machine ran out of memory."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return (
        f"{type(error).__name__}: {error}\n"
        "This is a fault in refold. Set REFOLD_TRACEBACK=1 to see where it happened."
    )


def _print_error_document(message: str, **more: object) -> None:
    if "--json" in sys.argv:
        from refold.cli.terminal import print_json

        print_json({"error": message, **more})
