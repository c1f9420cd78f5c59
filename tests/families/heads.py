"""Tiny models with any head, and the checks that hold for every head."""

import numpy as np

import refold
from refold.spellings import heads
from tests.families import tiny
from tests.layouts.gguf import home_made
from tests.support import adapters, cli, llama_cpp, models
from tests.support.models import torch, transformers

BOUND = 0.005  # llama.cpp looks GELU up in a table of F16
LABELS = {"id2label": {0: "bad", 1: "fair", 2: "good"}}


def class_of(name, ending):
    """transformers' class for a family with this head, or None if it has none."""
    family = heads.variant(tiny.FAMILIES[name], ending)
    return family and getattr(transformers, family.architecture, None)


def save(name, ending, folder, **changes):
    torch.manual_seed(0)
    model = class_of(name, ending)(tiny.config_of(name, **changes))
    tiny.randomized(model).save_pretrained(folder)
    home_made.save_bpe(folder)
    return folder


def load(folder, kind=None, **options):
    """By the class that the config names. No tensor may be missing, and none unused."""
    named = getattr(transformers, models.config_of(folder)["architectures"][0])
    model, info = (kind or named).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not any(info.values()), info
    return model.eval()


def output(model, ids=models.TOKENS[0]):
    """The logits of a model with a head, and otherwise the last hidden states."""
    with torch.no_grad():
        return model(torch.tensor([ids]))[0][0]


def embed(path, *flags, prompt=tiny.PROMPT):
    """llama.cpp's vector for a text, or one for each token, not normalised. Scores come first.

    llama-embedding prints them, and on a busy machine exits before it has printed all.
    """
    out = path.with_suffix(".debug")
    precise = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--embd-normalize", -1]
    usual = ["-c", 256, "-t", 1, "-fit", "off", "--no-warmup", "--embedding", *precise]
    saving = ["--save-logits", "--logits-output-dir", out]
    llama_cpp.run("llama-debug", "-m", path, "-p", prompt, *usual, *saving, *flags)
    [file] = out.glob("*-embeddings.bin")
    return torch.from_numpy(np.fromfile(file, np.float32))


def ids_of(folder, prompt=tiny.PROMPT):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(prompt)


def hidden_error(folder, path):
    """How far llama.cpp's vector for each token is from transformers'."""
    refold.convert(folder, path, dtype="f32", verify=True)
    expected = output(load(folder).base_model, ids_of(folder))
    return tiny.error(embed(path, "--pooling", "none"), expected.flatten())


def assert_copies_change_nothing(gguf):
    copy = gguf.with_name(f"copy-{gguf.name}")
    refold.convert(gguf, copy)
    assert copy.read_bytes() == gguf.read_bytes()
    assert cli.run("inspect", gguf, "--check", "--json").json["problems"] == []


def assert_reshards(folder, target, name):
    report = refold.convert(folder, target, max_shard_size="1MB", verify=True)
    assert (report.family, [w for w in report.warnings if "tokenizer" not in w]) == (name, [])
    assert models.config_of(target) == models.config_of(folder)
    assert torch.equal(output(load(target)), output(load(folder)))


def assert_types_are_llama_quantizes(folder, gguf):
    ours = gguf.with_name("ours.gguf")
    refold.convert(folder, ours, quant="q4_k_m", verify=True, accept="type_vocab_size")
    theirs = llama_cpp.quantize(gguf, gguf.with_name("theirs.gguf"), "q4_k_m")
    # Only their shapes differ, since llama-quantize writes a matrix of one row as a vector.
    typed = [{n: (t[0], t[2]) for n, t in llama_cpp.tensors(p).items()} for p in (ours, theirs)]
    assert [name for name in typed[0] | typed[1] if typed[0].get(name) != typed[1].get(name)] == []
    assert refold.diff(ours, theirs).verdict == "identical"
    refold.convert(theirs, gguf.with_name("decoded"), verify=True)
    return theirs


def assert_merges_like_peft(folder, model, root, task=None):
    """`model` is the one that is trained, which may have another head than `folder`."""
    before = output(model)
    # PEFT cannot tell a token classifier from the other linear layers.
    targets = adapters.LINEAR if task == "TOKEN_CLS" else "all-linear"
    tuned = adapters.train(model, root / "adapter", target_modules=targets, task_type=task)
    refold.convert(folder, root / "merged", lora=root / "adapter", dtype="f32")
    expected = output(tuned.merge_and_unload())
    assert tiny.error(expected, before) > 0.01
    merged = load(root / "merged")
    merged = merged if type(merged) is type(model) else merged.base_model
    assert tiny.error(output(merged), expected) < 1e-4
    return root / "merged"
