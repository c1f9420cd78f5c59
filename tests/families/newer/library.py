"""The newer llama.cpp that scripts/setup-all builds: its library and its converter."""

import importlib
import multiprocessing
import runpy
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import refold
from tests.support import llama_cpp, oracles

NEWER = oracles.ROOT / ".oracles" / "llama.cpp-newer"
JUDGE = NEWER / "build" / "bin" / "judge"
_OF_EITHER_WIDTH = ("indexer.proj.weight", "ffn_gate_inp.weight", "per_layer_model_proj.weight")
_WITH_EXP = ("ssm_a", "rope_freqs.weight", "resid_alpha.weight", "resid_beta.weight")


def _run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]


def logits(path, ids, flash=False):
    results = path.with_suffix(".logits")
    _run(JUDGE, "flash" if flash else "logits", path, results, *ids)
    return np.fromfile(results, np.float32).reshape(len(ids), -1)


def draft(path, ids):
    """The logits of the first MTP layer."""
    results = path.with_suffix(".logits")
    _run(JUDGE, "draft", path, results, *ids)
    return np.fromfile(results, np.float32).reshape(len(ids), -1)


def embeddings(path, ids):
    _run(JUDGE, "embed", path, results := path.with_suffix(".embeddings"), *ids)
    return np.fromfile(results, np.float32).reshape(len(ids), -1)


def tokenize(path, text):
    _run(JUDGE, "tokenize", path, results := path.with_suffix(".ids"), text)
    return np.fromfile(results, np.int32).tolist()


def tower_embeddings(model, mmproj, sample):
    """One row for each token of an image (bytes of [height, width, 3]) or a sound."""
    data, results = mmproj.with_suffix(".input"), mmproj.with_suffix(".rows")
    sample.tofile(data)
    sizes = sample.shape[1::-1] if sample.ndim > 1 else ()
    _run(oracles.file(JUDGE.with_name("towers")), model, mmproj, data, results, *sizes)
    keys = llama_cpp.metadata(mmproj)
    width = keys[f"clip.{'vision' if sizes else 'audio'}.projection_dim"][1]
    if projectors := keys.get("clip.vision.projector.spatial_offsets"):  # they lie side by side
        width *= len(projectors[1])
    return np.fromfile(results, np.float32).reshape(-1, width)


def quantize(source, path):
    _run(JUDGE, "quantize", source, path)
    return path


def assert_same_types(folder, root, **options):
    """refold's Q4_K_M of a folder has the types that this library gives it."""
    refold.convert(folder, root / "ours.gguf", quant="q4_k_m", **options)
    refold.convert(folder, root / "whole.gguf", **options)
    theirs = quantize(root / "whole.gguf", root / "theirs.gguf")
    ours, theirs = (llama_cpp.tensors(path) for path in (root / "ours.gguf", theirs))
    assert {name: t[0] for name, t in ours.items()} == {name: t[0] for name, t in theirs.items()}


def assert_same_tensors(ours, theirs):
    """It keeps a few small matrices in F32 where the pinned converter does not, and one in BF16."""
    sides = [llama_cpp.tensors(path) for path in (ours, theirs)]
    assert sides[0].keys() == sides[1].keys()
    for name in (name for name in sides[0] if sides[0][name] != sides[1][name]):
        if name.endswith(_WITH_EXP):  # refold's exp and torch's may differ in the last bit
            assert sides[0][name][:2] == sides[1][name][:2], name
            values = (np.frombuffer(side[name][2], np.float32) for side in sides)
            np.testing.assert_array_max_ulp(*values, maxulp=1 if name.endswith("ssm_a") else 4)
            continue
        assert name.endswith(_OF_EITHER_WIDTH), name
        narrow, wide = sorted(side[name] for side in sides)
        assert (narrow[0], wide[0], narrow[1]) == ("BF16", "F32", wide[1]), name
        widened = np.frombuffer(narrow[2], np.uint16).astype(np.uint32) << 16
        assert widened.tobytes() == wide[2], name


def convert(folder, path, *arguments, raw_config=False):
    """The converter has a gguf-py of its own, so it runs in a fork, which has torch already.

    `raw_config` makes it read config.json itself, as it does where a release has remote code.
    """
    words = [folder, "--outfile", path, "--outtype", "bf16", *arguments]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(_convert_here, list(map(str, words)), raw_config).result()
    return path


def _convert_here(words, raw_config):
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    sys.path[:0] = [str(NEWER), str(NEWER / "gguf-py")]
    sys.argv[1:] = words
    base = importlib.import_module("conversion.base")
    base.AutoConfig, text_model = None if raw_config else base.AutoConfig, base.TextModel
    importlib.import_module("conversion.mistral")
    for module in (base, sys.modules["conversion"]):  # only Mistral's tokenizer needs that package
        module._mistral_common_installed = True
    prepare = text_model.prepare_metadata

    def without_tokenizer(model, vocab_only):  # each class expects that of its release
        model.set_vocab = lambda: None
        prepare(model, vocab_only)

    text_model.prepare_metadata = without_tokenizer
    runpy.run_path(str(NEWER / "convert_hf_to_gguf.py"), run_name="__main__")
