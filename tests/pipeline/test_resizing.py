"""`--set vocab_size` and `--set type_vocab_size`, judged by transformers and llama.cpp."""

import json

import pytest

import refold
from refold.spellings.heads import SEQUENCE
from tests.families import heads, tiny
from tests.layouts.gguf import home_made
from tests.support import adapters, llama_cpp, models
from tests.support.models import torch, transformers

ROWS, MORE, FEWER = tiny.SIZES["vocab_size"], 640, 576
EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Tied; a bias on the head; a copy of that bias; experts by token; a transposed checkpoint.
USUAL = ("llama", "gemma2", "phi", "bert", "deepseek_v4", "gpt2")
EVERY = [pytest.param(n, marks=() if n in USUAL else pytest.mark.slow) for n in tiny.FAMILIES]


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(models.config_of(folder) | changes))
    return folder


@pytest.fixture
def llama(tmp_path):
    return tiny.save("llama", tmp_path / "llama")


@pytest.mark.parametrize("name", EVERY)
def test_the_tokens_that_stay_keep_their_logits(tmp_path, name):
    source = tiny.save(name, tmp_path / "source")
    if name.startswith("qwen4_exp"):
        with pytest.raises(refold.RefoldError, match="works out ngram_multipliers"):
            refold.convert(source, tmp_path / "out", set={"vocab_size": MORE})
        return
    expected = models.logits(tiny.load(name, source))
    for size in (MORE, FEWER):
        out = tmp_path / str(size)
        sizes = {"vocab_size": size}
        if name.startswith("inkling2") and size == FEWER:
            with pytest.raises(refold.RefoldError, match="unpadded_vocab_size tokens"):
                refold.convert(source, out, set=sizes)
            sizes["unpadded_vocab_size"] = size
        report = refold.convert(source, out, set=sizes, verify=True)
        assert (report.verified, sorted(report.edited)) == ("close", sorted(sizes))
        actual = models.logits(tiny.load(name, out))
        hides_padding = name.startswith("inkling2") and size == MORE
        assert actual.shape[-1] == (592 if hides_padding else size)
        torch.testing.assert_close(actual[..., :ROWS], expected[..., :size])
        assert actual.argmax(-1).max() < ROWS


