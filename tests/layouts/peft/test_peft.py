import json

import pytest

import refold
from tests.support import adapters, cli, dialects, models
from tests.support.adapters import assert_same_logits, edited, loaded, train
from tests.support.models import assert_same_bits, torch

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.fixture(scope="module")
def base(tiny):
    return tiny("llama", dtype="float32")


@pytest.fixture(scope="module")
def plain(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    train(base, folder, lora_dropout=0.05)
    return folder


@pytest.mark.parametrize("with_base", [False, True])
@pytest.mark.parametrize(
    ("family", "config"),
    [
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 1}},
        ),
        ("llama", {"use_dora": True, "target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"modules_to_save": ["lm_head"], "layers_to_transform": 0}),
        ("qwen2", {"bias": "all", "lora_bias": True, "target_modules": ["q_proj"]}),
        (
            "gpt_oss",
            {
                "target_parameters": [*EXPERTS, "router.weight"],
                "rank_pattern": {"router.weight": 2},
            },
        ),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
    ],
)
def test_a_copy_keeps_every_tensor_and_its_meaning(tiny, tmp_path, family, config, with_base):
    base = tiny(family, dtype="float32")
    tuned = train(base, tmp_path / "in", **config)
    options = {"base": base if with_base else None, "verify": True}
    refold.convert(tmp_path / "in", tmp_path / "out", accept="alpha_pattern", **options)
    assert_same_bits(adapters.tensors(tmp_path / "out"), adapters.tensors(tmp_path / "in"))
    assert_same_logits(loaded(base, tmp_path / "out"), tuned)
    if "rank_pattern" in config:
        report = refold.convert(tmp_path / "in", tmp_path / "even", **options)
        assert report.mended == ["alpha_pattern"]
        assert_same_logits(loaded(base, tmp_path / "even"), tuned)
        # vLLM gives every module the scale of `r` and `lora_alpha`.
        tuners = [m for m in loaded(base, tmp_path / "even").modules() if hasattr(m, "lora_A")]
        stated = adapters.config_of(tmp_path / "even")
        scale = stated["lora_alpha"] / stated["r"] ** (0.5 if stated["use_rslora"] else 1)
        assert [m.scaling["default"] for m in tuners] == pytest.approx([scale] * len(tuners))


def test_torch_files_and_narrower_types(base, plain, tmp_path):
    refold.convert(plain, tmp_path / "bin", container="torch")
    assert_same_logits(loaded(base, tmp_path / "bin"), loaded(base, plain), base)
    assert (tmp_path / "bin" / "adapter_model.bin").exists()
    report = refold.convert(tmp_path / "bin", tmp_path / "out", dtype="bf16", verify=True)
    expected = {name: tensor.bfloat16() for name, tensor in adapters.tensors(plain).items()}
    assert_same_bits(adapters.tensors(tmp_path / "out"), expected)
    assert report.lossy
    assert adapters.config_of(tmp_path / "out") == adapters.config_of(tmp_path / "bin")


def test_a_donor_describes_and_never_scales(base, plain, tmp_path):
    donor = {"base_model_name_or_path": "org/model", "lora_dropout": 0.2, "revision": "v2"}
    scaling = {"r": 64, "lora_alpha": 1, "use_rslora": True, "use_dora": True}
    scaling |= {"alpha_pattern": {"q_proj": 9}, "target_modules": ["x"]}
    (tmp_path / adapters.CONFIG).write_text(json.dumps(donor | scaling))
    lora = adapters.Lora(models.config_of(base))
    archive = adapters.pack(tmp_path / "in.nemo", lora.members(2))
    refold.convert(archive, tmp_path / "out", base=tmp_path / adapters.CONFIG, verify=True)
    assert adapters.config_of(tmp_path / "out").items() >= donor.items()
    assert_same_logits(loaded(base, tmp_path / "out"), adapters.plus(base, lora.changes()))


