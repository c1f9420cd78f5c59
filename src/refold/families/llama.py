"""Llama, and Baichuan-13B, which is a Llama with ALiBi."""

from dataclasses import replace

from refold.families.common import mlc
from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, PAIRS, InGguf
from refold.families.common.hf import LLAMA_BIASES, InHf
from refold.families.common.rtp_llm import UNSCALED, InRtpLlm
from refold.model.family import Family
from refold.model.mapping.config_map import written
from refold.model.parts.attention import attention
from refold.model.parts.decoder import NORMALIZED_HEAD, decoder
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
_MLC = mlc.InMlc(
    "llama",
    mlc.fused("qkv_proj"),
    mlc.keys("num_key_value_heads head_dim rms_norm_eps tie_word_embeddings")
    | {**mlc.BASE, **mlc.one_scaling("llama3", "rope_type")},
    {"pipeline_parallel_stages": 1, "disaggregation": False},
)
_RTP_BAICHUAN = InRtpLlm(
    "baichuan",
    dialect="baichuan",
    keys={**UNSCALED, NORMALIZED_HEAD: written(lambda facts: bool(facts.get(NORMALIZED_HEAD)))},
)
_RTP_ALIBI = replace(
    _RTP_BAICHUAN,
    warnings={
        f"RTP-LLM turns ALiBi on only for a Baichuan of {ALIBI_LAYERS} layers.": lambda facts: (
            facts["num_hidden_layers"] != ALIBI_LAYERS
        )
    },
)


def _second_generation(first: InRtpLlm) -> InRtpLlm:
    return replace(first, model_type="baichuan2", when=lambda f: f.get(NORMALIZED_HEAD))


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
        _MLC,
        _second_generation(_RTP_BAICHUAN),
        InRtpLlm("llama", also_read=("xverse", "aquila")),
    ),
    biases=LLAMA_BIASES,
    aliases={"max_sequence_length": "max_position_embeddings"},
)
BAICHUAN_ALIBI = Family(
    "baichuan-alibi",
    "BaichuanForCausalLM",
    decoder(ATTN_NORM, attention(positions=ALIBI), MLP_NORM, mlp()),
    defaults(),
    (
        InHf(unloadable="Baichuan-13B has ALiBi instead of rotary positions, so it is not a Llama"),
        replace(_BAICHUAN, claims=lambda keys: keys.get("block_count") == ALIBI_LAYERS),
        _second_generation(_RTP_ALIBI),
        _RTP_ALIBI,
    ),
    aliases=LLAMA.aliases,
)

FAMILIES = [LLAMA, BAICHUAN_ALIBI]
