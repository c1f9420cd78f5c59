"""Starting the worker, and answering it until its task is done."""

import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from refold.basics.errors import RefoldError, TransientError
from refold.engines.channel import Channel, Message
from refold.engines.processes import describe_failure, engine_environment
from refold.storage import system

Handlers = Mapping[str, Callable[..., Message | None]]  # by request; each takes its details
_SCRIPT = Path(__file__).with_name("worker") / "start.py"
_ABSENT = 3  # the script's exit status where a package is missing
_THREAD_COUNTS = ("OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "RAYON_NUM_THREADS")
_SECONDS_TO_END = 10


class UnknownModelError(RefoldError):
    """transformers has no class for the config that the worker was given."""


_ERRORS = {"final": RefoldError, "transient": TransientError, "no class": UnknownModelError}


def run_task(python: str, flag: str, task: Message, handlers: Handlers) -> Message:
    """Return the result of a task of `worker/tasks.py`. Errors start with `flag`."""
    with _starting(python, flag, task["threads"]) as channel:
        channel.send(**task)
        while (request := (message := channel.receive()).pop("request")) != "done":
            if request == "failed":
                raise _ERRORS[message["kind"]](f"{flag}: {message['cause']}")
            answer = handlers[request](**message)
            del message
            channel.send(**answer or {})
            del answer
        return message


@contextmanager
def _starting(python: str, flag: str, threads: int) -> Iterator[Channel]:
    """Start the worker and yield its channel.

    The worker also ends by itself, at its next request, if this process is killed.
    """
    # With one heap, what a batch's thread has freed serves the next batch.
    settings = dict.fromkeys(_THREAD_COUNTS, str(threads)) | {"MALLOC_ARENA_MAX": "1"}
    with TemporaryFile() as log:
        try:
            worker = subprocess.Popen(
                [python, str(_SCRIPT)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=engine_environment() | settings,
            )
        except OSError as error:
            raise RefoldError(
                f"--python {python}: cannot be started ({error.strerror}). "
                "Name a Python's executable."
            ) from error
        assert worker.stdin and worker.stdout
        try:
            yield Channel(worker.stdout, worker.stdin)
        except EOFError:
            with suppress(subprocess.TimeoutExpired):
                worker.wait(_SECONDS_TO_END)
            log.seek(0)
            said = log.read().decode(errors="replace")
            raise _explain_end(python, flag, worker.returncode, said) from None
        finally:
            worker.kill()
            worker.wait()
            worker.stdout.close()
            with suppress(OSError):
                worker.stdin.close()


def _explain_end(python: str, flag: str, status: int | None, said: str) -> RefoldError:
    if not status:
        return RefoldError(f"--python {python}: gave no result. Name a Python's executable.")
    if status == _ABSENT and said.strip():
        return RefoldError(
            f"{flag}: {python} has no {said.split()[-1]}. Install refold with "
            '`pip install ".[calibrate]"` in its folder, or name another Python with --python.'
        )
    lines = [
        f"{flag}: the process that ran transformers has ended.",
        *describe_failure(status, said),
    ]
    return (TransientError if system.ran_out_of_memory(status) else RefoldError)("\n".join(lines))
