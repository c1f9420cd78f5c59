"""A family's spelling in `hf`, and the names that most of transformers' models share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache

from refold.model.config import Config
from refold.model.family import Family, Switches
from refold.model.mapping.table import Rows, Table, join, only, overlay, roles_in, stack, under
from refold.model.part import Formula, Parts

LAYER = "model.layers.{layer}."
ATTENTION, MLP = f"{LAYER}self_attn.", f"{LAYER}mlp."
ATTENTION_BIAS: Switches = {"q k v o": "attention_bias"}
LLAMA_BIASES: Switches = {**ATTENTION_BIAS, "gate up down": "mlp_bias"}

USUAL_ROWS: Table = {
    "model.embed_tokens": "embed",
    "model.layers.{layer}.input_layernorm": "attn_norm",
    "model.layers.{layer}.self_attn.q_proj": "q",
    "model.layers.{layer}.self_attn.k_proj": "k",
    "model.layers.{layer}.self_attn.v_proj": "v",
    "model.layers.{layer}.self_attn.q_norm": "q_norm",
    "model.layers.{layer}.self_attn.k_norm": "k_norm",
    "model.layers.{layer}.self_attn.q_a_proj": "q_down",
    "model.layers.{layer}.self_attn.q_a_layernorm": "q_down_norm",
    "model.layers.{layer}.self_attn.q_b_proj": "q_up",
    "model.layers.{layer}.self_attn.kv_a_proj_with_mqa": join("kv_down k_rope"),
    "model.layers.{layer}.self_attn.kv_a_layernorm": "kv_down_norm",
    "model.layers.{layer}.self_attn.kv_b_proj": join("k_up v_up", per="head"),
    "model.layers.{layer}.self_attn.o_proj": "o",
    "model.layers.{layer}.post_attention_layernorm": "mlp_norm",
    "model.layers.{layer}.post_feedforward_layernorm": "mlp_out_norm",
    "model.layers.{layer}.mlp.gate_proj": "gate",
    "model.layers.{layer}.mlp.up_proj": "up",
    "model.layers.{layer}.mlp.down_proj": "down",
    "model.layers.{layer}.mlp.gate": "router",
    "model.layers.{layer}.mlp.gate.e_score_correction_bias{|}": "selection_bias",
    "model.layers.{layer}.mlp.shared_experts.gate_proj": "shared_gate",
    "model.layers.{layer}.mlp.shared_experts.up_proj": "shared_up",
    "model.layers.{layer}.mlp.shared_experts.down_proj": "shared_down",
    "model.layers.{layer}.embed_tokens": "next_embed",
    "model.layers.{layer}.enorm": "next_embed_norm",
    "model.layers.{layer}.hnorm": "next_hidden_norm",
    "model.layers.{layer}.eh_proj": "next_join",
    "model.layers.{layer}.shared_head.norm": "next_final_norm",
    "model.layers.{layer}.shared_head.head": "next_head",
    "model.norm": "final_norm",
    "lm_head": "head",
}
OUTPUT_NORMS: Table = {
    "model.layers.{layer}.post_attention_layernorm": "attn_out_norm",
    "model.layers.{layer}.pre_feedforward_layernorm": "mlp_norm",
}
SPLIT_EXPERTS: Table = {
    "model.layers.{layer}.mlp.experts.{expert}.gate_proj": "expert_gate",
    "model.layers.{layer}.mlp.experts.{expert}.up_proj": "expert_up",
    "model.layers.{layer}.mlp.experts.{expert}.down_proj": "expert_down",
}
FUSED_EXPERTS: Table = {
    "model.layers.{layer}.mlp.experts.gate_up_proj{|}": stack(join("expert_gate expert_up")),
    "model.layers.{layer}.mlp.experts.down_proj{|}": stack("expert_down"),
}
USUAL_EXPERTS: Mapping[str, Table] = {"split": SPLIT_EXPERTS, "fused": FUSED_EXPERTS}


def experts_under(module: str, names: str = "gate_proj up_proj down_proj") -> Mapping[str, Table]:
    """Return the usual forms in another module of a layer, with these names for a split expert."""
    place = f"{LAYER}{module}."
    split = dict(zip(names.split(), SPLIT_EXPERTS.values(), strict=True))
    fused = {name.replace(MLP, place): row for name, row in FUSED_EXPERTS.items()}
    return {"split": under(f"{place}experts.{{expert}}.", split), "fused": fused}


@dataclass(frozen=True, eq=False)
class Head:
    """What another class of a family has in place of the language head."""

    ending: str  # of that class's name
    parts: Parts = ()
    rows: Table = field(default_factory=dict)
    biases: Switches = field(default_factory=dict)
    defaults: Config = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class InHf:
    rows: Table = field(default_factory=dict)  # where they differ from the usual ones
    # The forms of its experts, the released one first. One named as a `--quant` holds that type.
    experts: Mapping[str, Table] = field(default_factory=lambda: USUAL_EXPERTS)
    loadable_forms: tuple[str, ...] = ("fused", "split")  # those that transformers reads
    bare_form: str | None = None  # the only one that it reads outside a multimodal model
    older: tuple[Table, ...] = ()  # rows that transformers once wrote in place of others
    prediction_prefix: str | None = None  # of its prediction layers, if not that of other layers
    warnings: Mapping[str, Formula] = field(default_factory=dict)  # each with its test of the facts
    unloadable: str | None = None  # why stock transformers has no class for it
    only_wrapped: bool = False  # transformers has a head for it only inside a multimodal model
    # Modules whose weight is saved as `shard_0`, `shard_1`..., each with the fact that counts them.
    chunked: Mapping[str, str] = field(default_factory=dict)
    # Given a layer's facts, the lists of whole numbers that it stores, by name.
    numbers: Callable[[Config], Mapping[str, list[int]]] | None = None
    # Given a config and its facts, respells what the class would not read under the flat keys.
    saved: Callable[[Config, Config], Config] = lambda config, _: config
    heads: tuple[Head, ...] = ()  # its other heads, if they are not those that decoders share
    classes: tuple[str, ...] = ()  # other classes that have the language head
    # These three are set in a family that was made from the `plain` one, with another head.
    head: Head | None = None
    plain: Family | None = None
    left_off: str = ""  # the start of the plain family's names, which a base model lacks


def in_hf(family: Family) -> InHf:
    return family.spelling(InHf) or InHf()


def root_of(family: Family) -> str:
    """Return the start of the names of the base model inside a class that has a head."""
    rows = only(overlay(USUAL_ROWS, in_hf(family).rows), ["embed"])
    return next(iter(rows)).partition(".")[0] + "."


def expert_forms(family: Family) -> list[str]:
    return list(in_hf(family).experts) if family.sparse else []


@cache
def hf_table(family: Family, form: str | None = None, older: int | None = None) -> Table:
    """Return a family's table, with experts in this form, and perhaps in an older spelling."""
    spelling = in_hf(family)
    rows: Rows = overlay(USUAL_ROWS, spelling.rows)
    if family.sparse:
        rows = overlay(rows, spelling.experts[form or next(iter(spelling.experts))])
    if older is not None:
        rows = overlay(rows, spelling.older[older])
    if prefix := spelling.prediction_prefix:
        in_layers = {n.removeprefix(LAYER): row for n, row in rows.items() if n.startswith(LAYER)}
        own = roles_in({name: row for name, row in rows.items() if "{prediction" in name})
        rows = under(prefix, only(in_layers, family.layer_roles - own)) | rows
    rows = only(overlay(rows, spelling.head.rows if spelling.head else {}), family.roles)
    return {name.removeprefix(spelling.left_off): row for name, row in rows.items()}


def hf_tables(family: Family) -> list[tuple[str | None, Table]]:
    """Return every table that a checkpoint of this family may follow, with its form of experts."""
    forms: list[str | None] = [*expert_forms(family)] or [None]
    spellings = (None, *range(len(in_hf(family).older)))
    return [(form, hf_table(family, form, older)) for older in spellings for form in forms]
