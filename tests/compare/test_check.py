"""`inspect --check`."""

import json

import numpy as np
import pytest

import refold
from refold.pipeline.completeness import lost_parts
from refold.tensors.codec import F32
from refold.tensors.leaves import Zeros
from refold.tensors.notes import Notes
from tests.compare.faults import load, name, random_llama, save
from tests.support import cli, oracles

FILES = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
NORM = "model.norm.weight"


class Download:
    """A sharded model, to be damaged before it is written."""

    def __init__(self):
        tensors, self.config = random_llama(num_hidden_layers=2, attention_bias=True)
        self.first = {key: value for key, value in tensors.items() if "layers.1." not in key}
        self.second = {key: value for key, value in tensors.items() if "layers.1." in key}
        self.index = dict.fromkeys(self.first, FILES[0]) | dict.fromkeys(self.second, FILES[1])

    def write(self, folder):
        for file, tensors in zip(FILES, (self.first, self.second), strict=True):
            save(folder, tensors, self.config, file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": self.index}))
        return folder


def problems(folder):
    result = cli.run("inspect", folder, "--check", "--json")
    assert result.status == bool(result.json["problems"])
    return " ".join(result.json["problems"])


def test_a_sound_checkpoint_passes_even_with_a_zero_bias(tmp_path):
    download = Download()
    download.second[name(1, "q", "bias")][:] = 0
    result = cli.run("inspect", download.write(tmp_path), "--check")
    assert result.status == 0 and "No problem found" in result.stdout
    assert name(1, "q", "bias") in result.stderr


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda d: d.second.update({NORM: d.first[NORM]}), f"more than once: {NORM}"),
        (lambda d: d.second.update(stray=np.ones(3)), "not in the index: stray"),
        (lambda d: d.first.pop(NORM), f"lists {NORM}"),
        (lambda d: (d.first.pop(NORM), d.index.pop(NORM)), f"lacks {NORM}"),
        (lambda d: d.index.update(dict.fromkeys(d.second, "gone.safetensors")), "gone.safetensors"),
        (lambda d: [d.index.pop(key) for key in d.second], f"does not list: {FILES[1]}"),
        (lambda d: d.config.update(num_hidden_layers=1), "holds model.layers.1."),
        (lambda d: d.config.update(vocab_size=301), "config implies [301, 256]"),
        (lambda d: d.second[name(1, "up")].fill(-0.0), f"All zero: {name(1, 'up')}"),
        (lambda d: d.first[NORM].put([3, 9], [np.nan, np.inf]), f"{NORM} (2)"),
    ],
)
def test_each_kind_of_damage(tmp_path, damage, words):
    damage(download := Download())
    assert words in problems(download.write(tmp_path))


def test_a_truncated_shard(tmp_path):
    shard = Download().write(tmp_path) / FILES[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    assert f"{FILES[1]}: truncated" in problems(tmp_path)


def test_an_empty_tensor(tmp_path):
    tensors = {"steps": np.array(0), "w": np.ones((2, 3)), "part": np.ones((0,), np.float32)}
    assert problems(save(tmp_path, tensors)) == "Empty: part."


def test_one_zero_expert_in_a_fused_tensor(tiny, tmp_path):
    refold.convert(tiny("mixtral"), tmp_path / "fused", experts="fused")
    tensors, config = load(tmp_path / "fused")
    tensors["model.layers.1.mlp.experts.down_proj"][10] = 0
    assert "experts.10.w2" in problems(save(tmp_path / "bad", tensors, config))


def test_no_checkpoint_at_all_is_an_error(tmp_path):
    assert cli.run("inspect", tmp_path, "--check").status == 2


def test_ranks_that_disagree(tmp_path):
    for seed in (0, 1):
        source = save(tmp_path / f"hf{seed}", *random_llama(seed=seed, num_hidden_layers=1))
        refold.convert(source, tmp_path / f"meta{seed}", to="meta", tp=2)
    assert problems(tmp_path / "meta0") == ""
    (tmp_path / "meta1/consolidated.01.pth").replace(tmp_path / "meta0/consolidated.01.pth")
    assert "ranks that should hold the same values" in problems(tmp_path / "meta0")


def test_a_checksum_that_the_format_stores(tmp_path):
    source = save(tmp_path / "hf", *random_llama(num_hidden_layers=1))
    refold.convert(source, tmp_path / "mlc", to="mlc", quant="q0f16")
    assert problems(tmp_path / "mlc") == ""
    shard = tmp_path / "mlc/params_shard_0.bin"
    first, *rest = shard.read_bytes()
    shard.write_bytes(bytes([first ^ 1, *rest]))
    assert shard.name in problems(tmp_path / "mlc")


def test_one_run_lists_every_problem(tmp_path):
    tensors, config = random_llama(num_hidden_layers=4)
    tensors[name(3, "up")][7, 7] = np.nan
    tensors[name(3, "gate")][:] = 0
    files = [f"model-0000{n}-of-00004.safetensors" for n in (1, 2, 3, 4)]
    index = {key: files[int(key.split(".")[2]) if "layers" in key else 3] for key in tensors}
    del tensors[name(2, "q")]
    for file in files[1:]:
        save(tmp_path, {k: v for k, v in tensors.items() if index[k] == file}, config, file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (tmp_path / files[1]).write_bytes((tmp_path / files[1]).read_bytes()[:-9])
    found = problems(tmp_path)
    assert f"Missing shards: {files[0]}" in found and f"{files[1]}: truncated" in found
    assert f"lists {name(2, 'q')}" in found
    assert f"{name(3, 'up')} (1)" in found and f"All zero: {name(3, 'gate')}" in found


def unknown(folder, lost=(), **changes):
    tensors, config = random_llama(num_hidden_layers=4, intermediate_size=32)
    kept = {key: value for key, value in tensors.items() if not any(part in key for part in lost)}
    return save(folder, kept, config | {"model_type": "novel"} | changes)


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        ([], ""),
        (["layers.3."], "No tensor of model.layers.3 "),
        (["layers.0.", "layers.2."], "model.layers.0, model.layers.2 "),
        (["layers."], "no tensor belongs to a layer"),
        ([name(2, "k")], f"other layers have one: {name(2, 'k')}"),
        (["embed_tokens"], "The embedding or the head is lost"),
        (["embed_tokens", "lm_head"], "The embedding is lost"),
    ],
)
def test_what_an_unknown_architecture_has_lost(tmp_path, lost, words):
    found = problems(unknown(tmp_path / "model", lost))
    assert words in found and bool(found) == bool(words)
    result = cli.run("convert", tmp_path / "model", tmp_path / "copy")
    assert words in result.stderr and result.status == 2 * bool(words)
    assert ("--accept missing_tensors" in result.stderr) == bool(words)


