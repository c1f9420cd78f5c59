"""What torch's own saver writes from two real processes, and adapters through megatron-core."""

import pickle
import shutil

import pytest
import yaml

import refold
from tests.layouts.megatron.naming import megatron_args, megatron_state, stacked
from tests.layouts.megatron.running import on_cluster
from tests.support import models, oracles
from tests.support.cli import run
from tests.support.models import assert_same_bits, tensors, torch

LLAMA = {
    "attention_bias": True,
    "mlp_bias": True,
    "vocab_size": 201,
}  # which two ranks cut unevenly
STRANGER = {"block.0.weight": torch.arange(35.0).reshape(7, 5), "block.0.scale": torch.ones(1)}
WRAPPINGS = ("bare", "model", "app")
MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@pytest.fixture(scope="module")
def base(tiny):
    return tiny("llama", **LLAMA)


@pytest.fixture(scope="module")
def work(tmp_path_factory, base, tiny):
    folder, model = tmp_path_factory.mktemp("two"), models.make_tiny("llama", **LLAMA)
    tied = models.make_tiny("qwen3", tie_word_embeddings=True).state_dict()
    saves = {name: {"state": tensors(base), "wrapping": name} for name in WRAPPINGS}
    saves["stranger"] = {"state": STRANGER, "wrapping": "model"}
    saves["tied"] = {"state": {f"_orig_mod.{n}": t for n, t in tied.items()}, "wrapping": "model"}
    saves["by layers"] = {"state": stacked(megatron_state(model))}
    saves["by columns"] = {"state": stacked(megatron_state(model), "module."), "axis": -1}
    jobs = [("torch_saver", save | {"folder": folder / name}) for name, save in saves.items()]

    peft = oracles.module("peft")
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, lora_alpha=12, target_modules=MODULES, init_lora_weights=False)
    peft.get_peft_model(models.load(base), settings).save_pretrained(folder / "peft")
    refold.convert(folder / "peft", folder / "ours", to="megatron", base=base)
    args = megatron_args(model.config, tensor_model_parallel_size=2)
    job = {"step": folder / "ours/iter_0000000", "args": args, "rank": 12, "prefix": "module."}
    on_cluster(2, [*jobs, ("resave_adapter", job | {"folder": folder / "nemo/weights"})], folder)
    return folder


@pytest.mark.parametrize("name", [*WRAPPINGS, "by layers", "by columns"])
def test_it_converts_to_the_model_it_was_made_from(work, base, tmp_path, name):
    assert len(list((work / name).glob("*.distcp"))) == 2
    report = refold.convert(work / name, tmp_path / "hf", base=base)
    assert_same_bits(tensors(tmp_path / "hf"), tensors(base))
    assert torch.equal(models.logits(tmp_path / "hf"), models.logits(base))
    assert "Copied from the base" not in repr(report)


def test_a_compiled_model_with_a_tied_head(work, tiny, tmp_path):
    base = tiny("qwen3", tie_word_embeddings=True)
    refold.convert(work / "tied/__1_0.distcp", tmp_path / "hf", base=base)
    assert_same_bits(tensors(tmp_path / "hf"), tensors(base))


def test_an_unknown_architecture_needs_no_config(work, tmp_path):
    refold.convert(work / "stranger", tmp_path / "out")
    assert_same_bits(tensors(tmp_path / "out"), STRANGER)


@pytest.mark.parametrize("name", ["model", "by layers"])
def test_a_missing_file_is_named(work, base, tmp_path, name):
    source = shutil.copytree(work / name, tmp_path / "source")
    (source / "__1_0.distcp").unlink()
    result = run("convert", source, tmp_path / "hf", "--base", base)
    assert result.status == 2
    assert "__1_0.distcp is missing" in result.stderr
    assert not (tmp_path / "hf").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda chunks, _: chunks.pop(), r"linear_fc2.weight: the chunk at \[1, 0, 0\] is missing"),
        (lambda chunks, _: chunks.append(chunks[0]), r"The chunk at \[0, 0, 0\] overlaps"),
        (lambda chunks, _: chunks.clear(), "every chunk of .*linear_fc2.weight is missing"),
        (lambda _, place: setattr(place, "relative_path", "../x.distcp"), "leads outside"),
        (lambda _, place: setattr(place, "transform_descriptors", ["zstd"]), "compressed"),
        (lambda _, place: setattr(place, "offset", 2**40), "truncated"),
        (lambda _, place: setattr(place, "length", "long"), "damaged"),
        (lambda _, place: setattr(place, "offset", 0), "the chunk of .*linear_fc2.weight at"),
    ],
)
def test_chunks_must_tile_a_tensor_exactly_once(work, base, tmp_path, change, message):
    source, name = shutil.copytree(work / "by layers", tmp_path / "source"), "linear_fc2.weight"
    metadata = pickle.loads((source / ".metadata").read_bytes())
    chunks = metadata.state_dict_metadata[f"decoder.layers.mlp.{name}"].chunks
    chunks.sort(key=lambda chunk: chunk.offsets)
    change(chunks, next(p for i, p in metadata.storage_data.items() if i.fqn.endswith(name)))
    (source / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(refold.RefoldError, match=message):
        refold.convert(source, tmp_path / "hf", base=base)


def test_planning_opens_no_chunk_and_the_optimizers_are_never_opened(work, base, tmp_path):
    source = shutil.copytree(work / "by layers", tmp_path / "source")
    metadata = pickle.loads((source / ".metadata").read_bytes())
    for index, place in metadata.storage_data.items():
        if index.fqn.startswith("optimizer."):
            place.relative_path = "gone.distcp"
    (source / ".metadata").write_bytes(pickle.dumps(metadata))
    refold.convert(source, tmp_path / "hf", base=base)
    assert_same_bits(tensors(tmp_path / "hf"), tensors(base))
    for file in source.glob("*.distcp"):
        file.write_bytes(bytes(file.stat().st_size))
    assert run("convert", source, tmp_path / "dry", "--base", base, "--dry-run").status == 0
    assert run("convert", source, tmp_path / "wet", "--base", base).status == 2


def test_an_adapter_survives_megatron_cores_loader_and_saver(work, base, tmp_path):
    peft = oracles.module("peft")
    (work / "nemo/context").mkdir(exist_ok=True)
    lora = {"_target_": "nemo.collections.llm.peft.lora.LoRA", "dim": 12, "alpha": 36}
    (work / "nemo/context/model.yaml").write_text(yaml.safe_dump({"model_transform": lora}))
    assert yaml.safe_load((work / "ours/iter_0000000/run_config.yaml").read_text())[
        "peft"
    ].items() >= {
        ("dim", 12),
        ("alpha", 36),
    }
    refold.convert(work / "nemo", tmp_path / "peft", base=base)
    refold.convert(work / "ours", tmp_path / "own")  # which states its model's facts itself
    before, *after = (
        models.logits(peft.PeftModel.from_pretrained(models.load(base), folder))
        for folder in (work / "peft", tmp_path / "peft", tmp_path / "own")
    )
    assert not torch.allclose(before, models.logits(base), atol=0.1)
    for logits in after:
        torch.testing.assert_close(logits, before, atol=1e-4, rtol=0)
