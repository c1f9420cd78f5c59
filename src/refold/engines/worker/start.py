"""The script that `--python` runs. That Python need not have refold installed."""

import os
import sys
from importlib import import_module, util
from pathlib import Path

_ABSENT = 3  # the exit status that goes with the name of a missing package


def _start() -> None:
    if absent := [name for name in ("torch", "transformers") if util.find_spec(name) is None]:
        print(absent[0], file=sys.stderr)
        sys.exit(_ABSENT)
    messages = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among the messages
    spec = util.spec_from_file_location("refold", Path(__file__).parents[2] / "__init__.py")
    assert spec
    sys.modules["refold"] = util.module_from_spec(spec)
    import_module("refold.engines.worker.tasks").serve(sys.stdin.buffer, messages)
    os._exit(0)  # taking torch apart would cost a second


if __name__ == "__main__":
    del sys.path[0]  # this folder, whose modules could hide a library's
    _start()
