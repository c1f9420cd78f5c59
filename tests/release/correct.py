"""Records that jobs now write other bytes on purpose, and why.

python -m tests.release.correct "The reason, as a sentence." [JOB_GLOB]...
"""

import json
import re
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

from tests.release import digests
from tests.release.jobs import JOBS, Outputs


def main(reason, *globs):
    expected, lines = digests.expected(), []
    with tempfile.TemporaryDirectory() as name:
        outputs = Outputs(Path(name))
        for job in (job for job in JOBS if any(fnmatchcase(job, g) for g in globs or "*")):
            now = digests.digests(outputs.path(job).parent)
            if changed := digests.changes(expected[job], now):
                print(f"{job}: {digests.in_words(expected[job], now)}")
                lines.append(f"{json.dumps(job)}: {json.dumps(changed)}")
    if not lines:
        sys.exit("No output has changed.")
    digests.CORRECTIONS.mkdir(exist_ok=True)
    number = len(list(digests.CORRECTIONS.glob("*.json"))) + 1
    words = "-".join(re.findall(r"[a-z0-9]+", reason.lower())[:6])
    path = digests.CORRECTIONS / f"{number:03}-{words}.json"
    path.write_text(
        f'{{"reason": {json.dumps(reason)}, "jobs": {{\n' + ",\n".join(lines) + "\n}}\n"
    )
    print(f"Wrote {path}. Check that the reason explains every line above.")


if __name__ == "__main__":
    main(*sys.argv[1:])
