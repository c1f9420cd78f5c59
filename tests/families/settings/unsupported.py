"""The model types that transformers and llama.cpp share and refold lacks, with the reason."""

_REASONS = {
    "It has an encoder and a decoder, which refold has no model of.": "mt5 t5 umt5",
    "It makes or hears speech in a way that refold has no parts for.": (
        "moshi pocket_tts qwen2_5_omni qwen3_omni_moe voxtral_realtime"
    ),
    "Its towers have no spelling for an mmproj file. Where its language model is one of the "
    "families above, `--text-only` converts that.": (
        "cohere2_vision exaone4_5 gemma3n gemma4_unified glm5_next glmasr granite4_vision "
        "granite_speech granite_speech_plus hunyuan_vl janus lfm3_vl minicpm_ocr minicpmv4_6 "
        "minicpmv4_7 nemo_speechlm nemotron_h_omni qwen3_asr qwen4_exp radio vibevoice_asr"
    ),
    "It is a draft model, which runs only beside another.": (
        "gemma4_assistant gemma4_unified_assistant muse_glimmer_assistant"
    ),
    "transformers has no class for it, so nothing could judge a conversion.": "kimi_k3",
    "It has no family yet, and build 9222 of llama.cpp could not judge one.": ("embedding_gemma2 "),
}
UNSUPPORTED = {name: reason for reason, names in _REASONS.items() for name in names.split()}
