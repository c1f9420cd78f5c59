"""`mlc` against what MLC's own converter wrote, and where its engine differs from transformers."""

import hashlib
import json

import pytest

import refold
from tests.support import oracles
from tests.support.models import config_of

TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi", "phi3")


def records(folder):
    """Each tensor's shape, type and MD5 sum, from the index and the shards' bytes."""
    found = {}
    for shard in json.loads((folder / "tensor-cache.json").read_text())["records"]:
        data = (folder / shard["dataPath"]).read_bytes()
        for record in shard["records"]:
            md5 = hashlib.md5(data[record["byteOffset"] :][: record["nbytes"]]).hexdigest()
            found[record["name"]] = {"shape": record["shape"], "dtype": record["dtype"], "md5": md5}
    return found


@pytest.mark.parametrize("quant", ["q0f16", "q4f16_1"])
@pytest.mark.parametrize("model_type", TYPES)
def test_every_tensor_is_the_one_that_mlcs_converter_wrote(tmp_path, model_type, quant):
    source = oracles.file(oracles.REAL / "mlc-converter" / model_type)
    # MLC's converter keeps the queries as they are, although its Gemma 2 ignores these two facts.
    ignored = {"query_pre_attn_scalar": config_of(source).get("head_dim")}
    settings = ignored | {"attn_logit_softcapping": None} if model_type == "gemma2" else {}
    refold.convert(source, tmp_path / "out", to="mlc", quant=quant, set=settings)
    assert records(tmp_path / "out") == json.loads((source / "expected.json").read_text())[quant]


def test_q4f16_2_spares_only_a_head_that_mlc_knows_by_name(tiny, tmp_path):
    source = tiny("llama", attention_bias=True)  # which becomes an internlm2
    refold.convert(source, tmp_path / "out", to="mlc", quant="q4f16_2")
    assert {"model.tok_embeddings.weight", "output.q_weight"} <= records(tmp_path / "out").keys()
    assert refold.diff(source, tmp_path / "out").verdict == "close"


def test_mlcs_gemma2_is_refused_for_its_cap_and_mended_for_its_scalar(tiny, tmp_path):
    source = tiny("gemma2", query_pre_attn_scalar=16)
    with pytest.raises(refold.RefoldError, match=r"give --accept attn_logit_softcapping$"):
        refold.convert(source, tmp_path / "out", to="mlc")
    report = refold.convert(source, tmp_path / "out", to="mlc", accept="attn_logit_softcapping")
    assert "query_pre_attn_scalar" in report.mended
