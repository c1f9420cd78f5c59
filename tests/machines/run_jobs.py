"""A program for test_others: runs the jobs that a file lists, in the folder of that file."""

import sys
from pathlib import Path

from tests.release.jobs import Outputs

listing = Path(sys.argv[1]).absolute()
outputs = Outputs(listing.parent)
for job in listing.read_text().splitlines():
    outputs.path(job)
