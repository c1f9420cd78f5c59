"""Youtu-LLM: DeepSeek's latent attention, with no experts."""

from dataclasses import replace

from refold.families.common import latent
from refold.families.common.defaults import defaults
from refold.families.common.hf import InHf
from refold.model.family import Family
from refold.model.mapping.config_map import computed, written
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp

_KEYS = {
    **latent.LATENT_KEYS,
    "leading_dense_block_count": computed(lambda facts: facts["num_hidden_layers"]),
    "expert_feed_forward_length": written(lambda facts: facts["intermediate_size"]),
    "expert_shared_count": written(0),
}
_GGUF = replace(
    latent.LATENT_MIXTURE,
    name="deepseek2",
    keys=_KEYS,
    implied={**latent.ALL_HEADS, "rope_interleave": True},
    limits=latent.LATENT_LIMITS,
)
# Its class overwrites the padding token's embedding with zeros, even in a model that it loads.
_HF = InHf(saved=lambda config, _: config | {"pad_token_id": None})

YOUTU = Family(
    "youtu",
    "YoutuForCausalLM",
    decoder(latent.LATENT_BLOCK, mlp()),
    defaults(vocab=128256, hidden=2048, ff=6144, heads=16, kv_heads=16, context=131072, tied=True)
    | defaults(latent.latent_sizes(q=1536), rope_interleave=True),
    (_HF, _GGUF),
    biases=latent.LATENT_BIASES,
)

FAMILIES = [YOUTU]
