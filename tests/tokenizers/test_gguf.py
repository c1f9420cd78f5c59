"""llama-tokenize on our file, the original tokenizer and the one that comes back must agree."""

import base64
import json
import shutil

import pytest

import refold
from tests.layouts.gguf import home_made
from tests.layouts.gguf.home_made import AWKWARD, MARKED, TEMPLATE, sentencepiece, tokenizers
from tests.support import llama_cpp, models, oracles

AutoTokenizer = models.transformers.AutoTokenizer
TEXT = " ".join([*AWKWARD, "unseen: Привет ខ្មែរ 🦙 9876543210"])
CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama", vocab_size=600), tmp_path / "hf")


def there_and_back(folder, **options):
    path = folder.with_name("model.gguf")
    refold.convert(folder, path, **options)
    refold.convert(path, folder.with_name("back"))
    return path, AutoTokenizer.from_pretrained(folder.with_name("back"))


def assert_all_agree(original, path, back, texts):
    for text in texts:
        expected = original(text).input_ids
        assert llama_cpp.tokenize(path, text) == expected
        assert back(text).input_ids == expected


@pytest.mark.parametrize("pre", home_made.PATTERNS)
def test_byte_level_bpe(folder, pre):
    home_made.save_bpe(folder, pre, adds_bos=pre == "llama-bpe")
    path, back = there_and_back(folder)
    original = AutoTokenizer.from_pretrained(folder)
    assert llama_cpp.metadata(path)["tokenizer.ggml.pre"][1] == pre
    assert "refold.tokenizer" not in llama_cpp.metadata(path)
    assert_all_agree(original, path, back, [TEXT + MARKED])
    assert back.get_vocab() == original.get_vocab()
    assert back.decode(back(TEXT + MARKED, add_special_tokens=False).input_ids) == TEXT + MARKED
    assert back.decode(back("a<tool><|turn|>").input_ids, skip_special_tokens=True) == "a<tool>"
    assert (back.bos_token, back.eos_token, back.pad_token) == ("<|begin|>", "<|end|>", "<|pad|>")
    assert back.apply_chat_template(CHAT, tokenize=False) == "<|turn|>user: hi\n"


@pytest.mark.parametrize("prefix", [True, False])
@pytest.mark.parametrize("file", ["tokenizer.model", "tokenizer.json"])
def test_sentencepiece(folder, prefix, file):
    home_made.save_sentencepiece(folder, prefix=prefix)
    original = AutoTokenizer.from_pretrained(folder)
    if file == "tokenizer.json":  # as transformers 5 saves it: merges, and no scores
        original.save_pretrained(folder)
        (folder / "tokenizer.model").unlink()
    path, back = there_and_back(folder)
    # After a special token llama.cpp always adds the prefix, and transformers 5 not before a space.
    marked = MARKED.replace("> ", ">") if prefix else MARKED
    assert_all_agree(original, path, back, [TEXT + marked + "</s>end"])
    assert back.decode(back(TEXT, add_special_tokens=False).input_ids) == TEXT
    assert back.chat_template == TEMPLATE
    trained = sentencepiece.SentencePieceProcessor(
        model_proto=home_made.trained_sentencepiece(prefix)
    )
    rebuilt = sentencepiece.SentencePieceProcessor(
        str(folder.with_name("back") / "tokenizer.model")
    )
    assert rebuilt.encode([TEXT, *AWKWARD]) == trained.encode([TEXT, *AWKWARD])


def test_a_unigram_model_with_byte_tokens_is_refused(folder):
    home_made.save_sentencepiece(folder, kind="unigram")
    with pytest.raises(refold.RefoldError, match="is not a BPE model"):
        refold.convert(folder, folder.with_name("model.gguf"))


