import logging
import runpy
import shutil
import sys
from unittest import mock

import pytest

import refold
from tests.families import tiny as conformance
from tests.support import adapters, cli, llama_cpp, models, oracles, web
from tests.support.adapters import LINEAR, assert_same_logits, loaded, train
from tests.support.models import torch, transformers

PROMPT = "The capital of France is"


def by_script(adapter, base, path):
    llama_cpp.script("convert_hf_to_gguf")
    script = oracles.file(oracles.LLAMA_CPP_SCRIPTS / "convert_lora_to_gguf.py")
    arguments = ["convert", adapter, "--base", base, "--outfile", path, "--outtype", "f32"]
    with (
        mock.patch.object(sys, "argv", list(map(str, arguments))),
        mock.patch.object(logging, "basicConfig"),
        mock.patch.dict("os.environ", NO_LOCAL_GGUF="1"),
    ):
        runpy.run_path(str(script), run_name="__main__")
    return path


def assert_same_as_the_script(adapter, base, folder):
    refold.convert(adapter, folder / "ours.gguf", base=base, verify=True)
    by_script(adapter, base, folder / "theirs.gguf")
    llama_cpp.assert_same_tensors(folder / "ours.gguf", folder / "theirs.gguf")
    ours, theirs = (llama_cpp.metadata(folder / f"{name}.gguf") for name in ("ours", "theirs"))
    assert len(ours) == 4
    assert ours == {key: theirs[key] for key in ours}


@pytest.fixture(scope="module")
def tuned_smollm(smollm, tmp_path_factory):
    """An adapter, and the text that PEFT generates with it and without."""
    folder = tmp_path_factory.mktemp("smollm") / "peft"
    tuned = train(smollm, folder, lora_alpha=3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)

    def generated():
        ids = tokenizer(PROMPT, return_tensors="pt")
        return tokenizer.decode(tuned.generate(**ids, max_new_tokens=8, do_sample=False)[0])

    with tuned.disable_adapter():
        stock = generated()
    return folder, generated(), stock


def test_llama_cpp_runs_our_adapter_for_smollm(smollm, tuned_smollm, tmp_path):
    adapter, expected, stock = tuned_smollm
    assert_same_as_the_script(adapter, smollm, tmp_path)
    refold.convert(smollm, tmp_path / "model.gguf", dtype="f16")
    flags = ["-p", PROMPT, "-n", 8, "--temp", 0, "-no-cnv", "-t", 1, "-c", 64, "--no-warmup"]
    files = ["-m", tmp_path / "model.gguf", "--lora", tmp_path / "ours.gguf"]
    assert llama_cpp.complete(*files, *flags).stdout.strip() == expected.strip()
    assert expected != stock
    (tmp_path / "model.gguf").unlink()


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"target_modules": [*LINEAR, "embed_tokens", "lm_head"]}),
        ("qwen3", {}),
        ("gemma2", {}),
        ("cohere", {}),
        ("phi3", {"target_modules": "all-linear"}),
    ],
)
def test_families_match_the_script_and_read_back(tiny, tmp_path, family, config):
    base = tiny(family, dtype="float32")
    saved = {"save_embedding_layers": family == "llama"}
    tuned = train(base, tmp_path / "peft", save=saved, **config)
    assert_same_as_the_script(tmp_path / "peft", base, tmp_path)
    refold.convert(tmp_path / "theirs.gguf", tmp_path / "back", base=base)
    assert_same_logits(loaded(base, tmp_path / "back"), tuned, base)
    refold.convert(base, tmp_path / "merged", lora=tmp_path / "theirs.gguf")
    assert_same_logits(tmp_path / "merged", tuned)


