"""The names that most of transformers' models share, and a family's tables in `hf`."""

from collections.abc import Mapping
from functools import cache

from refold.model.assumptions import Assumptions, wrong_if
from refold.model.family import Family
from refold.model.rows import Rows, Table, interleaved, join, only, roles_in, shared, stack, under
from refold.model.spelling import Spelling

LAYER = "model.layers.{layer}."
# A spelling's assumptions see these among the facts.
EXPERT_FORM, WRAPPED = "_experts", "_wrapped"
PACKED = "int4 int8 nvfp4"  # the types of `--quant` whose modules have no `weight`

DECODER = shared(
    {
        "model.embed_tokens": "embed",
        "model.layers.{layer}.input_layernorm": "attn_norm",
        "model.layers.{layer}.self_attn.q_proj": "q",
        "model.layers.{layer}.self_attn.k_proj": "k",
        "model.layers.{layer}.self_attn.v_proj": "v",
        "model.layers.{layer}.self_attn.q_norm": "q_norm",
        "model.layers.{layer}.self_attn.k_norm": "k_norm",
        "model.layers.{layer}.self_attn.o_proj": "o",
        "model.layers.{layer}.post_attention_layernorm": "mlp_norm",
        "model.layers.{layer}.post_feedforward_layernorm": "mlp_out_norm",
        "model.layers.{layer}.mlp.gate_proj": "gate",
        "model.layers.{layer}.mlp.up_proj": "up",
        "model.layers.{layer}.mlp.down_proj": "down",
        "model.norm": "final_norm",
        "lm_head": "head",
    }
)
OUTPUT_NORMS = shared(
    {
        "model.layers.{layer}.post_attention_layernorm": "attn_out_norm",
        "model.layers.{layer}.pre_feedforward_layernorm": "mlp_norm",
    }
)
INTERLEAVED_QK = shared(
    {
        "model.layers.{layer}.self_attn.q_proj": interleaved("q"),
        "model.layers.{layer}.self_attn.k_proj": interleaved("k"),
    }
)
ROUTER = shared(
    {
        "model.layers.{layer}.mlp.gate": "router",
        "model.layers.{layer}.mlp.gate.e_score_correction_bias{|}": "selection_bias",
    }
)
SHARED_EXPERTS = shared(
    {
        "model.layers.{layer}.mlp.shared_experts.gate_proj": "shared_gate",
        "model.layers.{layer}.mlp.shared_experts.up_proj": "shared_up",
        "model.layers.{layer}.mlp.shared_experts.down_proj": "shared_down",
    }
)
SPLIT_EXPERTS = shared(
    {
        "model.layers.{layer}.mlp.experts.{expert}.gate_proj": "expert_gate",
        "model.layers.{layer}.mlp.experts.{expert}.up_proj": "expert_up",
        "model.layers.{layer}.mlp.experts.{expert}.down_proj": "expert_down",
    }
)
FUSED_EXPERTS = shared(
    {
        "model.layers.{layer}.mlp.experts.gate_up_proj{|}": stack(join("expert_gate expert_up")),
        "model.layers.{layer}.mlp.experts.down_proj{|}": stack("expert_down"),
    }
)
EXPERT_FORMS: Mapping[str, Table] = {"split": SPLIT_EXPERTS, "fused": FUSED_EXPERTS}
# What an MTP layer has besides the tensors of any other. It is numbered after the last.
MTP = shared(
    {
        "model.layers.{layer}.embed_tokens": "next_embed",
        "model.layers.{layer}.enorm": "next_embed_norm",
        "model.layers.{layer}.hnorm": "next_hidden_norm",
        "model.layers.{layer}.eh_proj": "next_join",
        "model.layers.{layer}.shared_head.norm": "next_final_norm",
        "model.layers.{layer}.shared_head.head": "next_head",
    }
)

NO_SPLIT_EXPERTS: Assumptions = {
    "experts": wrong_if(
        lambda facts: facts[EXPERT_FORM] == "split",
        "cannot load this model's experts when they are split, and gives them random weights "
        "without failing",
    )
}
ONLY_WRAPPED: Assumptions = {
    "towers": wrong_if(
        lambda facts: not facts[WRAPPED],
        "loads this family only inside its multimodal model, and the source lacks the other "
        "towers. Give the model that has them to --base",
    )
}
_USUAL = Spelling(rows=DECODER)  # the names of a family that transformers lacks


def in_hf(family: Family) -> Spelling:
    return next(iter(family.spellings("hf")), _USUAL)


def root_of(family: Family) -> str:
    """Return the start of the names of the base model inside a class that has a head."""
    return next(iter(only(in_hf(family).rows, ["embed"]))).partition(".")[0] + "."


def left_off(family: Family) -> str:
    """Return the start of the usual names that this class lacks, as a base model does."""
    return root_of(family) if family.head and family.head.ending == "Model" else ""


def expert_forms(family: Family) -> list[str]:
    return list(in_hf(family).forms)


@cache
def hf_table(family: Family, form: str | None = None, older: int | None = None) -> Table:
    """Return a family's table, with experts in this form, and perhaps in an older spelling."""
    spelling = in_hf(family)
    rows = Rows(spelling.rows)
    if spelling.forms:
        rows = rows | spelling.forms[form or next(iter(spelling.forms))]
    if older is not None:
        rows = rows | spelling.older[older]
    if prefix := spelling.mtp_prefix:
        in_layers = {n.removeprefix(LAYER): row for n, row in rows.items() if n.startswith(LAYER)}
        own = roles_in({name: row for name, row in rows.items() if "{mtp" in name})
        rows = Rows({**under(prefix, only(in_layers, family.layer_roles - own)), **rows})
    rows = only(rows | (family.head.rows if family.head else {}), family.roles)
    return {name.removeprefix(left_off(family)): row for name, row in rows.items()}


def loaded_table(family: Family, form: str | None) -> Table:
    """Return the table of a model's `state_dict()`, whose names transformers may have changed."""
    return hf_table(family, form, -1 if in_hf(family).state_dict == "older" else None)


def hf_tables(family: Family) -> list[tuple[str | None, Table]]:
    """Return every table that a checkpoint of this family may follow, with its form of experts."""
    forms: list[str | None] = [*expert_forms(family)] or [None]
    spellings = (None, *range(len(in_hf(family).older)))
    return [(form, hf_table(family, form, older)) for older in spellings for form in forms]
