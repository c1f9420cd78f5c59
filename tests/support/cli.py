"""The command line, run in this process."""

import contextlib
import io
import json
import sys
from dataclasses import dataclass
from unittest import mock

from refold.cli.app import main


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def run(*arguments):
    """An exception that is not a RefoldError is raised, not printed."""
    stdout, stderr, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["refold", *map(str, arguments)]),
        mock.patch.dict("os.environ", REFOLD_TRACEBACK="1"),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code or 0
    return Result(status, stdout.getvalue(), stderr.getvalue())
