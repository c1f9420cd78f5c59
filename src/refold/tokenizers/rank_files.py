"""Vocabularies of ranked byte strings: the tiktoken files of four vendors, and tekken.json."""

from base64 import b64decode
from collections.abc import Iterable

from refold.containers.documents import read_json, read_whole, refuse_impostor
from refold.storage.blob import Blob
from refold.tokenizers import pre_tokenizers
from refold.tokenizers.keys import CONTROL, NORMAL
from refold.tokenizers.tokenizer import Algorithm, Tokenizer, merges_by_rank

# GPT-2 spells each byte as a printable character: its own, or else the next one from U+0100.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_SPELLING = {byte: 0x100 + number for number, byte in enumerate(_UNPRINTABLE)}

# Neither file names these, so each vendor's code does. Llama 3.0 has the first five.
_LLAMA_3_SPECIALS = {
    0: "begin_of_text",
    1: "end_of_text",
    6: "start_header_id",
    7: "end_header_id",
    9: "eot_id",
    4: "finetune_right_pad_id",
    8: "eom_id",
    10: "python_tag",
}
_TEKKEN_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def is_tiktoken(blob: Blob) -> bool:
    return blob.head(7)[2:] in (b"== 0\n", b"== 0\r")


def read_llama_3(blob: Blob) -> Tokenizer:
    reserved = (f"reserved_special_token_{number}" for number in range(256))
    specials = [f"<|{_LLAMA_3_SPECIALS.get(n) or next(reserved)}|>" for n in range(256)]
    ranked = _tiktoken_words(blob)
    return _starting_with(len(ranked), _tokenizer([], ranked, specials, "llama-bpe"))


def read_kimi(blob: Blob) -> Tokenizer:
    """Read tiktoken.model. tokenizer_config.json renames the reserved tokens that are in use."""
    ranked = _tiktoken_words(blob)
    reserved = [f"<|reserved_token_{len(ranked) + number}|>" for number in range(256)]
    return _tokenizer([], ranked, reserved, "kimi-k2")


def read_glm_4(blob: Blob) -> Tokenizer:
    """Read GLM-4's tokenizer.model. tokenizer_config.json has all of its special tokens."""
    return _tokenizer([], _tiktoken_words(blob), [], "glm4")


def read_qwen(blob: Blob) -> Tokenizer:
    """Read the first Qwen's qwen.tiktoken. Only its code names the special tokens."""
    ranked, extras = _tiktoken_words(blob), (f"extra_{number}" for number in range(205))
    specials = [f"<|{name}|>" for name in ("endoftext", "im_start", "im_end", *extras)]
    tokenizer = _tokenizer([], ranked, specials, "qwen2")
    tokenizer.ids = dict.fromkeys(("bos", "eos"), len(ranked))
    return tokenizer


def _tiktoken_words(blob: Blob) -> list[bytes]:
    refuse_impostor(blob)
    lines = [line.split() for line in read_whole(blob).splitlines() if line]
    return [text for text, _ in sorted(lines, key=lambda line: int(line[1]))]


def read_tekken(blob: Blob, rows: int) -> Tokenizer:
    """Read tekken.json. The model's `rows` bound what the file may claim."""
    document = read_json(blob)
    config = document["config"]
    named = dict(enumerate(_TEKKEN_SPECIALS))
    if listed := document.get("special_tokens"):
        named = {token["rank"]: token["token_str"] for token in listed}
    count = min(config["default_num_special_tokens"], rows)
    specials = [named.get(number, f"<SPECIAL_{number}>") for number in range(count)]
    ranked = (t["token_bytes"] for t in document["vocab"][: config["default_vocab_size"] - count])
    pre = pre_tokenizers.recognise((config["pattern"],), True, None)
    return _starting_with(1, _tokenizer(specials, ranked, [], pre))


def _tokenizer(
    before: list[str], ranked: Iterable[bytes | str], after: list[str], pre: str | None
) -> Tokenizer:
    words = [b64decode(text).decode("latin-1").translate(_SPELLING) for text in ranked]
    return Tokenizer(
        Algorithm.BYTE_LEVEL,
        [*before, *words, *after],
        [CONTROL] * len(before) + [NORMAL] * len(words) + [CONTROL] * len(after),
        merges=lambda: map(" ".join, merges_by_rank({word: n for n, word in enumerate(words)})),
        ranked=True,
        pre=pre,
    )


def _starting_with(bos: int, tokenizer: Tokenizer) -> Tokenizer:
    tokenizer.ids, tokenizer.starts = {"bos": bos, "eos": bos + 1}, [bos]
    return tokenizer