def test_what_is_dropped_on_purpose_is_not_lost(tmp_path):
    source = unknown(tmp_path / "model")
    assert refold.convert(source, tmp_path / "out", drop="*.layers.3.*").edited == ["--drop"]


def test_an_index_that_is_wrong_both_ways(tmp_path):
    download = Download()
    download.index["ghost"] = download.index.pop(NORM)
    found = problems(download.write(tmp_path / "in"))
    assert "ghost" in found and NORM in found
    with pytest.raises(refold.RefoldError, match=f"ghost.*{NORM}"):
        refold.convert(tmp_path / "in", tmp_path / "out")


def test_a_tensor_that_the_index_omits_is_kept(tmp_path):
    download = Download()
    download.config["tie_word_embeddings"] = True  # so that nothing would miss the head
    del download.index["lm_head.weight"]
    refold.convert(download.write(tmp_path / "in"), tmp_path / "out")
    assert np.array_equal(
        load(tmp_path / "out")[0]["lm_head.weight"], download.first["lm_head.weight"]
    )


def test_two_shards_must_agree_on_a_tensor_that_both_hold(tmp_path):
    download = Download()
    download.second[NORM] = download.first[NORM]
    refold.convert(download.write(tmp_path / "same"), tmp_path / "out")
    download.second[NORM] = download.first[NORM] * 2
    with pytest.raises(refold.RefoldError, match=f"(?s){NORM}.*--accept duplicates"):
        refold.convert(download.write(tmp_path / "other"), tmp_path / "refused")


def test_a_lost_layer_in_a_gguf_of_unknown_architecture(tmp_path):
    writer = oracles.module("gguf").GGUFWriter(tmp_path / "novel.gguf", "novel")
    writer.add_block_count(3)
    for layer in (0, 1):
        writer.add_tensor(f"blk.{layer}.mix.weight", np.ones((2, 8), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert "No tensor of blk.2 " in problems(tmp_path / "novel.gguf")


def test_a_shard_that_was_lost_with_its_entries_in_the_index(tmp_path):
    files = {f"w{n}": f"model-0000{n}-of-00003.safetensors" for n in (1, 2)}
    for key, file in files.items():
        save(tmp_path, {key: np.ones(3)}, file=file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert "model-00003-of-00003.safetensors" in problems(tmp_path)


def test_absent_mtp_layers_are_only_a_warning(tmp_path):
    result = cli.run("inspect", unknown(tmp_path, num_nextn_predict_layers=1), "--check")
    assert result.status == 0 and "1 MTP layer" in result.stderr


def test_no_real_release_seems_to_have_lost_a_layer(real):
    """Their indexes have no shapes, so every tensor counts as a matrix."""
    indexes = [
        path for path in real.glob("*/*.index.json") if (path.parent / "config.json").exists()
    ]
    assert len(indexes) > 15
    for path in indexes:
        config = json.loads((path.parent / "config.json").read_text())
        tensors = {
            key: Zeros((2**20, 2), F32) for key in json.loads(path.read_text())["weight_map"]
        }
        assert lost_parts(tensors, config, Notes()) == [], path
