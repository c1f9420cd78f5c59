"""`--average`, judged by torch's own mean of the models that transformers saved."""

import errno
import json
import os
import shutil

import pytest

import refold
from refold.write import plan
from tests.families import tiny
from tests.layouts.gguf import home_made
from tests.pipeline.test_base_parts import with_third_layer_as_mtp
from tests.support import adapters, cli, llama_cpp, models
from tests.support.files import contents
from tests.support.models import torch
from tests.write.test_resume import failing_after

HEAD, DOWN = "lm_head.weight", "model.layers.1.mlp.down_proj.weight"
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "vocab_size": 600}


def save_step(folder, seed, family="llama", **options):
    models.save_tiny(folder, family, seed=seed, **SIZES | options)
    home_made.save_bpe(folder)
    return folder


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    return [save_step(root / f"step-{seed}", seed) for seed in range(3)]


def mean(folders, weights=None, dtype=torch.bfloat16):
    weights = weights or [1] * len(folders)
    terms = list(zip(map(models.tensors, folders), weights, strict=True))
    sums = {name: sum(held[name].float() * w for held, w in terms) for name in terms[0][0]}
    divisor = torch.tensor(float(sum(weights)))
    return {name: (total / divisor.expand_as(total)).to(dtype) for name, total in sums.items()}


def changed(source, folder, tensors=dict, **config):
    shutil.copytree(source, folder)
    return models.save(folder, tensors(models.tensors(source)), models.config_of(source) | config)


@pytest.mark.parametrize("weights", [[1], [0.5, 2], [1, -1], [1, 2, 3, 4, 5, 0.1]], ids=str)
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("f32", torch.float32)])
def test_it_is_torchs_mean_bit_for_bit(steps, tmp_path, weights, name, dtype):
    folders = [steps[number % 3] for number in range(len(weights) + 1)]
    flags = [f"--average={f}:{w}" for f, w in zip(folders[1:], weights, strict=True)]
    done = cli.run(
        "convert", steps[0], tmp_path / "out", *flags, "--dtype", name, "--verify", "--json"
    )
    assert (done.json["verified"], done.json["edited"]) == ("close", ["--average"])
    models.assert_same_bits(models.tensors(tmp_path / "out"), mean(folders, [1, *weights], dtype))


