"""Which families Megatron holds: those whose parts and facts one of these spellings states."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from refold.basics.errors import RefoldError
from refold.families.common.hf import LAYER, hf_table
from refold.families.dialects.megatron import keys, part_keys, rows
from refold.families.dialects.megatron.cuts import NORM_ACROSS_HEADS
from refold.families.dialects.megatron.keys import MODEL, Keys, has, switch, unheld
from refold.model.config import ABSENT, Config, rope_type
from refold.model.facts import differences
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, ConfigMap, Facts, whole, written
from refold.model.mapping.table import Rows, Table, as_row, interleaved, only, overlay, plus
from refold.model.model import Model
from refold.model.part import Formula, Parts, chosen, every
from refold.model.parts import decoder, feed_forward, norms
from refold.model.parts.attention import attention, latent_attention
from refold.model.parts.positions import FULL, ROTARY, SLIDING
from refold.model.parts.recurrent import GATED_DELTA_NET
from refold.model.roles import Key
from refold.model.traits import Trait

SLIME, BRIDGE, HYBRID = "slime", "Megatron-Bridge", "hybrid"
_PARTS: Parts = (
    (decoder.EMBEDDING, norms.ATTN_NORM, norms.MLP_NORM, norms.FINAL_NORM, decoder.HEAD),
    (attention(qk_norm="shared", gate=True, sinks=True), latent_attention(), GATED_DELTA_NET),
    (feed_forward.mlp(), feed_forward.experts(selection_bias=True)),
    (feed_forward.shared_expert(1), feed_forward.SHARED_WEIGHT),
    (decoder.PREDICTION_INPUT, decoder.PREDICTION_OUTPUT),
)
_ALWAYS = ("embed", "attn_norm", "o", "mlp_norm", "final_norm", "head")
# Facts that configs spell in several ways. They are compared once they have been read back.
_RESTATED = ("rope_scaling", "sliding_window", "layer_types", "partial_rotary_factor")
_GATED = {"up": "gate", "expert_up": "expert_gate", "shared_up": "shared_gate"}


@dataclass(frozen=True, eq=False)
class InMegatron:
    """`GPTModel` with one layer spec. All but `read_as` add to what megatron-core has itself."""

    read_as: tuple[str, ...]  # the families that a run may be if nothing names one, simplest first
    parts: Parts = ()  # which a family must have
    rows: Table = field(default_factory=dict)  # in a layer
    keys: Keys = field(default_factory=dict)
    implied: Facts = field(default_factory=dict)
    slime_rows: Table = field(default_factory=dict)  # where slime's spec has other names
    served: Mapping[str, Formula] = field(default_factory=dict)  # keys that only remote code reads
    trainer: str | None = None  # whose spec it is, if Megatron-LM does not have it

    def has_parts_of(self, family: Family) -> bool:
        """Whether it has each role of the family, with the same axes, and needs no other."""
        own = [role for part in every(self.parts) for role in part.roles.items()]
        usual = [role for part in every(_PARTS) for role in part.roles.items()]
        held = {(name, p.outputs, p.inputs) for name, p in (*own, *usual)}
        roles = family.roles
        needed = {*_ALWAYS, *(gate for up, gate in _GATED.items() if up in roles)}
        return (
            roles.keys() >= needed
            and ROTARY in family.parts
            and all(roles.get(name) == pattern for name, pattern in own)
            and all((name, p.outputs, p.inputs) in held for name, p in roles.items())
        )


@dataclass(frozen=True, eq=False)
class Spelling:
    """One family in Megatron."""

    family: Family
    spec: InMegatron

    @cached_property
    def config(self) -> ConfigMap:
        family = self.family
        own = {**keys.SIZES, **keys.LAYERS, **keys.POSITIONS, **keys.WINDOWS}
        own |= part_keys.EXPERT_COUNT
        if family.sparse:
            size = "moe_intermediate_size"
            own |= part_keys.experts(size if size in family.defaults else "intermediate_size")
        if "intermediate_size" not in family.defaults:  # Megatron wants it even with no dense MLP
            own["ffn_hidden_size"] = written(lambda f: f.get("moe_intermediate_size", ABSENT))
        own |= keys.OTHERS
        own |= part_keys.LATENT if "kv_down" in family.roles else {}
        own |= part_keys.DELTA_NET if "lin_q" in family.roles else {}
        return ConfigMap(own | self.spec.keys, implied=self.spec.implied)

    @property
    def layer_specs(self) -> tuple[str, ...]:
        """The trainers' ways to build it that give its tensors other names."""
        if "lin_q" in self.family.roles:
            return "gpt", SLIME, HYBRID
        return "gpt", SLIME

    def arguments(self, model: Model) -> dict[str, Any]:
        """Return the arguments that describe a model, under megatron-core's names."""
        family = self.family
        # A config may carry keys that this family's code never reads.
        read = {*family.known_facts, *(key for part in family.parts for key in part.neutral)}
        facts = {key: value for key, value in model.facts.items() if key in read}
        return self.config.values(facts | family.code | {MODEL: model})

    def facts(self, arguments: dict[str, Any], where: str, usual: Facts | None = None) -> Config:
        """Return the facts that a run's arguments state. `usual` has those that they need."""
        family = self.family
        known = {**family.defaults, **(usual or {}), **keys.PLAIN, **family.code}
        return self.config.read(arguments, where, known)

    def served(self, facts: Config) -> Config:
        """Return the keys that transformers does without, and remote code and vLLM do not."""
        routing = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
        own = {key: formula(facts) for key, formula in self.spec.served.items()}
        return own | (routing if {"kv_down", "selection_bias"} <= self.family.roles.keys() else {})

    def misstated(self, model: Model) -> list[tuple[str, Any, Any]]:
        """Return (fact, its value, what Megatron would compute) wherever the two differ.

        So a fact that no argument states is among them, even if it has its family's default.
        """
        stated = {**keys.PLAIN, **self.facts(self.arguments(model), "The megatron layout")}
        maths = {"scoring_func": keys.PLAIN["scoring_func"]} | model.maths
        needed = ("rms_norm_eps", "rope_theta", *(["norm_topk_prob"] if self.family.sparse else []))
        fixed = self.spec.implied.keys() - self.family.defaults.keys()
        compared = [
            key
            for key in dict.fromkeys((*maths, *needed, *fixed))
            if key not in _RESTATED or (key != "layer_types" and isinstance(maths[key], list))
        ]
        sides = ({key: side.get(key) for key in compared} for side in (maths, stated))
        return [*differences(*sides), *self._unrotated(model)]

    def _unrotated(self, model: Model) -> list[tuple[str, Any, Any]]:
        for layer in range(model.layers):
            seen = chosen(self.family.tower.layer, model.facts | {"layer": layer})
            if model.geometry.get(Key("o", layer)) and all(part is not ROTARY for part, _ in seen):
                return [(f"rotary positions in layer {layer}", False, True)]
        return []

    def table(
        self, *, slime: bool = False, pairs: bool = False, zero_centered: bool = False
    ) -> Rows:
        """Return the rows. The switches are those of a run that change how weights are stored."""
        family = self.family
        in_layer = overlay(rows.USUAL, self.spec.rows)
        for role, changes in rows.WITH_ROLE.items():
            in_layer = overlay(in_layer, changes) if role in family.roles else in_layer
        borrowed = self._borrowed_rows() if slime else {}
        in_layer = overlay(in_layer, {**self.spec.slime_rows, **borrowed} if slime else {})
        table = only({**rows.ENDS, **rows.in_layers(in_layer)}, family.roles)
        for name, row in table.items():
            traits = family.roles[as_row(row).roles[0]].traits
            if pairs and Trait.ROTARY in traits:
                table[name] = interleaved(row)
            if Trait.NORM in traits and not name.endswith(tuple(borrowed)):
                offset = 0.0 if Trait.UNSHIFTED in traits else family.norm_offset
                table[name] = plus(table[name], offset - zero_centered)
        return table

    def _borrowed_rows(self) -> Rows:
        """slime runs transformers' own delta net, so it has the names and orders of `hf`."""
        own = only(hf_table(self.family), GATED_DELTA_NET.roles).items()
        in_layer = ((name, row) for name, row in own if name.startswith(LAYER))
        return {f"self_attention.{name.removeprefix(LAYER)}": row for name, row in in_layer}


