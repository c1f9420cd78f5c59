"""A tokenizer's keys, and the types of tokens."""

from typing import Any

from refold.basics.errors import RefoldError
from refold.containers.gguf.values import Kind, Metadata

MODEL, PRE = "tokenizer.ggml.model", "tokenizer.ggml.pre"
TOKENS, TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
SCORES, MERGES = "tokenizer.ggml.scores", "tokenizer.ggml.merges"
ADD_BOS, ADD_EOS = "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token"
ADD_SEP = "tokenizer.ggml.add_sep_token"  # between the two texts of a pair
SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"
TRIMS_SPACES = "tokenizer.ggml.remove_extra_whitespaces"
CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"
LOWERCASE = "tokenizer.ggml.normalizer.lowercase"
STRIP_ACCENTS = "tokenizer.ggml.normalizer.strip_accents"
TEMPLATE, TEMPLATE_NAMES = "tokenizer.chat_template", "tokenizer.chat_templates"
HF_TEMPLATE = "chat_template"  # its name in transformers, which `--set` takes for any layout
KEPT = "refold.tokenizer"  # as JSON, what the files state and the other keys lose

# The values of MODEL.
BYTE_LEVEL, SENTENCEPIECE, WORD_PIECE, UNIGRAM = "gpt2", "llama", "bert", "t5"
GEMMA_4, NONE = "gemma4", "none"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # the same in SentencePiece
SPACE = "\u2581"
MOST_TOKENS = 2**22  # the bound on ids where no model sets one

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
    """Return the items of a list, or none if the key is absent."""
    value = metadata.get(key)
    if value is None:
        return []
    if not value.items or value.items[0] not in kinds:
        raise RefoldError(f"The GGUF is damaged: {key} is not a list of {kinds[0].name}.")
    return list(value.plain)
