"""ZAYA1's tiny model routes each token to one expert, as its class demands."""

from tests.families import tiny
from tests.support.models import transformers

_ROPE = {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.25}
CONFIGS = {
    "zaya": {"num_experts_per_tok": 1, "router_hidden_size": 40}
    | {"rope_parameters": {"hybrid": _ROPE, "rope_type": "default"}}
}
IGNORED = {"zaya": ("rope_parameters",)}  # its family reads these itself
NEWER = {"zaya": {}}


def _as_released(folder):
    """With a tokenizer of Gemma's kind, to whose length the converter cuts the embedding."""
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{n:02X}>" for n in range(256))]
    words = [chr(0x4E00 + n) for n in range(tiny.SIZES["vocab_size"] - len(specials))]
    vocabulary = {text: number for number, text in enumerate(specials + words)}
    transformers.GemmaTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)


AS_RELEASED = {"zaya": _as_released}
