"""Every flag, layout, JSON field and Python name of release 0.1.0 is still offered."""

from pathlib import Path

from tests.release import interface


def test_nothing_that_was_offered_is_gone(outputs):
    promised = Path(__file__).with_name("interface.txt").read_text().splitlines()
    assert sorted(set(promised) - interface.offered(outputs)) == []
