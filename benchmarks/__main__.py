"""Run every suite, or those that are named. A suite is a module here with a `run()` generator."""

import importlib
import pkgutil
import sys

from benchmarks import suites
from benchmarks.measure import HEADER, clear_outputs


def main(names):
    known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    if set(names) - set(known):
        sys.exit(f"The suites are: {', '.join(known)}")
    print(HEADER, flush=True)
    for name in names or known:
        for row in importlib.import_module(f"{suites.__name__}.{name}").run():
            print(row, flush=True)
        clear_outputs()


main(sys.argv[1:])
