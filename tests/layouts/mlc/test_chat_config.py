"""mlc-chat-config.json: its fields, and its chat formats against a real model's own template."""

import json
import shutil

import pytest

import refold
from tests.support import oracles
from tests.support.models import config_of, transformers

CHAT = "mlc-chat-config.json"
MESSAGES = [("user", "Hello"), ("assistant", "Hi"), ("user", "Bye")]


def chat_config(source, tmp_path, **settings):
    refold.convert(source, tmp_path / "out", to="mlc", set=settings, force=True)
    return config_of(tmp_path / "out", CHAT)


def prompt(template):
    """The text that MLC builds from a conv_template."""
    text = template["system_template"].format(system_message=template["system_message"])
    for number, (role, content) in enumerate(MESSAGES):
        if number or not text or template["add_role_after_system_message"]:
            text += template["roles"][role] + template["role_content_sep"]
        text += content + template["seps"][-(role == "assistant")]
    return text + template["roles"]["assistant"] + template["role_empty_sep"]


def test_a_real_tokenizer_and_its_chat_template(tiny, smollm, tmp_path):
    source = shutil.copytree(tiny("llama", vocab_size=49216), tmp_path / "source")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm / name, source)
    (source / "generation_config.json").write_text(json.dumps({"top_p": 0.9, "eos_token_id": [0]}))
    chat = chat_config(source, tmp_path, conv_template="chatml", temperature=0.5)
    tokenizer, template = transformers.AutoTokenizer.from_pretrained(smollm), chat["conv_template"]
    turns = [("system", template["system_message"]), *MESSAGES]
    messages = [{"role": role, "content": content} for role, content in turns]
    theirs = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert prompt(template) == theirs
    assert template["stop_token_ids"] == [0, tokenizer.convert_tokens_to_ids("<|im_end|>")]
    assert template["system_prefix_token_ids"] is None
    assert (chat["vocab_size"], chat["active_vocab_size"]) == (49216, len(tokenizer))
    assert (chat["temperature"], chat["top_p"], chat["eos_token_id"]) == (0.5, 0.9, [0])
    assert chat["tokenizer_info"]["token_postproc_method"] == "byte_level"
    assert chat["tokenizer_files"] == ["tokenizer.json", "tokenizer_config.json"]
    for name in chat["tokenizer_files"]:
        assert (tmp_path / "out" / name).read_bytes() == (smollm / name).read_bytes()
    refold.convert(tmp_path / "out", tmp_path / "small", to="mlc", quant="q4f16_1")
    assert config_of(tmp_path / "small", CHAT)["conv_template"] == template


def test_a_sentencepiece_style_tokenizer(tiny, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    tokenizer = {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}]},
        "post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {}}]},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, strip]},
        "model": {"vocab": [["<unk>", 0], ["<s>", 0], ["</s>", 0]]},
    }
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    chat = chat_config(source, tmp_path)
    assert list(chat["tokenizer_info"].values()) == ["byte_fallback", True, True]
    template = chat["conv_template"]
    assert (template["system_prefix_token_ids"], template["stop_token_ids"]) == ([1], [2])
    assert (template["name"], prompt(template), chat["active_vocab_size"]) == (
        "LM",
        "HelloHiBye",
        3,
    )


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("llama-2", "<</SYS>>\n\nHello [/INST] Hi </s><s>[INST] Bye [/INST]"),
        ("llama-3", "Bye<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"),
        ("mistral_default", "[INST] Hello [/INST] Hi</s>[INST] Bye [/INST]"),
        ("gemma_instruction", "<start_of_turn>user\nBye<end_of_turn>\n<start_of_turn>model\n"),
        ("phi-2", "Instruct: Bye\nOutput:"),
        ("llama-4", "Bye<|eot|><|header_start|>assistant<|header_end|>\n\n"),
        ("olmo2", "Hi<|endoftext|>\n<|user|>\nBye\n<|assistant|>\n"),
        ("deepseek_v2", "User: Bye\n\nAssistant:"),
        ("phi-3", "<|user|>\nBye<|end|>\n<|assistant|>\n"),
    ],
)
def test_chat_formats(tiny, tmp_path, name, ending):
    template = chat_config(tiny("llama"), tmp_path, conv_template=name)["conv_template"]
    assert prompt(template).endswith(ending)