@pytest.mark.parametrize(
    ("step", "changes_english"),
    [
        ({"type": "Lowercase"}, True),
        ({"type": "Prepend", "prepend": " "}, True),
        ({"type": "Replace", "pattern": {"String": "."}, "content": " ."}, True),
        ({"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": "_"}, True),
        ({"type": "Replace", "pattern": {"Regex": r"\r\n|\t"}, "content": "\n"}, False),
        ({"type": "Replace", "pattern": {"String": "``"}, "content": '"'}, False),
        ({"type": "NFKC"}, False),
    ],
    ids=str,
)
def test_a_skipped_normalizer_is_refused_if_english_gets_other_ids(folder, step, changes_english):
    home_made.save_bpe(folder)
    definition = models.config_of(folder, "tokenizer.json") | {"normalizer": step}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    path, text = folder.with_name("model.gguf"), "The fox, it's quick. It ran 12 miles"
    report = refold.convert(folder, path, accept="tokenizer")
    assert any(step["type"] in warning for warning in report.warnings)
    differs = (
        llama_cpp.tokenize(path, text) != AutoTokenizer.from_pretrained(folder)(text).input_ids
    )
    assert bool(report.accepted) == differs == changes_english
    assert report.caveats == ([] if changes_english else ["tokenizer"])


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("legacy", [True, False])
def test_a_space_after_a_special_token_is_a_caveat_where_llama_cpp_differs(
    tiny, tmp_path, legacy, saved_again
):
    folder = shutil.copytree(tiny("mistral", vocab_size=600, sliding_window=None), tmp_path / "hf")
    home_made.save_sentencepiece(folder, legacy=legacy)
    if saved_again:  # as every fine-tune is
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    path, text = tmp_path / "model.gguf", " the</s> fox</s>ran"
    report = refold.convert(folder, path, verify=True)
    expected = AutoTokenizer.from_pretrained(folder)(text).input_ids
    assert (llama_cpp.tokenize(path, text) == expected) == legacy
    assert (report.caveats, report.verified) == (
        ([], "identical") if legacy else (["tokenizer"], "close")
    )


@pytest.mark.parametrize(
    "training", [{"user_defined_symbols": "<|a|>,[b]"}, {"remove_extra_whitespaces": True}]
)
def test_the_steps_that_transformers_5_makes_of_sentencepiece_are_not_refused(
    tiny, tmp_path, training
):
    folder = shutil.copytree(tiny("mistral", vocab_size=600, sliding_window=None), tmp_path / "hf")
    home_made.save_sentencepiece(folder, added_tokens_decoder={})
    (folder / "tokenizer.model").write_bytes(home_made.trained_sentencepiece(**training))
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    path, back = there_and_back(folder)
    assert_all_agree(AutoTokenizer.from_pretrained(folder), path, back, ["The fox, it's quick."])
    assert refold.convert(folder, path, force=True).caveats == ["tokenizer"]
    text = "the<|a|>fox  ran "
    assert llama_cpp.tokenize(path, text) != AutoTokenizer.from_pretrained(folder)(text).input_ids


def test_a_tokenizer_of_an_unknown_kind_is_not_left_out_unasked(folder):
    (folder / "other.tiktoken").write_text("IQ== 0\n")
    with pytest.raises(refold.RefoldError, match=r"--set tokenizer\.ggml\.model=none"):
        refold.convert(folder, folder.with_name("model.gguf"))
    report = refold.convert(folder, folder.with_name("m.gguf"), set=["tokenizer.ggml.model=none"])
    assert report.edited == ["tokenizer.ggml.model"]


def test_an_unknown_pre_tokenizer_stops_and_names_the_setting(folder):
    home_made.save_bpe(folder, pattern=r"\p{L}{1,4}|\s+|.")
    with pytest.raises(refold.RefoldError, match=r"--set tokenizer\.ggml\.pre=NAME"):
        refold.convert(folder, folder.with_name("model.gguf"))
    path, back = there_and_back(folder, set={"tokenizer.ggml.pre": "falcon"})
    assert llama_cpp.metadata(path)["tokenizer.ggml.pre"][1] == "falcon"
    assert back(TEXT).input_ids == AutoTokenizer.from_pretrained(folder)(TEXT).input_ids


