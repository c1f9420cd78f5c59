"""Every flag, layout, JSON field and Python name of each release is still offered."""

from tests.release import interface


def test_nothing_that_was_offered_is_gone(outputs):
    assert sorted(interface.promised() - interface.offered(outputs)) == []
