"""The support table is current, and each of its cells is true."""

import pytest

import refold
from refold.families import all_families
from tests.manual.support_table import PAGE, model_layouts, page
from tests.support import dialects
from tests.support.models import FAMILIES

# A model with nothing that a layout could object to but its family.
PLAIN = {"num_key_value_heads": 6, "head_dim": 16}
PLAINER = {
    "mistral": {"sliding_window": None},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3_text": {"query_pre_attn_scalar": 16},
}


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "run: python -m tests.manual.support_table"


@pytest.mark.parametrize("name", sorted(all_families()))
def test_a_layout_takes_exactly_the_families_that_it_claims(tiny, tmp_path, name):
    if name in FAMILIES:
        source = tiny(name, **PLAIN | PLAINER.get(name, {}))
    else:
        source = dialects.baichuan(tiny("llama", **PLAIN, num_hidden_layers=40), tmp_path / "13b")
    taken, refusals = [], {}
    layouts = [layout for layout in model_layouts() if layout.writable]
    for layout in layouts:
        quant = "mxfp4" if layout.name == "gpt-oss" else None
        try:
            refold.convert(source, tmp_path / layout.name, to=layout.name, quant=quant, verify=True)
            taken.append(layout.name)
        except refold.RefoldError as error:
            refusals[layout.name] = str(error)
    claimed = [layout.name for layout in layouts if layout.holds(all_families()[name])]
    assert taken == claimed, {key: refusals.get(key) for key in claimed if key not in taken}
