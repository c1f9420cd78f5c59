"""Run every suite, or those that are named. A suite is a module with a `run()` that yields rows.

The tables go to stdout. Progress, and the targets that were missed, go to stderr.
"""

import argparse
import importlib
import pkgutil
import sys
import time
import traceback

from benchmarks import suites
from benchmarks.measure import Settings, clear_outputs
from benchmarks.table import HEADER, one_for_each_job


def run_suite(name):
    """Print a suite's table, and return whether it ran to its end."""
    rows, start = [], time.perf_counter()
    try:
        for row in importlib.import_module(f"{suites.__name__}.{name}").run():
            rows.append(row)
            print(row, *(f"\n    missed: {target}" for target in row.misses), file=sys.stderr)
    except (Exception, SystemExit):
        traceback.print_exc()
        return False
    finally:
        clear_outputs()
        print(f"## `{name}`\n", HEADER, *one_for_each_job(rows), "", sep="\n", flush=True)
        print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return True


def main():
    known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("suites", nargs="*", help=", ".join(known))
    parser.add_argument("--no-peers", action="store_true", help="skip the slow peers")
    parser.add_argument("--once", action="store_true", help="do not take the best of several runs")
    arguments = parser.parse_args()
    if set(arguments.suites) - set(known):
        parser.error(f"the suites are {', '.join(known)}")
    Settings.peers, Settings.repeats = not arguments.no_peers, not arguments.once
    if failed := [name for name in arguments.suites or known if not run_suite(name)]:
        sys.exit(f"These suites failed: {', '.join(failed)}")


main()
