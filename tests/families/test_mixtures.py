"""Every family with experts."""

import refold
from tests.families import checks, tiny
from tests.support import models

case = checks.cases([name for name, family in tiny.FAMILIES.items() if family.sparse])


class TestFamily(checks.Conformance):
    pass


def test_minimax_m2_is_cut_although_it_has_the_list_of_minimax_m1(tmp_path):
    folder = tiny.save("minimax_m2", tmp_path / "hf", attn_type_list=[1, 1])
    refold.convert(folder, tmp_path / "cut", layers="1")
    assert models.config_of(tmp_path / "cut")["attn_type_list"] == [1]
