"""Every family without experts."""

from tests.conformance import checks, tiny

case = checks.cases([name for name, family in tiny.FAMILIES.items() if not family.sparse])


class TestFamily(checks.Conformance):
    pass
