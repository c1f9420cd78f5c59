"""Adapters made by PEFT, NeMo archives made by torch alone, and ways to judge both."""

import io
import json
import tarfile
import warnings
from dataclasses import dataclass

import yaml

from tests.support import models, oracles
from tests.support.models import safetensors_torch, torch

peft = oracles.module("peft")

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def train(model, folder, seed=0, save=None, **config):
    """Save a PEFT adapter whose every trainable value is moved at random, and return its model."""
    model = model if isinstance(model, torch.nn.Module) else models.load(model)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": LINEAR, "task_type": "CAUSAL_LM"}
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        tuned = peft.get_peft_model(model, peft.LoraConfig(**settings | config))
        with torch.no_grad():
            for parameter in (p for p in tuned.parameters() if p.requires_grad):
                parameter += torch.randn(parameter.shape) * 0.05
        tuned.save_pretrained(folder, **{"save_embedding_layers": False} | (save or {}))
    return tuned.eval()


def loaded(base, adapter):
    """It fails if PEFT misses a key or leaves one unused."""
    model = base if isinstance(base, torch.nn.Module) else models.load(base)
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(model, adapter, strict_adapter_check="error").eval()


def tensors(folder):
    return safetensors_torch.load_file(folder / WEIGHTS)


def config_of(folder):
    return models.config_of(folder, CONFIG)


