"""These tests exist only where scripts/setup-all has run, which CI does not do."""

from tests.families.newer.library import JUDGE

collect_ignore_glob = [] if JUDGE.exists() else ["test_*.py"]