def test_a_gguf_with_an_unknown_pre_tokenizer_gives_no_tokenizer_until_it_is_named(folder):
    home_made.save_bpe(folder)
    path, back = folder.with_name("model.gguf"), folder.with_name("back")
    llama_cpp.convert(folder, path, pre="from-the-future")
    with pytest.raises(refold.RefoldError, match=r"--set tokenizer\.ggml\.pre=NAME"):
        refold.convert(path, back)
    refold.convert(path, back, accept="tokenizer")
    assert not (back / "tokenizer.json").exists()
    refold.convert(path, back, set={"tokenizer.ggml.pre": "llama-bpe"}, force=True)
    expected = AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    assert AutoTokenizer.from_pretrained(back)(TEXT).input_ids == expected


def test_without_a_vocabulary_the_weights_still_go_both_ways(folder):
    path, back = folder.with_name("model.gguf"), folder.with_name("back")
    assert "no tokenizer" in refold.convert(folder, path).warnings[0]
    llama_cpp.run("llama-bench", "-m", path, "-p", 4, "-n", 0, "-r", 1, "-t", 1)
    assert "no tokenizer" in refold.convert(path, back).warnings[0]
    assert sorted(file.name for file in back.iterdir()) == ["config.json", "model.safetensors"]
    assert models.torch.equal(models.logits(back), models.logits(folder))

    home_made.save_bpe(folder)
    refold.convert(path, path.with_name("with.gguf"), base=folder)
    expected = AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    assert llama_cpp.tokenize(path.with_name("with.gguf"), TEXT) == expected


def test_templates_stops_and_sampling_come_back(folder):
    home_made.save_bpe(folder, chat_template=None)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools!")
    generation = {"eos_token_id": [2, 0], "do_sample": True, "temperature": 0.6, "top_k": 20}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    path, back = there_and_back(folder)
    assert llama_cpp.metadata(path)["tokenizer.chat_template.tool_use"][1] == "tools!"
    assert back.chat_template == {"default": TEMPLATE, "tool_use": "tools!"}
    written = models.config_of(folder.with_name("back"), "generation_config.json")
    assert written.items() >= generation.items()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"type": "WordPiece"}, "nothing like this"),
        ({"vocab": {"a": 10**12}}, "do not belong together"),
        ({"vocab": [1, 2]}, "damaged"),
        ({"merges": [[1, 2]]}, "damaged"),
        ({"merges": ["a b", 2]}, "damaged"),
    ],
)
def test_a_tokenizer_that_cannot_be_written_is_refused(folder, change, cause):
    home_made.save_bpe(folder)
    definition = models.config_of(folder, "tokenizer.json")
    definition["model"] |= change
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(refold.RefoldError, match=rf"{cause}.*tokenizer\.ggml\.model=none"):
        refold.convert(folder, folder.with_name("model.gguf"))
    refold.convert(folder, folder.with_name("model.gguf"), set={"tokenizer.ggml.model": "none"})
    assert "tokenizer.ggml.tokens" not in llama_cpp.metadata(folder.with_name("model.gguf"))


def test_vocab_json_with_merges_txt(folder):
    home_made.save_bpe(folder, "qwen2", adds_bos=False, tokenizer_class="Qwen2Tokenizer")
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    path, back = there_and_back(folder)
    assert_all_agree(AutoTokenizer.from_pretrained(folder), path, back, [TEXT + "<|end|>"])


def ranked_bytes(folder):
    """The byte strings of a trained tokenizer, best first. Its own files are removed."""
    home_made.save_bpe(folder)
    ids = models.config_of(folder, "tokenizer.json")["model"]["vocab"]
    spelling = oracles.module("transformers.convert_slow_tokenizer").bytes_to_unicode()
    byte_of = {character: byte for byte, character in spelling.items()}
    words = [bytes(map(byte_of.get, token)) for token in sorted(ids, key=ids.get)[3 + 256 :]]
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (folder / name).unlink()
    return [bytes([byte]) for byte in range(256)] + words


