import pytest

import refold
from tests.support import adapters, cli, models
from tests.support.adapters import FC1, NEMO_SIZES, QKV, Lora, assert_same_logits, pack, unpack
from tests.support.dialects import interleaved
from tests.support.models import assert_same_bits, torch

YAML = "model_config.yaml"


@pytest.fixture(scope="module")
def base(tiny):
    return tiny("llama", dtype="float32", **NEMO_SIZES)


@pytest.fixture(scope="module")
def lora(base):
    return Lora(models.config_of(base))


@pytest.fixture(scope="module")
def reference(lora, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    refold.convert(pack(folder / "one.nemo", lora.members()), folder / "peft")
    return folder / "peft"


def as_peft(members, folder, mode="w", **options):
    report = refold.convert(pack(folder / "in.nemo", members, mode), folder / "peft", **options)
    return folder / "peft", report


def assert_same_files(actual, expected):
    for name in (adapters.WEIGHTS, adapters.CONFIG):
        assert (actual / name).read_bytes() == (expected / name).read_bytes()


def test_peft_computes_the_base_plus_the_known_update(base, lora, reference):
    assert_same_logits(adapters.loaded(base, reference), adapters.plus(base, lora.changes()), base)
    config = adapters.config_of(reference)
    assert (config["r"], config["lora_alpha"], config["task_type"]) == (8, 12, "CAUSAL_LM")
    assert config["target_modules"] == sorted(adapters.LINEAR)


@pytest.mark.parametrize(
    ("mode", "saved"),
    [
        *(("w", {"tp": tp, "pp": pp}) for tp, pp in ((2, 1), (1, 2), (2, 2), (4, 2))),
        ("w", {"tp": 2, "pp": 2, "chunks": 2}),
        ("w:gz", {"tp": 2}),
        (None, {"tp": 2, "pp": 2}),
        ("w", {"prefix": "model.module.decoder"}),
        ("w", {"tp": 2, "prefix": "model.language_model.encoder"}),
    ],
)
def test_every_way_of_saving_gives_the_same_adapter(lora, reference, tmp_path, mode, saved):
    folder, report = as_peft(lora.members(**saved), tmp_path, mode)
    assert_same_files(folder, reference)
    assert any("Llama's names" in warning for warning in report.warnings)
    assert report.caveats == ["model_type"]


def test_canonical(base, tmp_path):
    lora = Lora(models.config_of(base), canonical=True)
    folder, report = as_peft(lora.members(4, 2), tmp_path, base=base, verify=True)
    assert (report.from_layout, report.warnings) == ("nemo-canonical", [])
    assert_same_logits(adapters.loaded(base, folder), adapters.plus(base, lora.changes()))


def test_null_groups_head_size_and_alpha(tiny, tmp_path):
    base = tiny("llama", dtype="float32", num_key_value_heads=6)
    lora = Lora(models.config_of(base), alpha=8)
    members = lora.members(2, tuning={"alpha": None}, num_query_groups=None, kv_channels=None)
    folder, _ = as_peft(members, tmp_path)
    assert_same_logits(adapters.loaded(base, folder), adapters.plus(base, lora.changes()))


@pytest.mark.parametrize(
    ("family", "names"), [("nemotron", {}), ("phi", {"o": "dense", "up": "fc1", "down": "fc2"})]
)
def test_an_ungated_mlp_is_not_halved(tiny, tmp_path, family, names):
    base = tiny(family, dtype="float32")
    lora = Lora(models.config_of(base), mlp=("up",))
    expected = adapters.plus(base, lora.changes(**names))
    folder, _ = as_peft(lora.members(2), tmp_path, base=base if names else None)
    assert_same_logits(adapters.loaded(base, folder), expected)
    refold.convert(base, tmp_path / "merged", lora=tmp_path / "in.nemo")
    assert_same_logits(tmp_path / "merged", expected)
    refold.convert(tmp_path / "in.nemo", tmp_path / "back.nemo")
    assert_same_ranks(unpack(tmp_path / "back.nemo"), lora.ranks())


def test_a_legacy_model_adapts_only_the_gate(base, tmp_path):
    lora = Lora(models.config_of(base), mlp=("gate",))
    members = lora.members(2, prefix="model.language_model.encoder", activation="swiglu")
    folder, _ = as_peft(members, tmp_path)
    assert_same_logits(adapters.loaded(base, folder), adapters.plus(base, lora.changes()))


def test_interleaved_rotary_pairs(base, reference, tmp_path):
    lora = Lora(models.config_of(base))
    lora.b |= {key: interleaved(b, 10) for key, b in lora.b.items() if key[1] in "qk"}
    assert_same_files(as_peft(lora.members(2, rotary_interleaved=True), tmp_path)[0], reference)
    refold.convert(tmp_path / "in.nemo", tmp_path / "out.nemo", tp=4)
    assert_same_ranks(unpack(tmp_path / "out.nemo"), lora.ranks(4))


def test_a_fused_family_gets_fused_modules(tiny, tmp_path):
    base = tiny("phi3", dtype="float32")
    lora = Lora(models.config_of(base), canonical=True)
    changes = lora.changes()
    for layer in range(2):
        for block, fused, roles in (("self_attn", "qkv", "qkv"), ("mlp", "gate_up", lora.mlp)):
            name = f"model.layers.{layer}.{block}.{{}}_proj.weight".format
            changes[name(fused)] = torch.cat([changes.pop(name(role)) for role in roles])
    folder, _ = as_peft(lora.members(2), tmp_path, base=base, verify=True)
    assert_same_logits(adapters.loaded(base, folder), adapters.plus(base, changes))


def assert_same_ranks(members, expected):
    assert {name for name in members if name.endswith(".ckpt")} == expected.keys()
    for name, state in expected.items():
        assert_same_bits(members[name], state)


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 1), (1, 2), (4, 2)])
@pytest.mark.parametrize("layout", ["nemo", "nemo-canonical"])
def test_writing_gives_each_rank_its_share(base, tmp_path, layout, tp, pp):
    lora = Lora(models.config_of(base), canonical=layout != "nemo")
    folder, _ = as_peft(lora.members(), tmp_path)
    options = {"base": base, "verify": True, "accept": "variant"}  # its heads are narrow
    refold.convert(folder, tmp_path / "out.nemo", to=layout, tp=tp, pp=pp, **options)
    written, expected = unpack(tmp_path / "out.nemo"), lora.members(tp, pp)[YAML]
    assert_same_ranks(written, lora.ranks(tp, pp))
    tuning = written[YAML]["peft"]["lora_tuning"]
    assert tuning.items() >= expected.pop("peft")["lora_tuning"].items()
    assert sorted(tuning["target_modules"]) == [
        "attention_dense",
        "attention_qkv",
        "mlp_fc1",
        "mlp_fc2",
    ]
    assert written[YAML].items() >= expected.items()