def test_a_bare_state_dict_needs_only_its_alpha(base, plain, tmp_path):
    state = adapters.tensors(plain)
    named = {name.replace(".weight", ".default.weight"): t for name, t in state.items()}
    torch.save(named, tmp_path / "lora.pt")
    result = cli.run("convert", tmp_path / "lora.pt", tmp_path / "out")
    assert result.status == 2
    assert "--set lora_alpha" in result.stderr
    refold.convert(tmp_path / "lora.pt", tmp_path / "out", set={"lora_alpha": 6})
    assert_same_logits(loaded(base, tmp_path / "out"), loaded(base, plain))


def test_set_alpha_is_not_applied_again_when_verifying(base, plain, tmp_path):
    refold.convert(plain, tmp_path / "a.nemo", base=base, set={"lora_alpha": 8}, verify=True)
    assert (
        adapters.unpack(tmp_path / "a.nemo")["model_config.yaml"]["peft"]["lora_tuning"]["alpha"]
        == 24
    )


@pytest.mark.parametrize("name", ["early-2023-llama", "llama-3.1-70b", "qwen3-1.7b"])
def test_real_configs(real, tmp_path, name):
    config = adapters.config_of(real / f"peft-{name}")
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    state = {f"{module}.lora_A.weight": torch.ones(config["r"], 40)}
    state[f"{module}.lora_B.weight"] = torch.ones(48, config["r"])
    refold.convert(adapters.save(tmp_path / "in", state, **config), tmp_path / "out")
    written = adapters.config_of(tmp_path / "out")
    for key in ("r", "lora_alpha", "lora_dropout"):
        assert written[key] == config[key]
    named = written["base_model_name_or_path"]
    assert config["base_model_name_or_path"].rstrip("/").endswith(named) and named[0] not in "./"


@pytest.mark.parametrize(
    ("family", "sizes", "dialect"),
    [
        ("llama", {}, "internlm2"),
        ("llama", {"num_key_value_heads": 6}, "baichuan"),
        ("llama", {}, "meta"),
        ("phi", {"num_key_value_heads": 6, "vocab_size": 192}, "phi_msft"),
        ("phi", {"num_key_value_heads": 6, "vocab_size": 192}, "mixformer"),
    ],
)
def test_an_adapter_moves_between_dialects_with_its_base(tiny, tmp_path, family, sizes, dialect):
    """The dialect's own formulas make its files, and the update is added to those."""
    stock, make = tiny(family, dtype="float32", **sizes), getattr(dialects, dialect)
    base, generator = make(stock, tmp_path / "base"), torch.Generator().manual_seed(0)
    file = base / "consolidated.00.pth"
    state = torch.load(file) if dialect == "meta" else models.tensors(base)
    factors = {}
    for name, weight in state.items():
        if weight.ndim == 2 and not any(end in name for end in ("emb", "wte")):
            a, b = (
                torch.randn(s, generator=generator) * 0.1
                for s in ((4, weight.shape[1]), (len(weight), 4))
            )
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            state[name] = weight + 1.5 * b @ a
    adapter = adapters.save(tmp_path / "peft", factors, r=4, lora_alpha=6)
    tuned = make(stock, tmp_path / "tuned")
    torch.save(state, tuned / file.name) if dialect == "meta" else models.save(tuned, state)
    refold.convert(tuned, tmp_path / "expected")

    refold.convert(adapter, tmp_path / "out", base=base, verify=True)
    assert_same_logits(loaded(stock, tmp_path / "out"), tmp_path / "expected", stock)
    refold.convert(stock, tmp_path / "merged", lora=adapter)
    assert_same_logits(tmp_path / "merged", tmp_path / "expected")
    names = {"module_names": dialect.replace("_", "-")}
    refold.convert(tmp_path / "out", tmp_path / "back", base=stock, set=names, verify=True)
    assert_same_bits(adapters.tensors(tmp_path / "back"), factors)


