"""DBRX's config may state its rotary base twice."""

import pytest

import refold
from tests.families import tiny
from tests.support import llama_cpp, models


def test_the_releases_base_counts_and_two_bases_are_refused(tmp_path):
    folder = tiny.save("dbrx", tmp_path / "hf", rope_theta=10000.0)
    with pytest.raises(refold.RefoldError, match="this config has two"):
        refold.convert(folder, tmp_path / "no.gguf")
    refold.convert(folder, tmp_path / "set.gguf", set={"rope_theta": 300.0})

    released = {k: v for k, v in models.config_of(folder).items() if k != "rope_parameters"}
    refold.convert(models.save(folder, models.tensors(folder), released), tmp_path / "plain.gguf")
    for name in ("set.gguf", "plain.gguf"):
        assert llama_cpp.metadata(tmp_path / name)["dbrx.rope.freq_base"][1] == 300
