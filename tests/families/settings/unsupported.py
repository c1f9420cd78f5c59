"""The model types that transformers and llama.cpp share and refold lacks, with the reason."""

_REASONS = {
    "It has an encoder and a decoder, which refold has no model of.": "mt5 t5 umt5",
    "It makes or hears speech in a way that refold has no parts for.": (
        "moshi pocket_tts voxtral_realtime"
    ),
    "Its config keeps the language model and the towers a level deeper than refold looks.": (
        "qwen2_5_omni qwen3_omni_moe"
    ),
    "llama.cpp's projector is that of its first release. transformers' class has rotary positions "
    "and no marks around a sound, so llama.cpp cannot run it.": "glmasr",
    "It is a tower without a language model.": "radio",
    "Its language model is stored under NeMo's own names, and its tower keeps a state between "
    "windows of sound. refold has no table for either.": "nemo_speechlm",
    "Its towers have no table yet, and llama.cpp's projector for it takes no sound.": (
        "nemotron_h_omni"
    ),
    "It is a draft model, which runs only beside another.": (
        "gemma4_assistant gemma4_unified_assistant muse_glimmer_assistant"
    ),
}
UNSUPPORTED = {name: reason for reason, names in _REASONS.items() for name in names.split()}