def test_experts_match_the_script(tiny, tmp_path):
    base = tiny("mixtral", dtype="float32")
    tuned = train(base, tmp_path / "fused", target_modules=["q_proj", "w1", "w2", "w3", "gate"])
    refold.convert(tmp_path / "fused", tmp_path / "peft", base=base, experts="split")
    refold.convert(tmp_path / "peft", tmp_path / "ours.gguf", base=base, verify=True)
    refold.convert(base, tmp_path / "merged", lora=tmp_path / "ours.gguf")
    assert_same_logits(tmp_path / "merged", tuned, base)
    train(
        base, tmp_path / "even", target_modules=[], target_parameters=["gate_up_proj", "down_proj"]
    )
    refold.convert(tmp_path / "even", tmp_path / "split", base=base, experts="split")
    (tmp_path / "ours.gguf").unlink()
    assert_same_as_the_script(tmp_path / "split", base, tmp_path)


def test_scales_that_one_alpha_cannot_state_are_folded(tiny, tmp_path):
    base = tiny("llama", dtype="float32")
    config = {"use_rslora": True, "rank_pattern": {"k_proj": 9}, "alpha_pattern": {"o_proj": 1}}
    tuned = train(base, tmp_path / "peft", **config)
    refold.convert(tmp_path / "peft", tmp_path / "a.gguf", base=base, verify=True)
    gguf = oracles.module("gguf").GGUFReader(tmp_path / "a.gguf")
    alpha = gguf.fields["adapter.lora.alpha"].contents()
    stored = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.tensors}
    attention = tuned.base_model.model.model.layers[1].self_attn
    for name, module in (("v", attention.v_proj), ("output", attention.o_proj)):
        a, b = (stored[f"blk.1.attn_{name}.weight.lora_{factor}"] for factor in "ab")
        torch.testing.assert_close(alpha / len(a) * b @ a, module.get_delta_weight("default"))
    refold.convert(base, tmp_path / "merged", lora=tmp_path / "a.gguf")
    assert_same_logits(tmp_path / "merged", tuned)


def test_without_a_base_it_can_be_inspected_and_cast_but_not_renamed(tiny, tmp_path):
    base = tiny("llama", dtype="float32")
    train(base, tmp_path / "peft")
    path = by_script(tmp_path / "peft", base, tmp_path / "a.gguf")
    summary = cli.run("inspect", path, "--json").json
    assert (summary["layout"], summary["kind"], len(summary["tensors"])) == ("gguf", "adapter", 28)
    refold.convert(path, tmp_path / "half.gguf", quant="f16", verify=True)
    assert {kind for kind, *_ in llama_cpp.tensors(tmp_path / "half.gguf").values()} == {"F16"}
    for source, name in ((path, "out"), (tmp_path / "peft", "out.gguf")):
        with pytest.raises(refold.RefoldError, match="--base"):
            refold.convert(source, tmp_path / name)
    with pytest.raises(refold.RefoldError, match="--base"):
        refold.diff(path, tmp_path / "peft")
    assert refold.diff(path, tmp_path / "peft", base=base).verdict == "identical"
    with pytest.raises(refold.RefoldError, match=r"architecture 'llama'.* qwen2"):
        refold.convert(tiny("qwen2", dtype="float32"), tmp_path / "merged", lora=path)


def test_a_nemo_adapter_merges_into_a_quantized_gguf_in_one_pass(tiny, tmp_path):
    base = tiny("llama", hidden_size=256, intermediate_size=512, num_attention_heads=8)
    lora = adapters.Lora(models.config_of(base))
    archive = adapters.pack(tmp_path / "tuned.nemo", lora.members(2, 2))
    result = cli.run(
        "convert", base, tmp_path / "out.gguf", "--lora", archive, "--quant", "q4_k_m", "--verify"
    )
    assert result.status == 0, result.stderr
    refold.convert(base, tmp_path / "merged", lora=archive, dtype="f32")
    expected = adapters.plus(base, lora.changes()).state_dict()
    torch.testing.assert_close(
        models.load(tmp_path / "merged").state_dict(), expected, rtol=2**-8, atol=1e-6
    )
    refold.convert(tmp_path / "merged", tmp_path / "steps.gguf", quant="q4_k_m")
    llama_cpp.assert_same_tensors(tmp_path / "out.gguf", tmp_path / "steps.gguf")
    assert "Q4_K" in {kind for kind, *_ in llama_cpp.tensors(tmp_path / "out.gguf").values()}


