"""Each job writes what the releases wrote, unless a recorded correction says why not."""

import pytest

from tests.release import digests
from tests.release.jobs import JOBS

EXPECTED = digests.expected()


@pytest.mark.parametrize("job", JOBS)
def test_output_is_unchanged(outputs, job):
    """A job that is now refused on purpose gets an entry in `jobs.ACCEPTED`."""
    folder = outputs.path(job).parent
    now = digests.digests(folder)
    if now != EXPECTED[job]:
        pytest.fail(
            f"{job}: {digests.in_words(EXPECTED[job], now)}\nThe output is in {folder}\n"
            'If this is a correction, run: python -m tests.release.correct "REASON" [JOB_GLOB]',
            pytrace=False,
        )


def test_no_recorded_job_has_left_the_matrix():
    assert set(EXPECTED) <= set(JOBS)