FORMS = {
    "gguf": {"to": "gguf"},
    "megatron": {"to": "megatron", "tp": 2, "pp": 2},
    "torch_dist": {"to": "megatron", "container": "torch_dist"},
    "meta": {"to": "meta", "tp": 2},
    "mlx": {"to": "mlx"},
    "f32": {"dtype": "f32", "container": "torch"},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("place", [0, 1])
def test_any_of_them_may_be_in_another_layout(steps, tmp_path, form, place):
    refold.convert(steps[place], tmp_path / form, **FORMS[form])
    given = [*steps[:place], tmp_path / form, *steps[place + 1 :]]
    refold.convert(given[0], tmp_path / "out", average=given[1:], dtype="bf16", verify=True)
    models.assert_same_bits(models.tensors(tmp_path / "out"), mean(steps))


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe"])
def test_shifted_norms_and_stacked_experts_are_paired_by_role(tmp_path, family):
    a, b = (save_step(tmp_path / str(seed), seed, family) for seed in range(2))
    refold.convert(b, tmp_path / "b.gguf")
    refold.convert(a, tmp_path / "out", average=tmp_path / "b.gguf")
    torch.testing.assert_close(models.tensors(tmp_path / "out"), mean([a, b]), rtol=2**-7, atol=0)


def test_a_quantizer_gets_the_unrounded_mean(steps, tmp_path):
    exact = changed(steps[0], tmp_path / "exact", lambda _: mean(steps, dtype=torch.float32))
    theirs = llama_cpp.convert(exact, tmp_path / "theirs.gguf", "q8_0", pre="llama-bpe")
    refold.convert(steps[0], tmp_path / "ours.gguf", average=steps[1:], quant="q8_0", verify=True)
    llama_cpp.assert_same_tensors(tmp_path / "ours.gguf", theirs)


@pytest.mark.parametrize("quant", ["bf16", "q8_0"])
def test_llama_cpp_runs_the_mean_of_ggufs(steps, tmp_path, quant):
    files = [tmp_path / f"{number}.gguf" for number in range(2)]
    for step, file in zip(steps, files, strict=False):
        refold.convert(step, file, quant=quant)
    refold.convert(files[0], tmp_path / "out.gguf", average=files[1], verify=True)
    ids, logits = llama_cpp.logits(tmp_path / "out.gguf", tiny.PROMPT)
    expected = changed(steps[0], tmp_path / "expected", lambda _: mean(steps[:2]))
    assert tiny.error(logits, models.logits(expected, [ids])[0]) < 0.05


def test_an_adapter_is_merged_into_the_mean(steps, tmp_path):
    expected = changed(steps[0], tmp_path / "mean", lambda _: mean(steps, dtype=torch.float32))
    tuned = adapters.train(models.load(expected), tmp_path / "lora", target_modules=["q_proj"])
    options = {"average": steps[1:], "lora": tmp_path / "lora", "dtype": "f32"}
    refold.convert(steps[0], tmp_path / "out", **options)
    adapters.assert_same_logits(models.logits(tmp_path / "out"), models.logits(tuned))


def test_the_flags_that_read_the_source_read_them_all(steps, tmp_path):
    files = [tmp_path / f"{number}.pt" for number in range(2)]
    for number, file in enumerate(files):
        states = {"model": models.tensors(steps[2]), "ema": models.tensors(steps[number])}
        torch.save(states, file)
    refold.convert(files[0], tmp_path / "out", average=files[1], entry="ema", base=steps[0])
    models.assert_same_bits(models.tensors(tmp_path / "out"), mean(steps[:2]))

    refold.convert(steps[0], tmp_path / "meta", to="meta")
    refold.convert(tmp_path / "meta", tmp_path / "mixed", average=steps[1], from_="meta")
    models.assert_same_bits(models.tensors(tmp_path / "mixed"), mean(steps[:2]))


def test_an_unknown_architecture_is_paired_by_name(steps, tmp_path):
    own = [changed(step, tmp_path / step.name, model_type="acme") for step in steps]
    refold.convert(own[0], tmp_path / "out", average=own[1:], verify=True)
    models.assert_same_bits(models.tensors(tmp_path / "out"), mean(steps))
    other = changed(own[1], tmp_path / "other", rms_norm_eps=0.1)
    with pytest.raises(refold.RefoldError, match="--accept rms_norm_eps"):
        refold.convert(own[0], tmp_path / "refused", average=other)
    with pytest.raises(
        refold.RefoldError, match="has the model_type 'llama', and the source 'acme'"
    ):
        refold.convert(own[0], tmp_path / "refused", average=steps[1])


def test_towers_are_averaged_too(tmp_path):
    a = tiny.listed("WRAPPED")["llava-clip"].save(tmp_path / "a")
    b = changed(a, tmp_path / "b", lambda held: {n: t.flip(0) for n, t in held.items()})
    refold.convert(a, tmp_path / "out", average=b, verify=True)
    models.assert_same_bits(models.tensors(tmp_path / "out"), mean([a, b]))
    refold.convert(b, tmp_path / "text", text_only=True)
    with pytest.raises(refold.RefoldError, match=r"it lacks .*--text-only"):
        refold.convert(a, tmp_path / "refused", average=tmp_path / "text")
    refold.convert(a, tmp_path / "alone", average=tmp_path / "text", text_only=True)
    assert torch.equal(
        models.tensors(tmp_path / "alone")[HEAD], mean([a, b])[f"language_model.{HEAD}"]
    )


def test_a_tied_model_meets_an_untied_one(steps, tmp_path):
    tied = save_step(tmp_path / "tied", 5, tie_word_embeddings=True)
    refold.convert(tied, tmp_path / "out", average=steps[1], dtype="f32", verify=True)
    heads = [models.load(folder).lm_head.weight for folder in (tied, steps[1], tmp_path / "out")]
    assert torch.equal(heads[2], (heads[0] + heads[1]) / 2)


def test_vocabularies_are_brought_to_one_size(steps, tmp_path):
    refold.convert(steps[1], tmp_path / "padded", set={"vocab_size": 640})
    with pytest.raises(refold.RefoldError, match=r"\[640, 256\].*--set vocab_size=N"):
        refold.convert(steps[0], tmp_path / "out", average=tmp_path / "padded")
    refold.convert(steps[0], tmp_path / "out", average=tmp_path / "padded", set="vocab_size=600")
    models.assert_same_bits(models.tensors(tmp_path / "out"), mean(steps[:2]))


def with_nan(tensors):
    tensors[DOWN][3, 5] = torch.nan
    return tensors


def another_tokenizer(source, folder):
    definition = json.loads((changed(source, folder) / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder


def an_adapter(source, folder):
    adapters.train(models.load(source), folder, target_modules=["q_proj"])
    return folder


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda _, f: save_step(f, 1, intermediate_size=256), r"weight of layer 0 is \[256, 256\]"),
        (lambda _, f: save_step(f, 1, num_hidden_layers=3), "also has .* of layer 2"),
        (lambda _, f: save_step(f, 1, num_attention_heads=4, num_key_value_heads=1), "head_dim"),
        (lambda s, f: changed(s, f, rms_norm_eps=0.1), "--accept rms_norm_eps"),
        (another_tokenizer, "--accept tokenizer"),
        (lambda s, f: changed(s, f, with_nan), "other: the down weight of layer 1 holds a NaN"),
        (lambda s, f: changed(s, f, lambda t: t | {"value.weight": t[DOWN]}), "also has value"),
        (an_adapter, "is an adapter"),
        (lambda s, _: f"{s}:-1", "add up to 0"),
    ],
)
def test_another_model_is_refused(steps, tmp_path, make, cause):
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(steps[0], tmp_path / "out", average=make(steps[1], tmp_path / "other"))
    assert not (tmp_path / "out").exists()