def test_new_rows_are_those_of_transformers(llama, tmp_path):
    refold.convert(llama, tmp_path / "out", set={"vocab_size": MORE})
    model = models.load(llama)
    model.resize_token_embeddings(MORE)
    for name in (EMBED, HEAD):
        ours = models.tensors(tmp_path / "out")[name].float()
        torch.testing.assert_close(ours, model.state_dict()[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", ["hf", "gguf", "megatron"])
def test_no_token_of_the_tokenizer_is_cut(llama, tmp_path, layout):
    tokens = len(transformers.AutoTokenizer.from_pretrained(llama))
    refold.convert(llama, source := tmp_path / "source", to=layout)
    with pytest.raises(refold.RefoldError, match=f"needs {tokens} rows(.|\n)*--accept vocab_size"):
        refold.convert(source, tmp_path / "out", set={"vocab_size": tokens - 1})
    refold.convert(source, tmp_path / "out", set={"vocab_size": tokens})
    assert torch.equal(models.tensors(tmp_path / "out")[HEAD], models.tensors(llama)[HEAD][:tokens])


def test_no_token_of_the_config_is_cut(llama, tmp_path):
    edit_config(llama, pad_token_id=FEWER)
    with pytest.raises(refold.RefoldError, match="the token of pad_token_id"):
        refold.convert(llama, tmp_path / "out", set={"vocab_size": FEWER})


@pytest.mark.parametrize("size", [ROWS, FEWER, MORE])
@pytest.mark.parametrize("own_code", [False, True])
def test_a_wrong_config_is_corrected(llama, tmp_path, size, own_code):
    head = models.tensors(llama)[HEAD]
    code = {"auto_map": {"AutoModelForCausalLM": "own.LlamaForCausalLM"}} if own_code else {}
    edit_config(llama, vocab_size=FEWER, **code)
    refold.convert(llama, tmp_path / "out", set={"vocab_size": size})
    written = models.load(tmp_path / "out").lm_head.weight
    assert len(written) == size
    assert torch.equal(written[:ROWS], head[:size].float())


def test_a_megatron_run_keeps_its_own_padding(llama, tmp_path):
    refold.convert(llama, tmp_path / "run", to="megatron", tp=2)
    refold.convert(tmp_path / "run", tmp_path / "out", set={"vocab_size": MORE})
    head = models.load(tmp_path / "out").lm_head.weight
    assert len(head) == MORE
    assert not head[ROWS:].any()


@pytest.mark.parametrize("size", [MORE, FEWER])
def test_a_quantized_gguf_keeps_its_types_and_its_logits(llama, tmp_path, size):
    source, out = tmp_path / "source.gguf", tmp_path / "out.gguf"
    refold.convert(llama, source, quant="q4_k_m")
    refold.convert(source, out, set={"vocab_size": size}, verify=True)
    types = [{n: t[0] for n, t in llama_cpp.tensors(file).items()} for file in (source, out)]
    assert types[0] == types[1]
    (ids, expected), (same_ids, actual) = (llama_cpp.logits(f, tiny.PROMPT) for f in (source, out))
    assert (ids, actual.shape[1]) == (same_ids, size)
    assert tiny.error(actual[:, :ROWS], torch.as_tensor(expected[:, :size])) < 1e-5


@pytest.mark.parametrize("through_gguf", [False, True])
def test_llama_cpp_scores_single_texts_with_one_token_type(tmp_path, through_gguf):
    source = folder = heads.save("bert", SEQUENCE, tmp_path / "hf", **heads.LABELS)
    if through_gguf:
        refold.convert(folder, source := tmp_path / "typed.gguf", accept="type_vocab_size")
    gguf = tmp_path / "model.gguf"
    report = refold.convert(source, gguf, dtype="f32", set="type_vocab_size=1", verify=True)
    assert (report.accepted, report.edited) == ([], ["type_vocab_size"])
    expected = heads.output(heads.load(folder), heads.ids_of(folder))
    torch.testing.assert_close(heads.embed(gguf)[:3], expected, atol=heads.BOUND, rtol=0)


def test_it_follows_a_merge_that_added_tokens(llama, tmp_path):
    model = models.load(llama)
    model.resize_token_embeddings(ROWS + 3, mean_resizing=False)
    saved = ["embed_tokens", "lm_head"]
    adapters.train(model, tmp_path / "lora", target_modules=["q_proj"], modules_to_save=saved)
    options = {"lora": tmp_path / "lora", "dtype": "f32", "accept": "tokenizer"}
    refold.convert(llama, tmp_path / "merged", **options)
    refold.convert(llama, tmp_path / "out", set={"vocab_size": MORE}, **options)
    actual = models.logits(tmp_path / "out")
    assert actual.shape[-1] == MORE
    torch.testing.assert_close(actual[..., : ROWS + 3], models.logits(tmp_path / "merged"))


def test_an_unknown_architecture_goes_by_its_names(tmp_path):
    sizes = {"hidden_size": 32, "ffn_dim": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.XGLMConfig(vocab_size=ROWS, tie_word_embeddings=False, **sizes)
    transformers.XGLMForCausalLM(config).save_pretrained(source := tmp_path / "source")
    home_made.save_bpe(source)
    assert refold.convert(source, tmp_path / "out", set={"vocab_size": MORE}).family is None
    torch.testing.assert_close(models.logits(tmp_path / "out")[..., :ROWS], models.logits(source))

    models.save(source, models.tensors(source) | {"prior.scores": torch.zeros(4, ROWS)})
    with pytest.raises(refold.RefoldError, match="cannot tell how to resize prior"):
        refold.convert(source, tmp_path / "other", set={"vocab_size": MORE})


def test_open_gives_the_tensors_that_its_config_states(llama):
    weights = refold.open(llama, set={"vocab_size": MORE})
    assert weights.config["vocab_size"] == len(weights[EMBED]) == len(weights[HEAD]) == MORE
