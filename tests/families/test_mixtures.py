"""Every family with experts."""

from tests.families import checks, tiny

case = checks.cases([name for name, family in tiny.FAMILIES.items() if family.sparse])


class TestFamily(checks.Conformance):
    pass
