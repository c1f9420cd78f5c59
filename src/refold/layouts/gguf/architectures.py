"""llama.cpp's architectures: each one's tensor names, and the facts that its code fixes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from refold.errors import RefoldError
from refold.families import cohere, gemma, gpt_oss, llama, mixtral, phi, qwen
from refold.mapping.slots import slots
from refold.mapping.table import (
    Table,
    interleaved,
    join,
    norms_plus,
    overlay,
    rows_of,
    stack,
    without,
)
from refold.model.family import Family
from refold.model.model import Model


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str  # general.architecture
    family: Family  # what it is read as
    table: Table
    also_holds: tuple[Family, ...] = ()
    older_rows: Table = field(default_factory=dict)  # in files that llama.cpp wrote or still loads
    # Its own keys, after the architecture's name: (transformers' key, llama.cpp's default).
    keys: Mapping[str, tuple[str, Any]] = field(default_factory=dict)
    implied: Mapping[str, Any] = field(default_factory=dict)
    biases: str = "q k v"  # the roles whose bias llama.cpp loads
    head: Literal["optional", "required", "tied"] = "optional"
    window_period: int = 0  # all but the last of each so many layers have a sliding window
    large_layers: int = 0  # at this depth it scales queries by hidden size / heads, not head size
    qk_norm_layers: int = 0  # from this depth on it has norms on q and k, and otherwise none
    rope_factors: tuple[str, ...] = ()  # the kinds of rope scaling that it takes as tensors
    own_head_size: bool = True  # whether heads may add up to other than the hidden size
    pre_tokenizer: str | None = None  # the name that it prefers, of several for one definition

    def holds(self, family: Family | None) -> bool:
        return family in (self.family, *self.also_holds)

    def table_for(self, names: Collection[str], model: Model) -> Table:
        """The table that a file with these tensors follows."""
        keys = [key for key in model.implied_keys() if key.layer == 0] if self.older_rows else []
        older = slots(self.older_rows, keys, model.geometry, model.layers)
        found = any(slot.name in names for slot in older)
        return overlay(self.table, self.older_rows) if found else self.table


# Rotary pairs lie half a head apart, as in transformers.
_PLAIN: Table = {
    "token_embd": "embed",
    "blk.{layer}.attn_norm": "attn_norm",
    "blk.{layer}.attn_q": "q",
    "blk.{layer}.attn_k": "k",
    "blk.{layer}.attn_v": "v",
    "blk.{layer}.attn_output": "o",
    "blk.{layer}.ffn_norm": "mlp_norm",
    "blk.{layer}.ffn_gate": "gate",
    "blk.{layer}.ffn_up": "up",
    "blk.{layer}.ffn_down": "down",
    "output_norm": "final_norm",
    "output": "head",
}
_INTERLEAVED: Table = {
    **_PLAIN,
    "blk.{layer}.attn_q": interleaved("q"),
    "blk.{layer}.attn_k": interleaved("k"),
}
_QK_NORMS: Table = {"blk.{layer}.attn_q_norm": "q_norm", "blk.{layer}.attn_k_norm": "k_norm"}
_POST_NORMS: Table = {
    "blk.{layer}.post_attention_norm": "attn_out_norm",
    "blk.{layer}.post_ffw_norm": "mlp_out_norm",
}
_FUSED_QKV: Table = {"blk.{layer}.attn_qkv": join("q k v")}
_EXPERTS: Table = {
    "blk.{layer}.ffn_gate_inp": "router",
    "blk.{layer}.ffn_gate_exps": stack("expert_gate"),
    "blk.{layer}.ffn_up_exps": stack("expert_up"),
    "blk.{layer}.ffn_down_exps": stack("expert_down"),
}

WINDOW = "attention.sliding_window"
_EXPERT_KEYS = {
    "expert_count": ("num_local_experts", None),
    "expert_used_count": ("num_experts_per_tok", None),
}
_EXPERT_SIZE = "expert_feed_forward_length"


LLAMA = Architecture(
    "llama",
    llama.LLAMA,
    _INTERLEAVED,
    also_holds=(llama.MISTRAL,),
    biases="q k v o gate up down",
    rope_factors=("llama3", "longrope"),
)
MIXTRAL = Architecture(
    "llama",
    mixtral.MIXTRAL,
    {**without(_INTERLEAVED, "gate up down"), **_EXPERTS},
    older_rows={
        "blk.{layer}.ffn_gate.{expert}": "expert_gate",
        "blk.{layer}.ffn_up.{expert}": "expert_up",
        "blk.{layer}.ffn_down.{expert}": "expert_down",
    },
    keys=_EXPERT_KEYS,
    rope_factors=LLAMA.rope_factors,
)
BAICHUAN = Architecture(
    "baichuan", llama.BAICHUAN_ALIBI, _INTERLEAVED, head="required", own_head_size=False
)
GEMMA = Architecture("gemma", gemma.GEMMA, norms_plus(_PLAIN, 1.0), head="tied")
GEMMA2 = Architecture(
    "gemma2",
    gemma.GEMMA2,
    norms_plus({**_PLAIN, **_POST_NORMS}, 1.0),
    keys={
        WINDOW: ("sliding_window", 4096),
        "attn_logit_softcapping": ("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": ("final_logit_softcapping", 30.0),
    },
    head="tied",
    window_period=2,
    large_layers=46,
)
GEMMA3 = Architecture(
    "gemma3",
    gemma.GEMMA3,
    norms_plus({**_PLAIN, **_POST_NORMS, **_QK_NORMS}, 1.0),
    keys={
        WINDOW: ("sliding_window", None),
        "rope.freq_base_swa": ("rope_local_base_freq", 10000.0),
        "final_logit_softcapping": ("final_logit_softcapping", None),
    },
    window_period=6,
    large_layers=62,
)
COMMAND_R = Architecture(
    "command-r",
    cohere.COHERE,
    {
        **without(_INTERLEAVED, "mlp_norm"),
        "blk.{layer}.attn_q_norm": rows_of(interleaved("q_norm"), "freq half"),
        "blk.{layer}.attn_k_norm": rows_of(interleaved("k_norm"), "freq half"),
    },
    keys={"logit_scale": ("logit_scale", 1.0)},
    head="tied",
    qk_norm_layers=64,
    own_head_size=False,
    pre_tokenizer="command-r",
)
PHI2 = Architecture(
    "phi2",
    phi.PHI,
    without(_PLAIN, "mlp_norm gate"),
    older_rows=_FUSED_QKV,
    biases="attn_norm q k v o up down final_norm head",
    head="required",
    own_head_size=False,
    pre_tokenizer="phi-2",
)
PHI3 = Architecture(
    "phi3",
    phi.PHI3,
    overlay(_PLAIN, {**_FUSED_QKV, "blk.{layer}.ffn_up": join("gate up")}),
    keys={
        WINDOW: ("sliding_window", None),
        "rope.scaling.original_context_length": ("original_max_position_embeddings", 4096),
    },
    rope_factors=("longrope",),
    own_head_size=False,
    pre_tokenizer="dbrx",
)
QWEN2 = Architecture("qwen2", qwen.QWEN2, _PLAIN, own_head_size=False)
QWEN3 = Architecture("qwen3", qwen.QWEN3, {**_PLAIN, **_QK_NORMS})
QWEN3_MOE = Architecture(
    "qwen3moe",
    qwen.QWEN3_MOE,
    {**without(_PLAIN, "gate up down"), **_QK_NORMS, **_EXPERTS},
    keys={**_EXPERT_KEYS, _EXPERT_SIZE: ("moe_intermediate_size", None)},
    implied={"norm_topk_prob": True},
)
GPT_OSS = Architecture(
    "gpt-oss",
    gpt_oss.GPT_OSS,
    {
        **without(_PLAIN, "mlp_norm gate up down"),
        "blk.{layer}.attn_sinks": "sinks",
        "blk.{layer}.post_attention_norm": "mlp_norm",
        **_EXPERTS,
    },
    keys={
        WINDOW: ("sliding_window", 128),
        **_EXPERT_KEYS,
        _EXPERT_SIZE: ("intermediate_size", None),
    },
    biases="q k v o router expert_gate expert_up expert_down",
    head="required",
    window_period=2,
)
# llama.cpp's own names for two dialects of Llama. refold reads them, and writes `llama`.
BAICHUAN_7B = Architecture("baichuan", llama.LLAMA, _INTERLEAVED, head="required")
INTERNLM2 = Architecture("internlm2", llama.LLAMA, _INTERLEAVED, head="required")

# The first for a family is the one that is written.
ARCHITECTURES = (
    *(LLAMA, MIXTRAL, BAICHUAN, GEMMA, GEMMA2, GEMMA3, COMMAND_R, PHI2, PHI3),
    *(QWEN2, QWEN3, QWEN3_MOE, GPT_OSS, BAICHUAN_7B, INTERNLM2),
)
ALIBI_LAYERS = 40  # how llama.cpp tells Baichuan-13B from 7B


def architecture_for(family: Family) -> Architecture | None:
    return next((a for a in ARCHITECTURES if a.holds(family)), None)


def architecture_of(model: Model) -> Architecture:
    """The one that this model is written as."""
    family = model.known_family
    if architecture := architecture_for(family):
        return architecture
    raise RefoldError(f"The gguf layout cannot hold a {family.name} model.")


def architecture_named(name: object, *, sparse: bool, layers: object) -> Architecture | None:
    if name == BAICHUAN.name:
        return BAICHUAN if layers == ALIBI_LAYERS else BAICHUAN_7B
    return next((a for a in ARCHITECTURES if (a.name, a.family.sparse) == (name, sparse)), None)
