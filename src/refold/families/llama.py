"""Llama: pre-norm attention with rotary positions, and a gated MLP."""

from refold.spellings import (
    Family,
    Spelling,
    dialects,
    gguf,
    hf,
    megatron,
    mlc,
    mlx,
    parts,
    rtp_llm,
    torchtitan,
    written,
    wrong_if,
)

LLAMA = Family(
    name="llama",
    architecture="LlamaForCausalLM",
    releases=("Llama 2", "Llama 3", "Code Llama", "SmolLM2", "TinyLlama", "Yi"),
    tower=parts.decoder(parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.mlp()),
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
    biases={"q k v o": "attention_bias", "gate up down": "mlp_bias"},
    aliases={"max_sequence_length": "max_position_embeddings"},
    hf=Spelling(
        engine="models/llama",
        rows=hf.DECODER,
        assumes={
            "num_attention_heads": wrong_if(
                lambda facts: facts["hidden_size"] % facts["num_attention_heads"],
                "will not load a Llama whose head count does not divide its hidden size",
                instead={"model_type": "mistral", "sliding_window": None},
            ),
        },
    ),
    gguf=(
        Spelling(
            engine="src/models/llama.cpp",
            rows=gguf.DECODER | gguf.INTERLEAVED_QK,
            biases="q k v o gate up down",
            rope_scalings=("llama3", "longrope"),
        ),
        Spelling(
            # llama.cpp's own names for two dialects, which refold reads and does not write.
            name="baichuan",
            engine="src/models/baichuan.cpp",
            # With 40 layers it is the 13B, which has ALiBi.
            claims=lambda keys: keys.get("block_count") != 40,
            rows=gguf.DECODER | gguf.INTERLEAVED_QK,
            assumes=gguf.EVEN_HEADS,
            head="stored",
        ),
        Spelling(
            name="internlm2",
            engine="src/models/internlm2.cpp",
            rows=gguf.DECODER | gguf.INTERLEAVED_QK,
            head="stored",
        ),
    ),
    mlx=Spelling(
        engine="models/llama.py",
        rows=hf.DECODER,
        rope_scalings=mlx.ANY_SCALING,
    ),
    megatron=Spelling(engine="core/models/gpt/gpt_model.py", rows=megatron.DECODER),
    torchtitan=Spelling(
        engine="models/llama3",
        rows=torchtitan.DECODER | torchtitan.INTERLEAVED_QKV,
        older=(*torchtitan.OLDER_INTERLEAVED_ATTENTION, *torchtitan.OLDER_OTHERS),
    ),
    mlc=Spelling(
        name="llama",
        engine="model/llama/llama_model.py",
        rows=mlc.DECODER,
        keys={
            **mlc.fields("head_dim num_key_value_heads rms_norm_eps tie_word_embeddings"),
            **mlc.BASE,
            **mlc.one_scaling("llama3", "rope_type"),
            "pipeline_parallel_stages": written(1),
            "disaggregation": written(False),
        },
    ),
    rtp_llm=(
        Spelling(
            name="baichuan2",
            engine="models/llama.py",
            rows=rtp_llm.DECODER,
            when=lambda facts: facts.get("normalize_head"),
            keys={
                **rtp_llm.UNSCALED,
                "model_type": written("baichuan"),
                "normalize_head": written(lambda facts: bool(facts.get("normalize_head"))),
            },
        ),
        Spelling(
            name="llama",
            engine="models/llama.py",
            rows=rtp_llm.DECODER,
            claims=lambda config: config.get("model_type") in ("xverse", "aquila"),
            keys=rtp_llm.SCALED,
        ),
    ),
    dialects=dialects.OF_LLAMA,
)

FAMILIES = [LLAMA]
