"""A tokenizer's keys, and the types of tokens."""

from typing import Any

from refold.containers.gguf.values import Kind, Metadata
from refold.errors import RefoldError

MODEL, PRE = "tokenizer.ggml.model", "tokenizer.ggml.pre"
TOKENS, TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
SCORES, MERGES = "tokenizer.ggml.scores", "tokenizer.ggml.merges"
ADD_BOS, ADD_EOS = "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token"
SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"
TEMPLATE, TEMPLATE_NAMES = "tokenizer.chat_template", "tokenizer.chat_templates"
PIPELINE = "refold.tokenizer"  # as JSON, the steps of tokenizer.json that the other keys lose

BYTE_LEVEL, SENTENCEPIECE, NONE = "gpt2", "llama", "none"  # values of MODEL
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # the same in SentencePiece
SPACE = "\u2581"

SAMPLING = {  # by their names in generation_config.json
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
}
# Under a name that holds one of these, llama.cpp drops the spaces after most special tokens, as
# Phi-3's tokenizer does. It then fails to load a vocabulary that lacks "</s>" or an exception.
STRIPPING_NAMES = ("phi3", "phi-3")
NOT_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")


def array(metadata: Metadata, key: str, *kinds: Kind) -> list[Any]:
    """Empty if the key is absent."""
    value = metadata.get(key)
    if value is None:
        return []
    if not value.items or value.items[0] not in kinds:
        raise RefoldError(f"The GGUF is damaged: {key} is not a list of {kinds[0].name}.")
    return list(value.plain)
