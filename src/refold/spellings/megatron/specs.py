"""A family's arguments and tables in Megatron, made from its spelling."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from refold.model.assumptions import Assumptions, wrong_if
from refold.model.config import ABSENT, Config, Facts, rope_type
from refold.model.family import Family
from refold.model.keys import ConfigKey, int_key, written
from refold.model.mapping.config_map import ConfigMap
from refold.model.model import Model
from refold.model.rows import Rows, as_row, interleaved, only, overlay, plus, roles_in, under
from refold.model.spelling import Spelling
from refold.model.traits import Trait
from refold.spellings.megatron import keys, part_keys
from refold.spellings.megatron.cuts import LABELS
from refold.spellings.megatron.keys import MODEL
from refold.spellings.megatron.rows import LAYER, MTP_LAYER

LAYER_SPEC, GPT, SLIME, HYBRID = "layer_spec", "gpt", "slime", "hybrid"  # a `--set`, and its values
BRIDGE = "Megatron-Bridge"
HYBRID_MODEL = "core/models/hybrid/hybrid_model.py"  # the engine of a family that only it builds
# The arguments of a part, by one of its roles.
_PART_KEYS: dict[str, dict[str, ConfigKey]] = {
    "kv_down": part_keys.LATENT,
    "index_k": part_keys.INDEXER,
    "lin_q": part_keys.DELTA_NET,
    "ssm_x": part_keys.MAMBA,
    "score": {LABELS: int_key(LABELS)},
}


@dataclass(frozen=True, eq=False)
class InMegatron:
    """One family in Megatron."""

    family: Family
    spelling: Spelling

    @cached_property
    def roles(self) -> set[str]:
        """Those of the family's roles that this spelling has a row for."""
        return roles_in(only(self.spelling.rows, self.family.roles))

    @cached_property
    def config(self) -> ConfigMap:
        family, sparse = self.family, "router" in self.roles
        own = {**keys.SIZES, **keys.LAYERS, **keys.POSITIONS, **keys.WINDOWS}
        own |= part_keys.expert_count(sparse=sparse)
        if sparse:
            size = "moe_intermediate_size"
            own |= part_keys.experts(size if size in family.defaults else "intermediate_size")
        if "intermediate_size" not in family.defaults:  # Megatron wants it even with no dense MLP
            own["ffn_hidden_size"] = written(lambda f: f.get("moe_intermediate_size", ABSENT))
        own |= keys.OTHERS
        for role, part in _PART_KEYS.items():
            own |= part if role in self.roles else {}
        return ConfigMap({**own, **self.spelling.keys}, assumes=self.spelling.assumes)

    @property
    def assumes(self) -> Assumptions:
        """All that its engine assumes."""
        rotary = ROTARY_ASSUMES if "k" in self.roles else {}
        return {
            **rotary,
            **(ROUTER_ASSUMES if "router" in self.roles else {}),
            **self.spelling.assumes,
        }

    @property
    def trainer(self) -> str | None:
        """Whose layer spec it needs, if Megatron-LM does not have one."""
        return next(
            (name for name in (SLIME, BRIDGE) if self.spelling.engine.startswith(name)), None
        )

    @property
    def layer_specs(self) -> tuple[str, ...]:
        """The trainers' ways to build it that give its tensors other names, the usual first."""
        if self.spelling.engine == HYBRID_MODEL:
            return (HYBRID,)
        return (GPT, SLIME, HYBRID) if self.roles & {"lin_q", "index_k"} else (GPT, SLIME)

    def usual_layer_spec(self, *, has_towers: bool) -> str:
        """Return the default. Megatron-Bridge, which trains towers, prefers a `HybridModel`."""
        return HYBRID if has_towers and HYBRID in self.layer_specs else self.layer_specs[0]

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

    def table(
        self, *, slime: bool = False, pairs: bool = False, zero_centered: bool = False
    ) -> Rows:
        """Return the rows. The switches are those of a run that change how weights are stored."""
        family = self.family
        own = self.spelling.forms.get(SLIME, {}) if slime else {}
        stated = overlay(self.spelling.rows, own)
        in_layer = {n.removeprefix(LAYER): row for n, row in stated.items() if n.startswith(LAYER)}
        table = only({**stated, **under(MTP_LAYER, in_layer)}, family.roles)
        for name, row in table.items():
            traits = family.roles[as_row(row).roles[0]].traits
            if pairs and Trait.ROTARY in traits:
                table[name] = interleaved(row)
            # slime runs transformers' own delta net, whose norm is stored as it is there.
            if Trait.NORM in traits and ".linear_attn." not in name:
                offset = 0.0 if Trait.UNSHIFTED in traits else family.norm_offset
                table[name] = plus(table[name], offset - zero_centered)
        return table


# The families that a run may be if nothing names one, simplest first.
UNNAMED_RUNS = (
    *("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "qwen2_moe", "gpt_oss"),
    *("glm4_moe", "deepseek_v3", "deepseek_v2", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma3_text", "glm4", "minimax_m2", "deepseek_v32", "glm_moe_dsa", "deepseek_v4"),
    *("nemotron_h", "mimo_v2_flash", "gemma4_text"),
)
# What megatron-core assumes of any family. core/transformer/moe/moe_utils.py
ROUTER_ASSUMES: Assumptions = {
    "topk_group": wrong_if(
        lambda f: (
            f.get("topk_group") != f.get("n_group")
            and f["num_experts_per_tok"] // f["topk_group"] != 2
        ),
        "scores a group of experts by its best num_experts_per_tok / topk_group, and transformers "
        "by its best two, so they may choose other experts for this model",
    ),
    "norm_topk_prob": wrong_if(
        lambda f: f.get("scoring_func", "softmax") != "softmax" and f["num_experts_per_tok"] == 1,
        "does not normalise the sigmoid score of a lone expert, and transformers does",
    ),
}
ROTARY_ASSUMES: Assumptions = {
    "partial_rotary_factor": wrong_if(
        lambda f: rope_type(f.get("rope_scaling")) == "yarn" and f["partial_rotary_factor"] != 1,
        "rotates the whole of a head under YaRN, and transformers only a part",
    ),
}


@cache
def spellings_of(family: Family) -> list[InMegatron]:
    """Return a family's spellings in Megatron, or refuse one that has none."""
    family.spelling("megatron")
    return [InMegatron(family, each) for each in family.spellings("megatron")]


def in_megatron(model: Model) -> InMegatron:
    """Return the spelling in which a model is stored."""
    each = spellings_of(model.known_family)
    return next(one for one in each if not one.spelling.when or one.spelling.when(model.facts))
