"""Llamas that were released with code of their own: Yi, Baichuan, InternLM and InternLM2."""

from refold.containers.documents import Document
from refold.families.common.hf import hf_table
from refold.families.llama import BAICHUAN_ALIBI, LLAMA
from refold.job import Job
from refold.layouts.common.table_layout import Guesses, TableLayout
from refold.lazy.tensor import Tensors
from refold.mapping.config_map import ConfigMap
from refold.mapping.table import join, overlay
from refold.model.config import Config, rope_type
from refold.model.family import Family
from refold.model.model import Model
from refold.model.parts.decoder import NORMALIZED_HEAD

_NO_BIASES = {"attention_bias": False, "mlp_bias": False}
_BAICHUAN_2_VOCABULARY = 125696

YI = TableLayout(
    name="yi",
    summary="the first Yi releases, with ln1 and ln2",
    family=LLAMA,
    table=overlay(
        hf_table(LLAMA),
        {"model.layers.{layer}.ln1": "attn_norm", "model.layers.{layer}.ln2": "mlp_norm"},
    ),
    config=ConfigMap(
        defaults={"rope_theta": 5e6, "rms_norm_eps": 1e-5},
        implied={**_NO_BIASES, "rope_scaling": None},
        constants={"architectures": ["YiForCausalLM"], "model_type": "Yi"},
        carries_others=True,
    ),
    model_types=("Yi", "yi"),
    telltale="layers.0.ln2.weight",
)


class Baichuan(TableLayout):
    """No key says which generation a model is, or that the 13B has ALiBi. Its sizes do."""

    normalizes_head = True

    def holds(self, family: Family) -> bool:
        return family is BAICHUAN_ALIBI or super().holds(family)

    def read_config(
        self, native: Document, ranks: list[Tensors], where: str
    ) -> tuple[Config, Guesses]:
        stated, _ = super().read_config(native, ranks, where)
        if context := stated.pop("model_max_length", None):
            stated.setdefault("max_position_embeddings", context)
        width = (stated["hidden_size"], stated["num_attention_heads"])
        if stated["num_hidden_layers"] == 40 or width == (5120, 40):
            stated["model_type"] = BAICHUAN_ALIBI.name
        return stated, {NORMALIZED_HEAD: _looks_second_generation(stated["vocab_size"])}

    def write_config(self, model: Model, job: Job) -> Document:
        native = super().write_config(model, job)
        native["model_max_length"] = native["max_position_embeddings"]
        if model.family is BAICHUAN_ALIBI:
            del native["max_position_embeddings"]
        normalized = bool(native.pop(NORMALIZED_HEAD, False))
        if normalized != _looks_second_generation(native["vocab_size"]):
            native[NORMALIZED_HEAD] = (
                normalized  # for refold alone: Baichuan's code has no such key
            )
        return native


def _looks_second_generation(vocabulary: object) -> bool:
    """Fine-tunes add tokens, so a little more counts too. The first generation has 64,000."""
    return isinstance(vocabulary, int) and 0 <= vocabulary - _BAICHUAN_2_VOCABULARY < 2048


BAICHUAN = Baichuan(
    name="baichuan",
    summary="Baichuan 1 and 2, with a fused W_pack",
    family=LLAMA,
    table=overlay(hf_table(LLAMA), {"model.layers.{layer}.self_attn.W_pack": join("q k v")}),
    config=ConfigMap(
        required=("hidden_size", "num_attention_heads", "num_hidden_layers", "vocab_size"),
        implied={**_NO_BIASES, "rope_theta": 10000.0, "rope_scaling": None},
        derived=("num_key_value_heads", "head_dim"),
        constants={"architectures": ["BaichuanForCausalLM"], "model_type": "baichuan"},
        carries_others=True,
    ),
    model_types=("baichuan",),
    telltale="layers.0.self_attn.W_pack.weight",
)


class InternLM(TableLayout):
    """Both generations: one `bias` key for all of attention, and rope scaling by `type`."""

    def read_config(
        self, native: Document, ranks: list[Tensors], where: str
    ) -> tuple[Config, Guesses]:
        stated, _ = super().read_config(native, ranks, where)
        if "attention_bias" not in stated:
            stored = ranks[0] if ranks else ()
            stated["attention_bias"] = any(
                name.endswith((".wo.bias", ".o_proj.bias")) for name in stored
            )
        if isinstance(rotary := stated.pop("rotary", None), dict):
            dynamic = {"type": "dynamic", "factor": rotary.get("scaling_factor", 1.0)}
            stated["rope_theta"] = rotary.get("base", 10000.0)
            stated["rope_scaling"] = dynamic if rotary.get("type") == "dynamic" else None
        if isinstance(scaling := stated.get("rope_scaling"), dict) and "type" in scaling:
            stated["rope_scaling"] = scaling | {"rope_type": scaling["type"]}
        return stated, {}

    def write_config(self, model: Model, job: Job) -> Document:
        native = super().write_config(model, job)
        native["bias"] = bool(native.get("bias"))
        scaling = native.pop("rope_scaling")
        kind, factor = rope_type(scaling), (scaling or {}).get("factor")
        if self.name == "internlm2":
            known = kind in ("linear", "dynamic")
            native["rope_scaling"] = {"type": kind, "factor": factor} if known else None
        else:
            dynamic = {"type": kind, "scaling_factor": factor} if kind == "dynamic" else {}
            native["rotary"] = {"base": native.pop("rope_theta"), "type": "origin", **dynamic}
        return native


INTERNLM = InternLM(
    name="internlm",
    summary="InternLM 1, with biases in attention",
    family=LLAMA,
    table=hf_table(LLAMA),
    config=ConfigMap(
        {"bias": "attention_bias"},
        implied={"mlp_bias": False},
        derived=("num_key_value_heads", "head_dim"),
        constants={"architectures": ["InternLMForCausalLM"], "model_type": "internlm"},
        carries_others=True,
    ),
    model_types=("internlm",),
)

INTERNLM2 = InternLM(
    name="internlm2",
    summary="InternLM2 and 2.5, with wqkv grouped by key/value head",
    family=LLAMA,
    table={
        "model.tok_embeddings": "embed",
        "model.layers.{layer}.attention_norm": "attn_norm",
        "model.layers.{layer}.attention.wqkv": join("q k v", per="group"),
        "model.layers.{layer}.attention.wo": "o",
        "model.layers.{layer}.ffn_norm": "mlp_norm",
        "model.layers.{layer}.feed_forward.w1": "gate",
        "model.layers.{layer}.feed_forward.w3": "up",
        "model.layers.{layer}.feed_forward.w2": "down",
        "model.norm": "final_norm",
        "output": "head",
    },
    config=ConfigMap(
        {"bias": "attention_bias"},
        implied={"mlp_bias": False},
        derived=("head_dim",),
        constants={"architectures": ["InternLM2ForCausalLM"], "model_type": "internlm2"},
        carries_others=True,
    ),
    model_types=("internlm2",),
    telltale="layers.0.attention.wqkv.weight",
)
