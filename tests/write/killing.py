"""Jobs that are killed at a chosen step, which does not depend on how fast the machine is."""

import itertools
import os
import signal
import sys
import traceback

from refold.write.destination import work_folder

RENAMES = ("os.rename", "os.rmdir", "os.remove", "os.utime")  # as audit hooks call them


def claim_of(destination):
    """The folder in which the last run for this DST did its work."""
    (claim,) = work_folder(destination).glob("run-*")
    return claim


def is_write(event, arguments):
    return event == "open" and arguments[2] & os.O_WRONLY and f"{os.sep}new" in str(arguments[0])


def is_publishing(event, arguments):
    """Every rename but the journal's, and two steps in removing each work folder."""
    name = os.path.basename(str(arguments[0])) if event in RENAMES else ""
    if event == "os.rename":
        return not name.startswith("journal")
    return event == "os.remove" and name in ("checksums", "receipts.json")


def killed_at(step, counts, job):
    """Run `job` in a child that dies just before its `step`th audit event that `counts`.

    Return False if the job ended first.
    """
    if not (child := os.fork()):
        steps = itertools.count()

        def kill(event, arguments):
            if counts(event, arguments) and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill)
        try:
            job()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)
