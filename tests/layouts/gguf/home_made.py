"""Tokenizers trained on the spot, and GGUFs written by gguf-py."""

import functools
import io
import json

from tests.support import oracles

gguf = oracles.module("gguf")
sentencepiece = oracles.module("sentencepiece")
tokenizers = oracles.module("tokenizers")

AWKWARD = [
    "Hello world, it's THEY'RE we'll McDonald's camelCaseWord",
    "café naïve Ångström señor élan",
    "我想在苹果工作 こんにちは世界 안녕하세요",
    "🚀 fire🔥🔥 😶‍🌫️ ✅",
    "1 22 333 4444 55555 3.14159 1,000,000 2024-01-02",
    "a  b   c    d \t e\n\nf \n g\r\n   ",
    "  leading spaces and a/path/to//file ...!!! ?",
]
# Published with each model's tokenizer.
PATTERNS = {
    "llama-bpe": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "qwen2": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "gpt-4o": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}\n{% endfor %}"
SIZE = 560  # before added tokens
MARKED = "one<|turn|>two <|turn|> three<tool>four <tool>\n<|turn|><|turn|>"

_CORPUS = [*AWKWARD, "the quick brown fox jumps over the lazy dog, then thinks of other things"] * 9


@functools.cache
def _trained_bpe(pattern):
    cutters = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = cutters.Sequence(
        [
            cutters.Split(tokenizers.Regex(pattern), "isolated"),
            cutters.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=SIZE,
        special_tokens=["<|pad|>", "<|begin|>", "<|end|>"],
        initial_alphabet=cutters.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.add_special_tokens(["<|turn|>"])
    tokenizer.add_tokens(["<tool>"])
    return tokenizer.to_str()


def save_bpe(folder, pre="llama-bpe", *, pattern=None, adds_bos=True, **settings):
    tokenizer = tokenizers.Tokenizer.from_str(_trained_bpe(pattern or PATTERNS[pre]))
    if pre == "qwen2":
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    if adds_bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<|begin|> $A", special_tokens=[("<|begin|>", 1)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<|begin|>", "eos_token": "<|end|>", "pad_token": "<|pad|>"}
    names["unk_token"] = None
    _save_settings(folder, {"tokenizer_class": "PreTrainedTokenizerFast", **names, **settings})


@functools.cache
def trained_sentencepiece(prefix=True, kind="bpe", remove_extra_whitespaces=False, **more):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=model,
        model_type=kind,
        vocab_size=SIZE,
        hard_vocab_limit=False,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=remove_extra_whitespaces,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=prefix,
        split_digits=True,
        num_threads=1,
        minloglevel=2,
        **more,
    )
    return model.getvalue()


def save_sentencepiece(folder, *, prefix=True, kind="bpe", **settings):
    """In the form of Llama 2's release, or without the space prefix in that of Gemma's."""
    model = trained_sentencepiece(prefix, kind)
    (folder / "tokenizer.model").write_bytes(model)
    count = sentencepiece.SentencePieceProcessor(model_proto=model).vocab_size()
    texts = {0: "<unk>", 1: "<s>", 2: "</s>", count: "<|turn|>", count + 1: "<tool>"}
    added = {
        str(number): {"content": text, "special": text != "<tool>", "normalized": False}
        for number, text in texts.items()
    }
    usual = {
        "tokenizer_class": "LlamaTokenizer" if prefix else "GemmaTokenizer",
        "legacy": True,
        "add_bos_token": True,
        "added_tokens_decoder": added,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        **({} if prefix else {"pad_token": "<unk>", "mask_token": "<unk>"}),
    }
    _save_settings(folder, usual | settings)


def _save_settings(folder, settings):
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": TEMPLATE} | settings)
    )


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rewrite(source, path, keys=(), tensors=()):
    """A copy made by gguf-py. `keys` and `tensors` add or replace; None removes."""
    reader, keys, tensors = gguf.GGUFReader(source), dict(keys), dict(tensors)
    architecture = keys.pop("general.architecture", None)
    writer = gguf.GGUFWriter(path, architecture or reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in keys:
            item = field.types[1] if len(field.types) > 1 else None
            writer.add_key_value(key, field.contents(), field.types[0], item)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if tensor.name not in tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, values in tensors.items():
        if values is not None:
            writer.add_tensor(name, values)
    finish(writer)
    return path