def test_metas_tiktoken_file_against_metas_tokenizer(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama", vocab_size=900, bos_token_id=None), tmp_path / "hf")
    lines = (b"%s %d\n" % (base64.b64encode(w), n) for n, w in enumerate(ranked_bytes(folder)))
    (folder / "tokenizer.model").write_bytes(b"".join(lines))
    metas = oracles.module("llama_models.llama3.tokenizer").Tokenizer(folder / "tokenizer.model")
    text = TEXT + "<|start_header_id|>user<|end_header_id|><|eot_id|><|python_tag|>"
    expected = metas.encode(text, bos=True, eos=False, allowed_special="all")
    path, back = there_and_back(folder)
    assert llama_cpp.tokenize(path, text) == back(text).input_ids == expected


def test_tekken_against_tiktoken(folder):
    words = ranked_bytes(folder)
    pattern = home_made.PATTERNS["gpt-4o"].replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "")
    pattern = pattern.replace("{1,3}", "")
    config = {"pattern": pattern, "default_vocab_size": 500, "default_num_special_tokens": 30}
    vocab = [{"rank": n, "token_bytes": base64.b64encode(w).decode()} for n, w in enumerate(words)]
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))
    ranks = {word: rank for rank, word in enumerate(words[:470])}
    encoding = oracles.module("tiktoken").Encoding(
        "tekken", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
    )
    expected = [1, 3, *(30 + rank for rank in encoding.encode(TEXT))]
    path, back = there_and_back(folder)
    assert llama_cpp.tokenize(path, f"[INST]{TEXT}") == back(f"[INST]{TEXT}").input_ids == expected


def test_the_tokenizers_ids_win_over_the_configs_without_making_another_model(folder):
    home_made.save_bpe(folder, eos_token="<|pad|>")
    path, back = there_and_back(folder)
    assert back.eos_token_id == models.config_of(folder.with_name("back"))["eos_token_id"] == 0
    assert refold.diff(folder, path).verdict == "identical"


def test_kimis_tiktoken_file_against_tiktoken(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama", vocab_size=900), tmp_path / "hf")
    ranks = {word: rank for rank, word in enumerate(ranked_bytes(folder))}
    lines = (b"%s %d\n" % (base64.b64encode(word), rank) for word, rank in ranks.items())
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    special = {"[BOS]": len(ranks), "[EOS]": len(ranks) + 1, "<|im_end|>": len(ranks) + 2}
    added = {number: {"content": text, "special": True} for text, number in special.items()}
    settings = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    pattern = home_made.PATTERNS["gpt-4o"].replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")
    pattern = r"[\p{Han}]+|" + pattern.replace(r"[\r\n/]", r"[\r\n]")
    encoding = oracles.module("tiktoken").Encoding(
        "kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special
    )
    text = TEXT.lower() + "<|im_end|>"  # llama.cpp does not cut this one at capitals
    path, back = there_and_back(folder)
    expected = encoding.encode(text, allowed_special="all")
    assert llama_cpp.metadata(path)["tokenizer.ggml.pre"][1] == "kimi-k2"
    assert llama_cpp.tokenize(path, text) == back(text).input_ids == expected


def test_the_first_qwens_tiktoken_file_against_tiktoken(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama", vocab_size=900), tmp_path / "hf")
    ranks = {word: rank for rank, word in enumerate(ranked_bytes(folder))}
    lines = (b"%s %d\n" % (base64.b64encode(word), rank) for word, rank in ranks.items())
    (folder / "qwen.tiktoken").write_bytes(b"".join(lines))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "QWenTokenizer"}))
    special = {"<|endoftext|>": 0, "<|im_start|>": 1, "<|im_end|>": 2, "<|extra_204|>": 207}
    encoding = oracles.module("tiktoken").Encoding(
        "qwen",
        pat_str=home_made.PATTERNS["qwen2"],
        mergeable_ranks=ranks,
        special_tokens={text: len(ranks) + number for text, number in special.items()},
    )
    text = TEXT + "".join(special)
    path, back = there_and_back(folder)
    expected = encoding.encode(text, allowed_special="all")
    assert llama_cpp.tokenize(path, text) == back(text).input_ids == expected