CORE = InMegatron(
    (
        *("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "qwen2_moe", "gpt_oss"),
        *("glm4_moe", "deepseek_v3", "deepseek_v2", "qwen3_5_text", "qwen3_5_moe_text"),
    )
)


def _sliding_runs(pattern: Any, facts: Facts) -> Config:
    if isinstance(pattern[0], str):
        return {"layer_types": [kind for kind, _ in zip(pattern, keys.layers(facts), strict=True)]}
    local, period = pattern[0], sum(pattern)
    return {"layer_types": [SLIDING if n % period < local else FULL for n in keys.layers(facts)]}


def _two_bases(bases: Any, _: Facts) -> Config:
    return dict(zip(("rope_local_base_freq", "rope_theta"), map(float, bases), strict=True))


def _query_scalar(scale: Any, _: Facts) -> Config:
    scalar = scale**-2
    return {_SCALAR: round(scalar) if math.isclose(scalar, round(scalar)) else scalar}


_OUTPUT_NORMS = (norms.ATTN_OUT_NORM, norms.MLP_OUT_NORM)
_SCALAR, _TANH_GELU = "query_pre_attn_scalar", "gelu_pytorch_tanh"
GEMMA3 = InMegatron(
    ("gemma3_text",),
    (_OUTPUT_NORMS, attention(qk_norm="shared")),
    {
        "self_attention.linear_proj.post_layernorm": "attn_out_norm",
        "mlp.linear_fc2.post_layernorm": "mlp_out_norm",
    },
    {
        "rotary_base": ConfigKey(
            "rope_theta",
            encode=lambda facts: (facts.get("rope_local_base_freq"), facts["rope_theta"]),
            decode=_two_bases,
        ),
        **keys.activation("fast_gelu", _TANH_GELU),
        **unheld("seq_len_interpolation_factor window_attn_skip_freq"),
        "rope_scaling_factor": ConfigKey(
            "rope_scaling",
            encode=lambda facts: (facts["rope_scaling"] or {}).get("factor", 1.0),
            decode=lambda x, _: keys.scaled("linear", factor=x) if x != 1 else {},
        ),
        "window_size": whole("sliding_window"),
        "interleaved_attn_pattern": ConfigKey("layer_types", decode=_sliding_runs),
        "softmax_scale": ConfigKey(
            _SCALAR,
            encode=lambda facts: 1 / math.sqrt(facts[_SCALAR]) if _SCALAR in facts else ABSENT,
            decode=_query_scalar,
        ),
    },
    {"embedding_scale": "sqrt(hidden_size)", "use_bidirectional_attention": False}
    | {"hidden_activation": _TANH_GELU},
    trainer=BRIDGE,
)
GLM4 = InMegatron(
    ("glm4",),
    _OUTPUT_NORMS,
    {"post_self_attn_layernorm": "attn_out_norm", "post_mlp_layernorm": "mlp_out_norm"},
    switch("post_self_attn_layernorm", has("attn_out_norm"))
    | switch("post_mlp_layernorm", has("mlp_out_norm")),
    trainer=SLIME,
)
MINIMAX_M2 = InMegatron(
    ("minimax_m2",),
    (attention(qk_norm="all heads"), feed_forward.SIGMOID_EXPERTS),
    keys={NORM_ACROSS_HEADS: written(True)},
    implied={"qk_norm": "all heads"},
    served={"rotary_dim": lambda facts: int(facts["head_dim"] * facts["partial_rotary_factor"])},
    slime_rows={"self_attention.q_norm": "q_norm", "self_attention.k_norm": "k_norm"},
    trainer=BRIDGE,
)
SPECS = (CORE, GEMMA3, GLM4, MINIMAX_M2)
OTHER_MATHS: Mapping[str, Formula] = {  # each with its test of a model's maths
    "megatron-core scores a group of experts by its best num_experts_per_tok / topk_group, and "
    "transformers by its best two, so they may choose other experts for this model.": lambda m: (
        m.get("topk_group") != m.get("n_group") and m["num_experts_per_tok"] // m["topk_group"] != 2
    ),
    "transformers normalises the sigmoid score of a lone expert, and megatron-core does not.": (
        lambda m: m.get("scoring_func") == "sigmoid" and m["num_experts_per_tok"] == 1
    ),
    "Under YaRN megatron-core rotates the whole of a head, and transformers only a part.": (
        lambda m: rope_type(m.get("rope_scaling")) == "yarn" and m["partial_rotary_factor"] != 1
    ),
}


@cache
def spelling_of(family: Family) -> Spelling | None:
    """Return a family's spelling, if one has all of its parts and can state all of its facts."""
    for spelling in (Spelling(family, spec) for spec in SPECS if spec.has_parts_of(family)):
        with suppress(RefoldError, LookupError):  # it lacks a fact that an argument needs
            if not spelling.misstated(Model(family, {})):
                return spelling
    return None