def test_merging_into_a_quantized_base_requantizes_nothing(tiny, tmp_path):
    base = tiny("llama")
    train(base, tmp_path / "peft", target_modules=["q_proj"])
    refold.convert(base, tmp_path / "q8.gguf", quant="q8_0")
    refold.convert(tmp_path / "q8.gguf", tmp_path / "out.gguf", lora=tmp_path / "peft", verify=True)
    before, after = (llama_cpp.tensors(tmp_path / f"{name}.gguf") for name in ("q8", "out"))
    changed = {name: after[name][0] for name in before if after[name] != before[name]}
    assert changed == {"blk.0.attn_q.weight": "BF16", "blk.1.attn_q.weight": "BF16"}


@pytest.mark.parametrize("through_gguf", [False, True])
def test_a_merge_that_adds_tokens_runs_in_llama_cpp(tmp_path, through_gguf):
    base = conformance.save("qwen3", tmp_path / "base")
    tokenizer, model = models.transformers.AutoTokenizer.from_pretrained(base), models.load(base)
    tokenizer.add_tokens([f"<new{n}>" for n in range(616 - len(tokenizer))])
    model.resize_token_embeddings(616, mean_resizing=False)
    tuned = adapters.train(model, tmp_path / "peft", modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained(tmp_path / "peft")
    if through_gguf:
        refold.convert(base, base := tmp_path / "base.gguf")
    refold.convert(base, tmp_path / "merged.gguf", lora=tmp_path / "peft", dtype="f32")
    text = f"the quick{tokenizer.convert_ids_to_tokens(615)} fox"
    ids, actual = llama_cpp.logits(tmp_path / "merged.gguf", text)
    assert 615 in ids
    assert conformance.error(actual, models.logits(tuned, [ids])[0]) < 0.005


@pytest.mark.parametrize("form", ["floats", "remote", "q4_0", "q2_k"])
def test_a_saved_embedding_is_left_out_only_if_it_is_the_bases(tiny, tmp_path, form):
    base = tiny("llama", dtype="float32", hidden_size=256, num_attention_heads=4)
    options = {"save": {"save_embedding_layers": True}}
    for name, moved in (("frozen", 0), ("restarted", 1)):
        model = models.load(base)
        head = model.lm_head.weight.data
        if form.startswith("q"):  # rounding hides less than another row's values
            head[-1] = head[-1 - moved]
        else:
            head[-1] += 0.1 * moved
        train(model, tmp_path / name, target_modules=["embed_tokens", "lm_head"], **options)
    if form.startswith("q"):
        refold.convert(base, base := tmp_path / "base.gguf", quant=form)
    with web.serve(base, lists=True) as server:
        given = server.url if form == "remote" else base
        assert not refold.convert(tmp_path / "frozen", tmp_path / "a.gguf", base=given).warnings
        with pytest.raises(refold.RefoldError, match="--accept saved_embeddings"):
            refold.convert(tmp_path / "restarted", tmp_path / "b.gguf", base=given)


def test_a_saved_embedding_that_cannot_be_compared_is_a_caveat(tiny, tmp_path):
    base, save = tiny("llama"), {"save_embedding_layers": True}
    train(base, tmp_path / "peft", target_modules=["embed_tokens"], save=save)
    (tmp_path / "config").mkdir()
    shutil.copy(base / "config.json", tmp_path / "config")
    report = refold.convert(tmp_path / "peft", tmp_path / "a.gguf", base=tmp_path / "config")
    assert report.caveats == ["saved_embeddings"]
