"""The newer llama.cpp drafts with our MTP layers as it does with those of its own converter."""

import numpy as np
import pytest

import refold
from refold.catalog import family_named
from tests.families import tiny
from tests.families.newer import library
from tests.families.newer.test_families import IDS

NOT_RUN = {"exaone_moe": "llama.cpp loads its MTP layer, and does not draft with it"}
NOT_CONVERTED = {
    "deepseek_v3": "llama.cpp's converter leaves its MTP layer out",
    "mimo_v2_flash": "that converter keeps q, k and v apart, and llama.cpp then cannot draft",
}


@pytest.mark.parametrize("name", [name for name in tiny.listed("MTP") if name not in NOT_RUN])
def test_it_drafts_alike(name, tmp_path):
    folder, ours = tiny.save(name, tmp_path / "hf"), tmp_path / "ours.gguf"
    tiny.add_mtp_layers(name, folder)
    family = family_named(name)
    asked = {family.tower.mtp_depth: 1} if family.spelling("gguf").mtp_if_asked else {}
    refold.convert(folder, ours, set=asked, verify=True)
    drafts = library.draft(ours, IDS)
    assert np.isfinite(drafts).all() and drafts.std() > 0
    if name in NOT_CONVERTED:
        return
    bare, theirs = tmp_path / "bare.gguf", tmp_path / "theirs.gguf"
    refold.convert(library.convert(folder, bare, raw_config=True), theirs, base=folder)
    compared = refold.diff(ours, theirs)
    assert not compared.mismatches and not any("MTP" in text for text in compared.warnings)
    np.testing.assert_allclose(drafts, library.draft(theirs, IDS), atol=0.05 * drafts.std())
