"""Baichuan-13B: a Llama with ALiBi in place of rotary positions. The 7B is a Llama."""

from refold.spellings import (
    Family,
    OwnCode,
    Spelling,
    Unsupported,
    gguf,
    parts,
    rtp_llm,
    written,
    wrong_if,
)

_LAYERS = 40  # how engines tell the 13B from the 7B
_RTP_KEYS = {
    **rtp_llm.UNSCALED,
    "model_type": written("baichuan"),
    "normalize_head": written(lambda facts: bool(facts.get("normalize_head"))),
}
_RTP_ASSUMES = {
    "num_hidden_layers": wrong_if(
        lambda facts: facts["num_hidden_layers"] != _LAYERS,
        f"turns ALiBi on only for a Baichuan of {_LAYERS} layers",
    )
}

BAICHUAN_ALIBI = Family(
    name="baichuan-alibi",
    architecture="BaichuanForCausalLM",
    releases=("Baichuan-13B",),
    own_code=OwnCode(),
    tower=parts.decoder(
        parts.ATTN_NORM, parts.attention(positions=parts.ALIBI), parts.MLP_NORM, parts.mlp()
    ),
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
    },
    aliases={"max_sequence_length": "max_position_embeddings"},
    hf=Unsupported(
        "Baichuan-13B has ALiBi instead of rotary positions, so it is not a Llama, and stock "
        "transformers has no class for it. It can go to --to baichuan or --to rtp-llm"
    ),
    gguf=Spelling(
        name="baichuan",
        engine="src/models/baichuan.cpp",
        claims=lambda keys: keys.get("block_count") == _LAYERS,
        rows=gguf.DECODER | gguf.INTERLEAVED_QK,
        assumes=gguf.EVEN_HEADS,
        head="stored",
    ),
    rtp_llm=(
        Spelling(
            name="baichuan2",
            engine="models/llama.py",
            rows=rtp_llm.DECODER,
            when=lambda facts: facts.get("normalize_head"),
            keys=_RTP_KEYS,
            assumes=_RTP_ASSUMES,
        ),
        Spelling(
            name="baichuan",
            engine="models/llama.py",
            rows=rtp_llm.DECODER,
            keys=_RTP_KEYS,
            assumes=_RTP_ASSUMES,
        ),
    ),
    dialects=("baichuan",),
)

FAMILIES = [BAICHUAN_ALIBI]
