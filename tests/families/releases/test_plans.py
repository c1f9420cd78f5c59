"""Every real config plans to GGUF and to MLX over sparse files, with its towers and MTP layers."""

import re

import pytest

import refold
from refold.catalog import multimodal_of
from tests.families.releases import real
from tests.quantize.releases import inventories
from tests.quantize.releases.test_real_plans import TOWER, with_few_experts, written

pytestmark = pytest.mark.slow

NO_FAMILY = {
    "internlm-7b-scorer": "it has five classifiers of its own, which no engine runs",
}
_NO_CLASS = "mlx-lm has no class for it"
_NO_HEAD = "the engine has no such head"
CANNOT_HOLD = {
    ("acge-text-embedding", "mlx"): _NO_CLASS,
    ("baichuan2-13b-chat", "mlx"): _NO_CLASS,
    ("bge-reranker-v2-m3", "mlx"): _NO_CLASS,
    ("deepseek-v4-flash", "mlx"): _NO_CLASS,
    ("deepseek-v4-pro", "mlx"): _NO_CLASS,
    ("e5-mistral-7b", "mlx"): _NO_HEAD,
    ("falcon-180b-chat", "mlx"): _NO_CLASS,
    ("glm4-9b", "mlx"): "mlx-lm rotates the whole of each head",
    ("hunyuan-a13b", "mlx"): "mlx-lm does not normalise the weights of the chosen experts",
    ("llama-3.2-11b-vision", "gguf"): "llama.cpp has no cross-attention",
    ("minimax-m1", "mlx"): _NO_CLASS,
    ("noinstruct-small-embedding", "mlx"): _NO_CLASS,
    ("skywork-reward-llama", "gguf"): _NO_HEAD,
    ("skywork-reward-llama", "mlx"): _NO_HEAD,
}
# The engine computes these otherwise, whatever the file says. The refusal gives the reason.
ACCEPTED = {
    ("gemma-4-26b-a4b", "mlx"): ["image_attention"],
    ("gemma-4-26b-a4b-nvfp4", "mlx"): ["image_attention"],
    ("gemma-4-31b-nvfp4", "mlx"): ["image_attention"],
    ("glm-5.2", "mlx"): ["indexer_types"],
    ("kimi-k2-instruct", "gguf"): ["rope_scaling"],
    ("llama-3.2-11b-vision", "mlx"): ["text_prompts"],
    ("llama-4-maverick-fp8", "gguf"): ["vision_tower"],
    ("llama-4-maverick-fp8", "mlx"): ["hidden_act"],
    ("llama-4-scout", "gguf"): ["vision_tower"],
    ("llama-4-scout", "mlx"): ["hidden_act"],
}
TEXT_ONLY = {
    "kimi-k3": "llama.cpp has no projector for its tower, and refold no table",
    "mistral-small-4-mlx": "its config has no tower",
}
NO_DRAFTING = {"mimo-7b": "llama.cpp runs it as Qwen2, which has no MTP layer"}
# llama.cpp tells this model by its number of experts.
ALL_EXPERTS = ("llama-4-maverick-fp8",)


@pytest.mark.parametrize("name", NO_FAMILY)
def test_an_unknown_architecture_is_listed(name):
    assert real.family_in(real.released(name)[0]) is None


@pytest.mark.parametrize("name", [name for name in real.FOLDERS if name not in NO_FAMILY])
def test_it_plans(name, tmp_path):
    config, names = real.released(name)
    if name not in ALL_EXPERTS:
        config, few = with_few_experts(config, names)
        names = few or None
    stored = inventories.quantized(real.stored_shapes(config, names), config)
    assert not names or sorted(stored.keys() ^ names)[:9] == []
    folder = written(tmp_path / "in", config, stored)
    for layout in ("gguf", "mlx"):
        options = {"to": layout, "dry_run": True, "text_only": name in TEXT_ONLY}
        if (name, layout) in CANNOT_HOLD:
            with pytest.raises(refold.RefoldError, match="cannot hold"):
                refold.convert(folder, tmp_path / "out", **options)
            continue
        accept = ACCEPTED.get((name, layout), [])
        report = refold.convert(folder, tmp_path / "out", accept=accept, **options)
        assert report.accepted == accept
        planned = " ".join(row["name"] for row in report.tensors)
        if multimodal_of(config) and name not in TEXT_ONLY and any(map(TOWER.search, stored)):
            assert re.search(r"\bv\.blk\.|vision|visual", planned)
        if (
            layout == "gguf"
            and (family := real.family_in(config))
            and real.mtp_shapes(config, names)
        ):
            by_default = name not in NO_DRAFTING and not family.spelling("gguf").mtp_if_asked
            assert (".nextn." in planned) == by_default