def save(folder, state, **config):
    models.save(folder, state, name=WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", **config}))
    return folder


def edited(source, folder, change=dict, **config):
    """A copy whose tensors went through `change`, and whose config has these fields."""
    return save(folder, change(tensors(source)), **config_of(source) | config)


def plus(base, changes):
    """The model with a known change added to each named weight."""
    model = models.load(base)
    with torch.no_grad():
        for name, change in changes.items():
            model.get_parameter(name).add_(change)
    return model


def assert_same_logits(actual, expected, base=None):
    """With `base`, also that the adapter does something."""
    actual, expected = (m if torch.is_tensor(m) else models.logits(m) for m in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert base is None or (models.logits(base) - expected).abs().max() > 0.01


# Twelve heads in four groups, whose size is not the hidden size over the heads.
NEMO_SIZES = {
    "num_hidden_layers": 4,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 10,
}
QKV = "self_attention.adapter_layer.lora_kqv_adapter"
UNFUSED_QKV = "self_attention.adapter_layer.lora_unfused_kqv_adapter"
DENSE = "self_attention.adapter_layer.lora_dense_attention_adapter"
FC1 = "mlp.adapter_layer.lora_hto4h_adapter"
UNFUSED_FC1 = "mlp.adapter_layer.lora_unfused_hto4h_adapter"
FC2 = "mlp.adapter_layer.lora_4htoh_adapter"


@dataclass
class Lora:
    """Known factors for every projection of a model, and NeMo's way of saving them."""

    config: dict  # transformers' config of the base
    canonical: bool = False
    rank: int = 8
    alpha: float = 12
    mlp: tuple = ("gate", "up")

    def __post_init__(self):
        config, generator = self.config, torch.Generator().manual_seed(1)
        self.hidden, self.heads = config["hidden_size"], config["num_attention_heads"]
        self.groups, self.layers = config["num_key_value_heads"], config["num_hidden_layers"]
        self.size = config.get("head_dim") or self.hidden // self.heads
        wide, narrow = self.heads * self.size, self.groups * self.size
        inner = config["intermediate_size"]
        outputs = {"q": wide, "k": narrow, "v": narrow, **dict.fromkeys(self.mlp, inner)}
        outputs |= {"o": self.hidden, "down": self.hidden}
        self.a, self.b = {}, {}
        for layer in range(self.layers):
            for role, rows in outputs.items():
                inputs = {"o": wide, "down": inner}.get(role, self.hidden)
                first = {"k": "q", "v": "q", "up": "gate"}.get(role)
                own = torch.randn(self.rank, inputs, generator=generator) * 0.1
                self.a[layer, role] = own if self.canonical else self.a.get((layer, first), own)
                self.b[layer, role] = torch.randn(rows, self.rank, generator=generator) * 0.1

    def changes(self, **renamed):
        """What the adapter adds to each weight of transformers' model."""
        changes = {}
        for (layer, role), a in self.a.items():
            block = "self_attn" if role in "qkvo" else "mlp"
            name = f"model.layers.{layer}.{block}.{renamed.get(role, f'{role}_proj')}.weight"
            changes[name] = self.alpha / self.rank * self.b[layer, role] @ a
        return changes

    def _share(self, layer, rank, tp):
        def a(role, axis=0):
            return self.a[layer, role].chunk(tp, axis)[rank]

        def b(role):
            return self.b[layer, role].chunk(tp)[rank]

        modules = {DENSE: (a("o", 1), b("o")), FC2: (a("down", 1), b("down"))}
        if self.canonical:
            modules |= {f"{UNFUSED_QKV}.{role}_adapter": (a(role), b(role)) for role in "qkv"}
            return modules | {f"{UNFUSED_FC1}.{r}_adapter": (a(r), b(r)) for r in self.mlp}
        by_group = [self.b[layer, role].view(self.groups, -1, self.rank) for role in "qkv"]
        modules[QKV] = a("q"), torch.cat(by_group, 1).flatten(0, 1).chunk(tp)[rank]
        return modules | {FC1: (a(self.mlp[0]), torch.cat([b(role) for role in self.mlp]))}

    def ranks(self, tp=1, pp=1, chunks=0, prefix="model.decoder"):
        """Each weight file's value, by its path."""
        files, each = {}, self.layers // (pp * (chunks or 1))
        for stage in range(pp):
            for rank in range(tp):
                nested = {
                    f"model_{chunk}": {
                        f"{prefix}.layers.{local}.{module}.{factor}.weight": tensor
                        for local in range(each)
                        for module, pair in self._share(
                            (chunk * pp + stage) * each + local, rank, tp
                        ).items()
                        for factor, tensor in zip(("linear_in", "linear_out"), pair, strict=True)
                    }
                    for chunk in range(chunks or 1)
                }
                folder = f"mp_rank_{rank:02d}/" if tp > 1 else ""
                folder = f"tp_rank_{rank:02d}_pp_rank_{stage:03d}/" if pp > 1 else folder
                files[f"{folder}model_weights.ckpt"] = nested if chunks else nested["model_0"]
        return files

    def members(self, tp=1, pp=1, chunks=0, prefix="model.decoder", tuning=None, **changes):
        variant = "canonical" if self.canonical else "nemo"
        lora = {"adapter_dim": self.rank, "alpha": self.alpha, "variant": variant} | (tuning or {})
        config = {
            "mcore_gpt": "decoder" in prefix,
            "tensor_model_parallel_size": tp,
            "pipeline_model_parallel_size": pp,
            "virtual_pipeline_model_parallel_size": chunks or None,
            "num_layers": self.layers,
            "hidden_size": self.hidden,
            "ffn_hidden_size": self.config["intermediate_size"],
            "num_attention_heads": self.heads,
            "num_query_groups": self.groups,
            "kv_channels": self.size,
            "activation": "fast-swiglu" if len(self.mlp) == 2 else "gelu",
            "peft": {"peft_scheme": "lora", "lora_tuning": lora},
        }
        return {"model_config.yaml": config | changes, **self.ranks(tp, pp, chunks, prefix)}


def pack(path, members, mode="w"):
    """A tar of configs, torch values and bytes. With no `mode`, an unpacked folder."""
    files = {name: _encoded(name, value) for name, value in members.items()}
    if mode is None:
        for name, data in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(data)
        return path
    with tarfile.open(path, mode) as archive:
        for name, data in reversed(files.items()):
            member = tarfile.TarInfo(f"./{name}")
            member.size, member.mtime = len(data), 1.5
            archive.addfile(member, io.BytesIO(data))
    return path


def _encoded(name, value):
    if name.endswith(".ckpt"):
        torch.save(value, buffer := io.BytesIO())
        return buffer.getvalue()
    return yaml.safe_dump(value).encode() if name.endswith(".yaml") else value


def unpack(path):
    """The inverse of `pack`, by tarfile, PyYAML and torch."""
    readers = {"ckpt": lambda file: torch.load(file, weights_only=True), "yaml": yaml.safe_load}
    with tarfile.open(path, "r:") as archive:
        return {
            member.name.removeprefix("./"): readers.get(member.name[-4:], lambda file: file.read())(
                archive.extractfile(member)
            )
            for member in archive
            if member.isfile()
        }