def test_glm_4s_tiktoken_file_against_tiktoken(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama", vocab_size=900), tmp_path / "hf")
    ranks = {word: rank for rank, word in enumerate(ranked_bytes(folder))}
    lines = (b"%s %d\n" % (base64.b64encode(word), rank) for word, rank in ranks.items())
    (folder / "tokenizer.model").write_bytes(b"".join(lines))
    special = {text: len(ranks) + n for n, text in enumerate(("<|endoftext|>", "[gMASK]", "<sop>"))}
    added = {number: {"content": text, "special": True} for text, number in special.items()}
    settings = {"added_tokens_decoder": added, "eos_token": "<|endoftext|>"}
    settings |= {"tokenizer_class": "ChatGLM4Tokenizer", "chat_template": "[gMASK]<sop>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    encoding = oracles.module("tiktoken").Encoding(
        "glm",
        pat_str=home_made.PATTERNS["llama-bpe"],
        mergeable_ranks=ranks,
        special_tokens=special,
    )
    path, back = there_and_back(folder)
    expected = encoding.encode(f"[gMASK]<sop>{TEXT}", allowed_special="all")
    assert llama_cpp.tokenize(path, f"[gMASK]<sop>{TEXT}") == back(TEXT).input_ids == expected


def test_chatglm3s_tokens_follow_its_sentencepiece_model(folder):
    model = home_made.trained_sentencepiece()
    (folder / "tokenizer.model").write_bytes(model)
    settings = {"tokenizer_class": "ChatGLMTokenizer", "chat_template": "[gMASK]sop<|user|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    pieces = home_made.sentencepiece.SentencePieceProcessor(model_proto=model)
    refold.convert(folder, path := folder.with_name("model.gguf"))
    expected = [*(pieces.vocab_size() + n for n in (1, 3, 6)), *pieces.encode("the lazy dog")]
    assert llama_cpp.tokenize(path, "[gMASK]sop<|user|>the lazy dog") == expected


@pytest.mark.parametrize(("pre", "model"), [("gemma4", "gemma4"), ("sarvam-moe", "gpt2")])
def test_merges_of_characters_over_whole_lines(folder, pre, model):
    home_made.save_sentencepiece(folder, prefix=False)
    original = AutoTokenizer.from_pretrained(folder, add_bos_token=True)
    if pre == "gemma4":
        original.add_special_tokens({"extra_special_tokens": ["<turn|>", "<|tool_call>"]})
    original.save_pretrained(folder)
    (folder / "tokenizer.model").unlink()
    path, back = there_and_back(folder, set={} if pre == "gemma4" else {"tokenizer.ggml.pre": pre})
    assert llama_cpp.metadata(path)["tokenizer.ggml.model"][1] == model
    text = TEXT + MARKED + "<|tool_call>x<turn|>"  # Gemma's merges, unlike these, stay in a line
    assert_all_agree(original, path, back, [text.replace("\n", "")])


def test_a_vocabulary_that_changed_only_in_tokenizer_json_is_taken_from_there(folder):
    home_made.save_sentencepiece(folder)
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    definition = models.config_of(folder, "tokenizer.json")
    vocabulary = definition["model"]["vocab"]
    vocabulary["t"], vocabulary["q"] = vocabulary["q"], vocabulary["t"]
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    path, back = there_and_back(folder)
    assert_all_agree(AutoTokenizer.from_pretrained(folder), path, back, ["tqtqq ttq"])
