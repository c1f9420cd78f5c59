"""GLM-5: DeepSeek-V3.2, in which a layer may reuse the choice of an earlier layer's indexer."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import Limit
from refold.families.common.latent import latent_sizes
from refold.families.deepseek_v32 import DEEPSEEK_V32, GGUF, tower
from refold.model.config import Config
from refold.model.mapping.config_map import ConfigKey
from refold.model.part import When, of_kind
from refold.model.parts.feed_forward import mlp_kinds
from refold.model.parts.indexer import indexer

_KINDS, _INDEXER = "indexer_types", indexer(interleaved=True)
KINDS_KEY = ConfigKey(
    _KINDS,
    list,
    encode=lambda facts: [kind == "full" for kind in facts[_KINDS]],
    decode=lambda flags, _: {_KINDS: ["full" if flag else "shared" for flag in flags]},
)
_LIMITS = (
    Limit(
        lambda facts: facts["max_position_embeddings"] > facts["index_topk"],
        "ignores the indexer in build 9222, so beyond index_topk tokens it needs a newer build",
        refuses=False,
    ),
    Limit(
        lambda facts: "shared" in facts[_KINDS],
        "needs an indexer in every layer in build 9222, so only a newer build loads this file",
        refuses=False,
    ),
)
_KEYS = {**GGUF.keys, "attention.indexer.types": KINDS_KEY}


def derived(facts: Config) -> Config:
    period, start = max(facts.get("index_topk_freq", 1), 1), facts.get("index_skip_topk_offset", 2)
    usual = [
        "S" if max(i - start + 1, 0) % period else "F" for i in range(facts["num_hidden_layers"])
    ]
    kinds = facts[_KINDS] or facts.get("index_topk_pattern") or usual
    named = [{"F": "full", "S": "shared"}.get(kind, kind) for kind in kinds]
    return {_KINDS: named, **mlp_kinds(facts, facts["first_k_dense_replace"])}


GLM_MOE_DSA = replace(
    DEEPSEEK_V32,
    name="glm_moe_dsa",
    architecture="GlmMoeDsaForCausalLM",
    tower=tower(When(of_kind("full", _KINDS), _INDEXER), _INDEXER),
    defaults=defaults(DEEPSEEK_V32.defaults, vocab=154880, hidden=6144, ff=12288, layers=78)
    | defaults(latent_sizes(q=2048, nope=192, v=256), heads=64, kv_heads=64, context=202752)
    | {"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5, "index_n_heads": 32, _KINDS: None},
    spellings=(
        DEEPSEEK_V32.spellings[0],
        replace(GGUF, name="glm-dsa", keys=_KEYS, limits=(*GGUF.limits, *_LIMITS)),
    ),
    derive=derived,
)

FAMILIES = [GLM_MOE_DSA]
