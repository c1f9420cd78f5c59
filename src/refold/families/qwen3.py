"""Qwen3: a Llama with norms on q and k."""

from refold.spellings import (
    Classifier,
    ConfigKey,
    Family,
    Question,
    Spelling,
    gguf,
    hf,
    join,
    layer_keys,
    megatron,
    mlc,
    mlx,
    parts,
    rtp_llm,
    torchtitan,
    written,
)

# The prompt that the released rerankers were trained on.
_RERANKER_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)

QWEN3 = Family(
    name="qwen3",
    architecture="Qwen3ForCausalLM",
    releases=("Qwen3", "Qwen3-Embedding", "Qwen3-Reranker"),
    tower=parts.decoder(
        parts.ATTN_NORM, parts.attention(qk_norm="shared"), parts.MLP_NORM, parts.mlp()
    ),
    defaults={
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 32,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "layer_types": None,
        "head_dim": 128,
    },
    biases={"q k v o": "attention_bias"},
    derive=parts.windows_from,
    layer_keys={"max_window_layers": layer_keys.leading},
    hf=Spelling(engine="models/qwen3", rows=hf.DECODER),
    gguf=Spelling(
        engine="src/models/qwen3.cpp",
        rows=gguf.DECODER,
        classifier=Classifier(
            softmax=True, question=Question("Qwen3-Reranker", ("yes", "no"), _RERANKER_PROMPT)
        ),
    ),
    mlx=Spelling(
        engine="models/qwen3.py",
        rows=hf.DECODER,
        assumes={"attention_bias": False, **mlx.NO_WINDOW},
        rope_scalings=mlx.ANY_SCALING,
    ),
    megatron=Spelling(engine="core/models/gpt/gpt_model.py", rows=megatron.DECODER),
    torchtitan=Spelling(
        engine="models/qwen3",
        rows=torchtitan.DECODER,
        older=(*torchtitan.OLDER_ATTENTION, *torchtitan.OLDER_OTHERS),
    ),
    mlc=Spelling(
        name="qwen3",
        engine="model/qwen3/qwen3_model.py",
        rows=mlc.DECODER | {"model.layers.{layer}.self_attn.c_attn": join("q k v")},
        keys={
            **mlc.fields(
                "head_dim num_key_value_heads rms_norm_eps rope_theta hidden_act tie_word_embeddings"
            ),
            "attention_bias": ConfigKey(
                "attention_bias", encode=lambda f: f.get("attention_bias", False)
            ),
            "dtype": written("float32"),
            mlc.PREFILL_CHUNK: written(2048),
        },
    ),
    rtp_llm=Spelling(
        name="qwen_3",
        engine="models/qwen_v3.py",
        rows=rtp_llm.DECODER,
        keys=rtp_llm.UNSCALED,
    ),
)

FAMILIES = [QWEN3]
