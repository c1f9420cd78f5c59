"""Every decoder without experts."""

from tests.families import checks, tiny

DENSE = [name for name, family in tiny.FAMILIES.items() if not family.sparse]
case = checks.cases([name for name in DENSE if name not in tiny.ENCODERS])


class TestFamily(checks.Conformance):
    pass
