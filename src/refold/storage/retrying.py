"""Which failures of a server are tried again, and what the user is told about the others.

A URL or a library's message may hold a secret, so errors give only a cleaned name and a status.
"""

import time
from collections.abc import Callable, Iterator
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

import tenacity

from refold.basics.errors import RefoldError, TransientError
from refold.basics.threads import pause

_Result = TypeVar("_Result")

ATTEMPTS = 10  # about two minutes
FIRST_CONTACT_ATTEMPTS = 4  # a mistyped host should not take that long
FIRST_WAIT = 0.25  # seconds; it doubles with each attempt
_LONGEST_WAIT = 600  # seconds; a server that asks for more ends the job, which can be resumed
_REFUSALS = {
    401: "access was refused. If it is a gated or private model, log in (`hf auth login`)",
    403: "access was refused. Check your credentials, or accept a gated model's terms",
    404: "not found. Check the name; a private one also needs your credentials",
}


class UnavailableError(RefoldError):
    """The server answered that a file is missing or forbidden."""

    status = 404


def with_retries(name: str, call: Callable[[], _Result], attempts: int = ATTEMPTS) -> _Result:
    """Return what `call` gives, trying again after failures that may pass."""
    backoff = tenacity.wait_exponential(FIRST_WAIT)

    def wait(retry_state: tenacity.RetryCallState) -> float:
        error = retry_state.outcome.exception() if retry_state.outcome else None
        return max(backoff(retry_state), _retry_after(error))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=tenacity.stop_after_attempt(attempts),
        wait=wait,
        sleep=pause,
        reraise=True,
    )
    try:
        return retrying(call)
    except RefoldError:
        raise
    except Exception as error:
        raise _explain(name, error, attempts) from None


def _explain(name: str, error: Exception, attempts: int) -> RefoldError:
    status = _status(error)
    if status and _is_refusal(status):
        cause = _REFUSALS.get(status, f"the server refused with status {status}")
        refusal = UnavailableError(f"{name}: {cause}.")
        refusal.status = status
        return refusal
    if (seconds := _retry_after(error)) > _LONGEST_WAIT:
        return TransientError(f"{name}: the server asks to wait {seconds / 60:,.0f} minutes.")
    cause = f"status {status}" if status else type(error.__cause__ or error).__name__
    return TransientError(f"{name}: no answer in {attempts} tries ({cause}).")


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, RefoldError) or not isinstance(error, Exception):
        return False
    return not _is_refusal(_status(error) or 0) and _retry_after(error) <= _LONGEST_WAIT


def _is_refusal(status: int) -> bool:
    return 400 <= status < 500 and status not in (408, 429)


def _status(error: BaseException | None) -> int | None:
    """Return the HTTP status behind an error, or the nearest to it."""
    if error is None:
        return None
    for holder in (error, getattr(error, "response", None)):
        for field in ("status", "status_code"):
            if isinstance(status := getattr(holder, field, None), int):
                return status
    if type(error).__name__ in ("NoCredentialsError", "PermissionError"):
        return 403
    # Libraries also say "not found" when a connection failed, with the true error as the cause.
    cause = error.__cause__
    failed = isinstance(cause, OSError) or "http" in type(cause).__module__
    missing = isinstance(error, FileNotFoundError) and not failed
    return _status(cause) or (404 if missing else None)


def _retry_after(error: BaseException | None) -> float:
    """Return the seconds that the server asked to wait, as a number or as a date."""
    for headers in _headers(error):
        text = headers.get("Retry-After", "").strip()
        if text.isdecimal():
            return int(text[:12])
        if date := parsedate_tz(text):
            return mktime_tz(date) - time.time()
    return 0


def _headers(error: BaseException | None) -> Iterator[Any]:
    while error is not None:
        for holder in (error, getattr(error, "response", None)):
            if headers := getattr(holder, "headers", None):
                yield headers
        error = error.__cause__
