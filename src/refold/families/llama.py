"""Llama, and the families that differ from it only in their config or their positions."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, PAIRS, InGguf
from refold.families.common.hf import LLAMA_BIASES, InHf
from refold.model.family import Family
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import ALIBI

ALIBI_LAYERS = 40  # how engines tell Baichuan-13B from 7B
TOWER = decoder(ATTN_NORM, attention(), MLP_NORM, mlp())
GGUF = InGguf("llama", PAIRS, biases="q k v o gate up down", rope_factors=("llama3", "longrope"))
_BAICHUAN = InGguf("baichuan", PAIRS, head="required", limits=(HEADS_FILL_HIDDEN,))
_UNEVEN_HEADS = (
    "transformers will not load a Llama whose head count does not divide its hidden size. "
    "Use --set model_type=mistral --set sliding_window=null for the same maths."
)

LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    TOWER,
    defaults(),
    (
        InHf(warnings={_UNEVEN_HEADS: lambda f: f["hidden_size"] % f["num_attention_heads"]}),
        GGUF,
        # llama.cpp's own names for two dialects, which refold reads and does not write.
        replace(_BAICHUAN, claims=lambda keys: keys.get("block_count") != ALIBI_LAYERS),
        InGguf("internlm2", PAIRS, head="required"),
    ),
    biases=LLAMA_BIASES,
    aliases={"max_sequence_length": "max_position_embeddings"},
)
MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    TOWER,
    defaults(ff=14336, kv_heads=8, context=131072, sliding_window=4096),
    (GGUF.for_kin(),),
    aliases=LLAMA.aliases,
)
BAICHUAN_ALIBI = Family(
    "baichuan-alibi",
    "BaichuanForCausalLM",
    decoder(ATTN_NORM, attention(positions=ALIBI), MLP_NORM, mlp()),
    defaults(),
    (
        InHf(unloadable="Baichuan-13B has ALiBi instead of rotary positions, so it is not a Llama"),
        replace(_BAICHUAN, claims=lambda keys: keys.get("block_count") == ALIBI_LAYERS),
    ),
    aliases=LLAMA.aliases,
)

FAMILIES = [LLAMA, MISTRAL, BAICHUAN_ALIBI]
