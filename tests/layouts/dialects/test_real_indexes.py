"""Real configs and indexes over sparse files. transformers gives the shapes that indexes lack."""

import json
import shutil

import pytest

import refold
from tests.support import cli, dialects
from tests.support.models import config_of, torch, transformers
from tests.support.sparse import size_of, write_sparse, write_sparse_shards

STOCK = {
    "gemma-2b": "gemma",
    "gpt-oss-20b": "gpt_oss",
    "llama-1-7b-early": "llama",
    "llama-2-7b-chat": "llama",
    "llama-3-8b": "llama",
    "mistral-devstral-small": "mistral",
    "mixtral-8x7b-dolphin": "mixtral",
    "peft-llama-3.1-70b": "llama",
    "phi-2": "phi",
    "phi-3-mini-merge": "phi3",
    "qwen2.5-14b-cogito": "qwen2",
    "qwen3-1.7b": "qwen3",
    "qwen3-30b-a3b": "qwen3_moe",
}
DIALECTS = {
    "baichuan2-13b-chat": ("baichuan", "baichuan-alibi"),
    "internlm-20b": ("internlm", "llama"),
    "internlm2-7b": ("internlm2", "llama"),
    "peft-phi-1.5": ("mixformer", "phi"),
    "phi-1.5-mixformer": ("mixformer", "phi"),
    "phi-2-mixformer": ("mixformer", "phi"),
}
TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
LLAMA_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def empty_state(kind, **settings):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    return model.state_dict()


def stored_state(config):
    """Each tensor under the name that the release has for it."""
    kind = config["model_type"]
    if kind == "mixformer-sequential":
        width, layers = config["n_embd"], config["n_layer"]
        state = empty_state(
            "phi", hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers
        )
        return dialects.mixformer_names(dialects.old_phi_names(state), layers)
    if kind in ("baichuan", "internlm", "internlm2"):
        keys = (*LLAMA_KEYS, "num_key_value_heads", "vocab_size")
        state = empty_state("llama", **{key: config[key] for key in keys if key in config})
        if kind == "internlm2":
            return dialects.internlm2_names(state, config["num_key_value_heads"])
        return dialects.fused(state, "self_attn.W_pack") if kind == "baichuan" else state
    settings = {k: v for k, v in config.items() if k not in ("model_type", "quantization_config")}
    state = empty_state(kind, **settings | {"pad_token_id": None})
    for name in [name for name in state if kind == "gpt_oss" and name.endswith("_proj")]:
        experts, inputs, outputs = state.pop(name).shape
        scales = torch.empty(experts, outputs, inputs // 32, dtype=torch.uint8, device="meta")
        state |= {
            f"{name}_scales": scales,
            f"{name}_blocks": scales[..., None].expand(-1, -1, -1, 16),
        }
    for name in [name for name in state if kind == "mixtral" and ".mlp." in name]:
        tensor, (layer, _, last) = state.pop(name), name.partition(".mlp.")
        at = f"{layer}.block_sparse_moe"
        if last == "gate.weight":
            state[f"{at}.gate.weight"] = tensor
            continue
        for expert, matrix in enumerate(tensor):
            parts = (
                {"w2": matrix}
                if "down" in last
                else dict(zip(("w1", "w3"), matrix.chunk(2), strict=True))
            )
            state |= {f"{at}.experts.{expert}.{w}.weight": part for w, part in parts.items()}
    return state


def sparse_copy(folder, target):
    """The index's total size, or ours where there is no index."""
    config = config_of(folder)
    dtype = TYPES[config.get("torch_dtype") or config.get("dtype") or "bfloat16"]
    specs = {
        name: ("U8" if tensor.dtype == torch.uint8 else dtype, tuple(tensor.shape))
        for name, tensor in stored_state(config).items()
    }
    target.mkdir()
    shutil.copyfile(folder / "config.json", target / "config.json")
    index = next(folder.glob("*.index.json"), None)
    if index is None:
        write_sparse(target / "model.safetensors", specs)
        return sum(size_of(*spec) for spec in specs.values())
    listed = config_of(folder, index.name)
    for name in listed["weight_map"]:
        if name.endswith("inv_freq"):
            specs[name] = (
                "F16" if "early" in folder.name else "F32",
                (config.get("rotary_dim", 128) // 2,),
            )
    write_sparse_shards(target, specs, listed["weight_map"], index.name)
    return listed["metadata"]["total_size"]


@pytest.mark.parametrize("name", [*STOCK, *DIALECTS])
def test_every_tensor_is_planned_and_the_total_size_reproduced(real, tmp_path, name):
    layout, family = DIALECTS.get(name) or ("hf", STOCK[name])
    total = sparse_copy(real / name, tmp_path / "source")
    report = refold.convert(tmp_path / "source", tmp_path / "out", to=layout, dry_run=True)
    assert (report.from_layout, report.family) == (layout, family)
    assert sum(tensor["bytes"] for tensor in report.tensors) == total
    stock = cli.run("convert", tmp_path / "source", tmp_path / "out", "--dry-run", "--json")
    assert stock.status == (2 if family == "baichuan-alibi" else 0), stock.stderr


def test_gpt_oss_20b_has_its_published_sizes(real, tmp_path):
    sparse_copy(real / "gpt-oss-20b", tmp_path / "source")
    for options, count in (({"dtype": "bf16"}, 411), ({"experts": "split"}, 4923)):
        report = refold.convert(tmp_path / "source", tmp_path / "out", dry_run=True, **options)
        assert (len(report.tensors), report.parameters) == (count, 20_914_757_184)
        assert sum(tensor["bytes"] for tensor in report.tensors) == 41_829_514_368
    original = refold.open(tmp_path / "source", to="gpt-oss")
    assert original.keys() == config_of(real / "gpt-oss-20b/original", "dtypes.json").keys()


@pytest.mark.parametrize(
    ("name", "layout", "file"),
    [
        ("llama-3-8b", "meta", "consolidated.00.pth"),
        ("mistral-devstral-small", "mistral", "consolidated.safetensors"),
    ],
)
def test_real_params_say_what_the_real_config_says(real, tmp_path, name, layout, file):
    sparse_copy(real / name, tmp_path / "hf")
    state = dialects.renamed(
        stored_state(config_of(real / name)), dialects.META_NAMES | {"model.": ""}
    )
    native = tmp_path / "native"
    native.mkdir()
    write_sparse(native / file, {key: ("BF16", tuple(t.shape)) for key, t in state.items()})
    shutil.copyfile(real / name / "params.json", native / "params.json")
    ours, theirs = (
        cli.run("inspect", folder, "--json").json for folder in (native, tmp_path / "hf")
    )
    assert (ours["layout"], ours["config"]) == (layout, theirs["config"])


def test_an_unknown_architecture_is_still_resharded(real, tmp_path):
    folder = real / "qwen3.5-moe-pruned"
    places = config_of(folder, "model.safetensors.index.json")["weight_map"]
    source = write_sparse_shards(
        tmp_path / "source", dict.fromkeys(places, ("F16", (512, 2048))), places
    )
    (source / "config.json").write_text(json.dumps(config_of(folder) | {"model_type": "novel"}))
    options = {"max_shard_size": "2GiB", "accept": "missing_tensors"}  # no shape is an embedding's
    report = refold.convert(source, tmp_path / "out", dry_run=True, **options)
    assert report.family is None
    assert {tensor["name"] for tensor in report.tensors} == places.keys()