def test_a_mean_that_f16_cannot_hold_is_refused(steps, tmp_path):
    large = changed(steps[1], tmp_path / "large", lambda t: t | {DOWN: t[DOWN] * 1e7})
    with pytest.raises(refold.RefoldError, match="--accept overflow"):
        refold.convert(steps[0], tmp_path / "out", average=large, dtype="f16")


def test_whole_numbers_must_agree(steps, tmp_path):
    a, b = (
        changed(steps[n], tmp_path / str(n), lambda t, n=n: t | {"order": torch.tensor([n, 1 - n])})
        for n in range(2)
    )
    with pytest.raises(refold.RefoldError, match="--accept indices"):
        refold.convert(a, tmp_path / "out", average=b)


def test_none_of_the_models_can_be_replaced_by_the_result(steps, tmp_path):
    other = changed(steps[1], tmp_path / "other")
    before = contents(other)
    with pytest.raises(refold.RefoldError, match="source"):
        refold.convert(steps[0], other, average=f"{other}:2", force=True)
    assert contents(other) == before


@pytest.mark.parametrize("is_changed", [False, True])
def test_it_resumes_unless_one_of_them_has_changed(steps, tmp_path, monkeypatch, is_changed):
    monkeypatch.setattr(plan, "TILE_BYTES", 2**14)
    other, out = changed(steps[1], tmp_path / "other"), tmp_path / "out"
    with pytest.MonkeyPatch.context() as patch:
        failing_after(patch, 100, OSError(errno.ENOSPC, "No space left on device"))
        with pytest.raises(refold.RefoldError, match="No space"):
            refold.convert(steps[0], out, average=other)
    if is_changed:  # behind the same date
        file, status = other / "model.safetensors", (other / "model.safetensors").stat()
        file.write_bytes((steps[2] / file.name).read_bytes())
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    report = refold.convert(steps[0], out, average=other, verify=True)
    assert any("Carried on" in note for note in report.notes) != is_changed
    models.assert_same_bits(models.tensors(out), mean([steps[0], other]))


def test_a_dry_run_plans_the_same_files(steps, tmp_path):
    planned = refold.convert(steps[0], tmp_path / "out", average=steps[1:], dry_run=True)
    assert planned.files == refold.convert(steps[0], tmp_path / "out", average=steps[1:]).files


def test_the_card_names_the_other_models(steps, tmp_path):
    source = changed(steps[0], tmp_path / "source")
    (source / "README.md").write_text("---\nlicense: mit\n---\nIt scores 71 on MMLU.\n")
    refold.convert(source, tmp_path / "out", average=steps[1:])
    card = (tmp_path / "out/README.md").read_text()
    assert "averaged with step-1, step-2" in card.replace("`", "")
    assert "MMLU" not in card


@pytest.mark.parametrize("name", ["glm4_moe", "llama"])
def test_an_mtp_layer_that_one_lacks_stays_the_sources(tmp_path, name):
    a = with_third_layer_as_mtp(name, tmp_path / "a")
    drafting = {n: t for n, t in models.tensors(a).items() if ".layers.2." in n}
    b = changed(a, tmp_path / "b", lambda held: {n: t * 2 for n, t in held.items()})
    refold.convert(a, tmp_path / "both", average=b)
    models.assert_same_bits(models.tensors(tmp_path / "both"), mean([a, b]))
    refold.convert(b, tmp_path / "without", set={"num_nextn_predict_layers": 0})
    report = refold.convert(a, tmp_path / "out", average=tmp_path / "without")
    assert any("Not averaged" in warning for warning in report.warnings)
    models.assert_same_bits(models.tensors(tmp_path / "out"), mean([a, b]) | drafting)


@pytest.mark.parametrize("options", [{"quant": "fp8"}, {"to": "mlx", "quant": "q8"}], ids=str)
def test_a_quantized_source_is_decoded(steps, tmp_path, options):
    refold.convert(steps[0], tmp_path / "small", **options)
    refold.convert(tmp_path / "small", tmp_path / "out", average=steps[1], verify=True)
    expected = changed(steps[0], tmp_path / "expected", lambda _: mean(steps[:2]))
    assert tiny.error(models.logits(tmp_path / "out"), models.logits(expected)) < 0.1