def test_fusing_keeps_dora_and_saved_tensors(tiny, tmp_path):
    """Phi-3 is a Llama with fused modules."""
    llama, phi3 = (models.load(tiny(family, dtype="float32")) for family in ("llama", "phi3"))
    state = dialects.fused(llama.state_dict(), "self_attn.qkv_proj")
    for gate in [name for name in state if "gate_proj" in name]:
        halves = [state.pop(gate), state.pop(gate.replace("gate_", "up_"))]
        state[gate.replace("gate_", "gate_up_")] = torch.cat(halves)
    phi3.load_state_dict(state)
    phi3.config.rms_norm_eps = llama.config.rms_norm_eps
    phi3.save_pretrained(tmp_path / "phi3")
    config = {"use_dora": True, "use_rslora": True, "modules_to_save": ["lm_head"]}
    tuned = train(llama, tmp_path / "in", rank_pattern={"k_proj": 3}, **config)
    refold.convert(tmp_path / "in", tmp_path / "out", base=tmp_path / "phi3", verify=True)
    assert_same_logits(loaded(tmp_path / "phi3", tmp_path / "out"), tuned)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_split_and_fuse(tiny, tmp_path, family):
    base = tiny(family, dtype="float32")
    parameters = [*EXPERTS, "mlp.gate.weight"]
    tuned = train(base, tmp_path / "in", target_modules=["q_proj"], target_parameters=parameters)
    refold.convert(tmp_path / "in", tmp_path / "split", base=base, experts="split", verify=True)
    assert any(".experts.11." in name for name in adapters.tensors(tmp_path / "split"))
    assert_same_logits(loaded(base, tmp_path / "split"), tuned, base)
    refold.convert(tmp_path / "split", tmp_path / "fused", base=base, experts="fused", verify=True)
    assert_same_bits(adapters.tensors(tmp_path / "fused"), adapters.tensors(tmp_path / "in"))
    assert_same_logits(loaded(base, tmp_path / "fused"), tuned)


def _without(text):
    return lambda state: {name: tensor for name, tensor in state.items() if text not in name}


def _each(change):
    return lambda state: {name: change(tensor) for name, tensor in state.items()}


@pytest.mark.parametrize(
    ("change", "config", "says"),
    [
        (dict, {"lora_alpha": 0}, "alpha of 0.*--set lora_alpha"),
        (dict, {"lora_alpha": None}, "no alpha.*--set lora_alpha"),
        (dict, {"alpha_pattern": {"q_proj": "big"}}, "alpha of 'big'"),
        (dict, {"r": 8}, "rank 4, but the config says 8"),
        (dict, {"peft_type": "IA3", "lora_alpha": None}, "IA3"),
        (dict, {"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        (dict, {"layer_replication": [[0, 2]]}, "layer_replication"),
        (dict, {"arrow_config": {"top_k": 2}}, "arrow_config"),
        (dict, {"use_dora": True}, "should have .*lora_magnitude_vector"),
        (dict, {"rank_pattern": {"(": 2}}, "not a regular expression"),
        (dict, {"rank_pattern": {"(.*)*x": 2}}, "too intricate"),
        (dict, {"target_parameters": 7}, "list of names"),
        (_without("1.mlp.up_proj.lora_B"), {}, r"1\.mlp\.up_proj has lora_A.weight"),
        (_without("lora"), {}, "empty.*ZeRO-3"),
        (lambda state: state | {"lm_head.weight": torch.ones(0)}, {}, "lm_head.*ZeRO-3"),
        (_each(torch.flatten), {}, "not the factors.*FSDP"),
        (lambda state: state | {"x.lora_E": torch.ones(4)}, {}, "x.lora_E"),
        (_each(lambda tensor: tensor[:0]), {}, "not the factors"),
        (_each(lambda tensor: tensor.int()), {}, "I32"),
    ],
)
def test_refusals_name_the_cause(plain, tmp_path, change, config, says):
    with pytest.raises(refold.RefoldError, match=f"(?s){says}"):
        refold.convert(edited(plain, tmp_path / "in", change, **config), tmp_path / "out")


def test_a_pissa_adapter_is_taken_at_the_users_word(base, plain, tmp_path):
    source = edited(plain, tmp_path / "in", init_lora_weights="pissa")
    refold.convert(base, tmp_path / "out", lora=source, set={"init_lora_weights": True})
    assert_same_logits(tmp_path / "out", loaded(base, plain))