def test_resharding_keeps_other_files_and_settings(lora, tmp_path):
    artifact = {f"{'0a' * 16}_tokenizer.model": b"pieces", "context/notes.txt": b"kept"}
    members = lora.members(2, 2, 2, tuning={"adapter_dropout": 0.1}, precision="bf16") | artifact
    refold.convert(pack(tmp_path / "in.nemo", members), tmp_path / "out.nemo", tp=4, verify=True)
    written = unpack(tmp_path / "out.nemo")
    assert_same_ranks(written, lora.ranks(4))
    assert {name: written[name] for name in artifact} == artifact
    config = written[YAML]
    sizes = [config[f"{k}_model_parallel_size"] for k in ("tensor", "pipeline", "virtual_pipeline")]
    assert (sizes, config["precision"]) == ([4, 1, None], "bf16")
    assert config["peft"]["lora_tuning"]["adapter_dropout"] == 0.1


@pytest.mark.parametrize(
    ("config", "rank", "says"),
    [
        ({}, 12, "exact at rank 12"),
        ({"r": 3, "target_modules": ["q_proj", "v_proj"]}, 8, "Padded with zeros to rank 8"),
        ({"target_modules": r".*(0.*k_proj|2.*up_proj)"}, 4, "with zeros"),
        (
            {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"o_proj": 5}},
            12,
            "Folded into B",
        ),
    ],
)
def test_fusing_is_exact_at_one_rank(base, tmp_path, config, rank, says):
    tuned = adapters.train(base, tmp_path / "peft", **config)
    report = refold.convert(tmp_path / "peft", tmp_path / "out.nemo", tp=4, base=base, verify=True)
    assert any(says in note for note in report.notes), report.notes
    members = unpack(tmp_path / "out.nemo")
    tuning = members[YAML]["peft"]["lora_tuning"]
    state = members["mp_rank_03/model_weights.ckpt"]
    assert {t.shape[1] for name, t in state.items() if "linear_out" in name} == {rank}
    assert tuning["adapter_dim"] == rank
    layers = tuning["layer_selection"] or [1, 2, 3, 4]
    assert {int(name.split(".")[3]) + 1 for name in state} == set(layers)
    assert len(state) == 2 * len(layers) * len(tuning["target_modules"])
    refold.convert(tmp_path / "out.nemo", tmp_path / "back")
    assert_same_logits(adapters.loaded(base, tmp_path / "back"), tuned, base)
    assert refold.diff(tmp_path / "peft", tmp_path / "out.nemo").verdict != "different"


def test_diff_sees_through_ranks_and_sees_a_change(base, lora, reference, tmp_path):
    archive = pack(tmp_path / "a.nemo", lora.members(4, 2))
    assert refold.diff(archive, reference).verdict == "identical"
    other = pack(tmp_path / "b.nemo", lora.members(4, 2, tuning={"alpha": 24}))
    assert refold.diff(other, reference).verdict == "different"


