"""Each family against llama.cpp's converter, its quantizer and its logits, and the way back."""

import json

import numpy as np
import pytest

import refold
from tests.layouts.gguf import home_made
from tests.support import gpt_oss, llama_cpp, models

# Rows that K-quants fit.
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 600,
}
OWN_HEAD = {"head_dim": 96}
GEMMA2 = {**OWN_HEAD, "query_pre_attn_scalar": 96}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + i / 8 for i in range(12)],
    "long_factor": [2.0 + i for i in range(12)],
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
CASES = {  # name: (family, tokenizer, config)
    "llama": ("llama", "pieces", {"attention_bias": True, "mlp_bias": True}),
    "llama-3.2": (
        "llama",
        "llama-bpe",
        {
            "rope_parameters": LLAMA_3,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
        },
    ),
    "mistral": ("mistral", "pieces", {**OWN_HEAD, "sliding_window": None}),
    "mixtral": ("mixtral", "pieces", {"num_hidden_layers": 1}),
    "gemma": ("gemma", "bare pieces", OWN_HEAD),
    "gemma2": ("gemma2", "bare pieces", GEMMA2),
    "gemma3": ("gemma3_text", "bare pieces", GEMMA2),
    "cohere": ("cohere", "llama-bpe", {}),
    "phi": ("phi", "llama-bpe", {"num_key_value_heads": 8, "intermediate_size": 1024}),
    "phi3": (
        "phi3",
        "pieces",
        {
            "rope_parameters": LONG_ROPE,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 512,
            "max_position_embeddings": 4096,
        },
    ),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", "qwen2", OWN_HEAD),
    "qwen3_moe": ("qwen3_moe", "qwen2", {**OWN_HEAD, "moe_intermediate_size": 256}),
    "gpt_oss": ("gpt_oss", "gpt-4o", {"head_dim": 64, "intermediate_size": 256}),
}
PROMPT = "the quick brown fox jumps over 333 lazy dogs, then thinks of other things"


def spell_as_released(folder):
    config = models.config_of(folder)
    rope = config.pop("rope_parameters")
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor")}
    config["rope_scaling"] = rope if "long_factor" in rope else None
    (folder / "config.json").write_text(json.dumps(config))


class Case:
    def __init__(self, name, root):
        family, tokenizer, config = CASES[name]
        self.name, self.root = name, root
        self.folder = models.save_tiny(root / "hf", family, **SIZES | config)
        if tokenizer.endswith("pieces"):
            home_made.save_sentencepiece(self.folder, prefix=tokenizer == "pieces")
        else:
            home_made.save_bpe(self.folder, tokenizer, adds_bos=family != "phi")
        if is_phi := family.startswith("phi"):
            spell_as_released(self.folder)
        self.theirs = root / "theirs.gguf"
        llama_cpp.convert(self.folder, self.theirs, pre=tokenizer, raw_config=is_phi)
        self.report = refold.convert(self.folder, root / "ours.gguf", verify=True)
        self.ours = root / "ours.gguf"


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    return Case(request.param, tmp_path_factory.mktemp("case"))


def test_the_file_equals_the_converters(case):
    llama_cpp.assert_same_tensors(case.ours, case.theirs)
    assert not case.report.warnings
    ours, theirs = llama_cpp.metadata(case.ours), llama_cpp.metadata(case.theirs)
    shared = ours.keys() & theirs.keys() - {"general.name"}
    assert {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}
    # Gemma's fixed ids are those of its real vocabulary, and the others only describe the model.
    unwritten = (
        "general.",
        *(f"tokenizer.ggml.{k}_" for k in ("prefix", "suffix", "middle", "eot")),
    )
    assert [key for key in theirs if key not in ours and not key.startswith(unwritten)] == []


def test_q4_k_m_equals_llama_quantizes_and_loads(case):
    ours = case.root / "ours-q4.gguf"
    refold.convert(case.folder, ours, quant="Q4_K_M")
    theirs = llama_cpp.quantize(case.theirs, case.root / "theirs-q4.gguf", "q4_k_m")
    llama_cpp.assert_same_tensors(ours, theirs)
    assert llama_cpp.metadata(ours)["general.file_type"] == (["UINT32"], 15)
    assert np.isfinite(llama_cpp.logits(ours, PROMPT)[1]).all()
    report = refold.diff(case.folder, theirs)
    assert report.verdict == ("different" if case.name == "gemma" else "close")
    assert not report.mismatches


def test_llama_cpp_computes_the_logits_that_transformers_does(case):
    refold.convert(case.folder, case.root / "f32.gguf", dtype="f32")
    ids, actual = llama_cpp.logits(case.root / "f32.gguf", PROMPT)
    config = models.transformers.AutoConfig.from_pretrained(case.folder)
    if case.name == "gpt_oss":  # llama.cpp always rounds the ends of YaRN's ramp
        config.rope_parameters["truncate"] = True
    expected = models.logits(models.load(case.folder, config=config), [ids])[0].numpy()
    # It also looks GELU up in a table of F16.
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.005


def test_the_converters_file_comes_back_as_the_same_model(case):
    refold.convert(case.theirs, case.root / "back")
    back, original = models.tensors(case.root / "back"), models.tensors(case.folder)
    # Gemma's 1 + w has lost the last bits of any w that is very near zero.
    rounded = {name for name, tensor in back.items() if tensor.dtype != original[name].dtype}
    assert all("gemma" in case.name and "norm" in name for name in rounded)
    models.assert_same_bits(
        *(
            {name: t for name, t in state.items() if name not in rounded}
            for state in (back, original)
        )
    )
    models.torch.testing.assert_close(models.logits(case.root / "back"), models.logits(case.folder))
    # The converter gives Gemma the end-of-turn id of its real vocabulary, which is a word here.
    differing = [row["key"] for row in refold.diff(case.folder, case.theirs).config]
    assert differing == ["tokenizer.stop_tokens"] * (case.name == "gemma")


def test_a_copy_is_the_same_file(case):
    refold.convert(case.theirs, case.root / "copy.gguf")
    assert (case.root / "copy.gguf").read_bytes() == case.theirs.read_bytes()


def test_mxfp4_experts_are_repacked_and_come_back(tmp_path):
    folder = gpt_oss.save_mxfp4(
        tmp_path / "hf", **SIZES | {"head_dim": 64, "intermediate_size": 96}
    )
    home_made.save_bpe(folder, "gpt-4o")
    theirs = llama_cpp.convert(folder, tmp_path / "theirs.gguf", pre="gpt-4o")
    report = refold.convert(folder, tmp_path / "ours.gguf")
    llama_cpp.assert_same_tensors(tmp_path / "ours.gguf", theirs)
    assert not report.lossy
    assert llama_cpp.metadata(tmp_path / "ours.gguf")["general.file_type"] == (["UINT32"], 38)
    assert np.isfinite(llama_cpp.logits(tmp_path / "ours.gguf", PROMPT)[1]).all()

    refold.convert(theirs, tmp_path / "back")
    models.assert_same_bits(models.tensors(tmp_path / "back"), models.tensors(folder))

    refold.convert(folder, tmp_path / "q8.gguf", quant="q8_0")
    name = "blk.1.ffn_down_exps.weight"
    assert llama_cpp.tensors(tmp_path / "q8.gguf")[name] == llama_cpp.tensors(theirs)[name]