def test_it_has_the_fields_of_a_published_config(tiny, real, tmp_path):
    ours, theirs = (
        chat_config(tiny("phi3"), tmp_path),
        config_of(real / "mlc-phi-3-mini-q4f16_1", CHAT),
    )
    retired = {"mean_gen_len", "max_gen_len", "shift_fill_factor", "token_table_postproc_method"}
    assert theirs.keys() - retired <= ours.keys()
    for part in ("model_config", "conv_template"):
        assert theirs[part].keys() <= ours[part].keys()


@pytest.mark.parametrize(
    ("family", "window", "sizes"),
    [("mistral", 5, (5, -1, 5)), ("mistral", None, (256, -1, 256)), ("phi3", 40, (40, -1, 40))],
)
def test_the_context_never_passes_a_window_that_mlc_lacks(tiny, tmp_path, family, window, sizes):
    chat = chat_config(tiny(family), tmp_path, sliding_window=window)
    keys = ("context_window_size", "sliding_window_size", "prefill_chunk_size")
    assert tuple(chat[key] for key in keys) == sizes
    assert chat["model_config"]["context_window_size"] == sizes[0]
    refold.convert(tmp_path / "out", tmp_path / "back")
    back = config_of(tmp_path / "back")
    assert (back.get("sliding_window"), back["max_position_embeddings"]) == (window, 256)


def test_the_format_follows_the_chat_template_or_is_refused(smollm, tiny, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "hf")
    template = transformers.AutoTokenizer.from_pretrained(smollm).chat_template
    (source / "chat_template.jinja").write_text(template)
    refold.convert(source, tmp_path / "known", to="mlc")
    assert config_of(tmp_path / "known", CHAT)["conv_template"]["name"] == "chatml"
    (source / "chat_template.jinja").write_text(template.replace("im_start", "turn"))
    with pytest.raises(refold.RefoldError, match="--set conv_template=NAME"):
        refold.convert(source, tmp_path / "unknown", to="mlc")
    refold.convert(source, tmp_path / "unknown", to="mlc", set={"conv_template": "LM"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "name", "start"),
    [
        ("mistralai-Ministral-3-14B-Reasoning-2512", "ministral3", ""),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "deepseek_v3", "<think>\n"),
        ("deepseek-ai-DeepSeek-V3.1", None, ""),
    ],
)
def test_a_format_writes_what_a_real_template_does(tiny, tmp_path, file, name, start):
    """`start` is what the template puts into the reply, which MLC leaves to the model."""
    folder = oracles.ROOT / ".oracles" / "llama.cpp-newer" / "models" / "templates"
    jinja = oracles.file(folder / f"{file}.jinja").read_text()
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    (source / "chat_template.jinja").write_text(jinja)
    if name is None:
        with pytest.raises(refold.RefoldError, match="--accept conv_template"):
            chat_config(source, tmp_path)
        return
    template = chat_config(source, tmp_path)["conv_template"]
    turns = [("system", template["system_message"]), *MESSAGES]
    [theirs], _ = oracles.module("transformers.utils.chat_template_utils").render_jinja_template(
        [[{"role": role, "content": content} for role, content in turns]],
        chat_template=jinja,
        add_generation_prompt=True,
        bos_token="",
        eos_token="</s>",
    )
    assert (template["name"], prompt(template) + start) == (name, theirs)


def test_a_tokenizer_that_mlc_cannot_read_is_refused(tiny, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "hf")
    (source / "qwen.tiktoken").write_text("IQ== 0\n")
    with pytest.raises(refold.RefoldError, match=r"(?s)MLC needs.*--accept tokenizer"):
        refold.convert(source, tmp_path / "mlc", to="mlc")