def test_inspect_joins_the_ranks(lora, tmp_path):
    summary = cli.run("inspect", pack(tmp_path / "a.nemo", lora.members(2, 2)), "--json").json
    assert (summary["layout"], summary["ranks"]) == ("nemo", 4)
    whole = lora.ranks()["model_weights.ckpt"]
    assert {t["name"]: t["shape"] for t in summary["tensors"]} == {
        name: list(tensor.shape) for name, tensor in whole.items()
    }


def _without(members, text):
    return {name: value for name, value in members.items() if text not in name}


def _with_tensor(lora, name, shape=(8, 96)):
    members = lora.members()
    members["model_weights.ckpt"][name] = torch.ones(shape)
    return members


def _one_stage(lora):
    members = lora.members(1, 2)
    first = members["tp_rank_00_pp_rank_000/model_weights.ckpt"]
    return {YAML: members[YAML], "model_weights.ckpt": first}


def _one_rank_lacks_fc1(lora):
    members, name = lora.members(2), "mp_rank_01/model_weights.ckpt"
    return members | {name: _without(members[name], FC1)}


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda lora: _without(lora.members(4), "rank_03"), "mp_rank_03/.* is missing"),
        (lambda lora: _without(lora.members(2, 2), "pp_rank_001"), "pp_rank_001.* is missing"),
        (lambda lora: _without(lora.members(), YAML), "model_config.yaml is missing"),
        (_one_stage, "stage may be missing"),
        (_one_rank_lacks_fc1, "a rank lacks .*hto4h"),
        (lambda lora: lora.members(4, tensor_model_parallel_size=2), "mp_rank_02.* is beyond"),
        (lambda lora: lora.members(1, 2, num_layers_in_first_pipeline_stage=1), "evenly"),
        (lambda lora: lora.members(tuning={"alpha": 0}), "--set lora_alpha"),
        (lambda lora: lora.members(tuning={"adapter_dim": 16}), "adapter_dim is 16"),
        (lambda lora: lora.members(num_query_groups=2), "another model"),
        (lambda lora: lora.members(hidden_size="wide"), "hidden_size is 'wide'"),
        (lambda lora: lora.members(megatron_legacy=True), "megatron_legacy"),
        (lambda lora: lora.members(peft={"peft_scheme": "lora,ptuning"}), "ptuning"),
        (lambda lora: lora.members() | {"model_weights.ckpt": {}}, "empty"),
        (
            lambda lora: _with_tensor(lora, "model.decoder.final_layernorm.weight"),
            "final_layernorm",
        ),
        (
            lambda lora: _with_tensor(lora, f"model.decoder.layers.4.{QKV}.linear_in.weight"),
            "4 layers",
        ),
    ],
)
def test_refusals_name_the_cause(lora, tmp_path, make, says):
    with pytest.raises(refold.RefoldError, match=says):
        as_peft(make(lora), tmp_path)
    assert not (tmp_path / "peft").exists()


def test_a_base_of_other_sizes_is_refused(tiny, lora, tmp_path):
    with pytest.raises(refold.RefoldError, match="num_layers is 4, but the base's is 2"):
        as_peft(lora.members(), tmp_path, base=tiny("llama", dtype="float32"))


@pytest.mark.parametrize(
    ("config", "options", "says"),
    [
        ({}, {"tp": 8}, "8 ranks cannot share 4 key/value heads"),
        ({}, {"pp": 3}, "3 stages cannot share 4 layers"),
        ({}, {"base": None}, "--base"),
        ({"use_dora": True}, {}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, {}, "whole tensors"),
        ({"target_modules": ["lm_head"]}, {}, "no place for an update of the head"),
    ],
)
def test_what_nemo_cannot_hold(base, tmp_path, config, options, says):
    adapters.train(base, tmp_path / "peft", **config)
    with pytest.raises(refold.RefoldError, match=says):
        refold.convert(tmp_path / "peft", tmp_path / "out.nemo", **{"base": base} | options)


def test_a_full_model_is_not_an_adapter(base, lora, tmp_path):
    full = _with_tensor(lora, "model.embedding.word_embeddings.weight")
    with pytest.raises(refold.RefoldError, match="not an adapter"):
        refold.convert(base, tmp_path / "out", lora=pack(tmp_path / "full.nemo", full))


def test_another_tools_model_config_is_not_nemos(tmp_path):
    torch.save({"transformer.wte.weight": torch.ones(8, 4)}, tmp_path / "lit_model.pth")
    (tmp_path / YAML).write_text("name: tiny\nblock_size: 64\nn_layer: 1\n")
    assert cli.run("inspect", tmp_path, "--json").json["layout"] == "hf"
