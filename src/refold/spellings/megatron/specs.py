"""A family's arguments and tables in Megatron, made from its spelling."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from refold.model.assumptions import Assumptions, assumed_facts, wrong_if
from refold.model.config import ABSENT, Config, Facts, rope_type
from refold.model.facts import differences
from refold.model.family import Family
from refold.model.keys import written
from refold.model.mapping.config_map import ConfigMap
from refold.model.model import Model
from refold.model.part import chosen
from refold.model.parts.positions import ROTARY
from refold.model.roles import Key
from refold.model.rows import Rows, as_row, interleaved, only, overlay, plus, under
from refold.model.spelling import Spelling
from refold.model.traits import Trait
from refold.spellings.megatron import keys, part_keys
from refold.spellings.megatron.keys import MODEL
from refold.spellings.megatron.rows import LAYER, MTP_LAYER

SLIME, BRIDGE, HYBRID = "slime", "Megatron-Bridge", "hybrid"
# Facts that configs spell in several ways. They are compared once they have been read back.
_RESTATED = ("rope_scaling", "sliding_window", "layer_types", "partial_rotary_factor")


@dataclass(frozen=True, eq=False)
class InMegatron:
    """One family in Megatron."""

    family: Family
    spelling: Spelling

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
        return ConfigMap({**own, **self.spelling.keys}, assumes=self.spelling.assumes)

    @property
    def trainer(self) -> str | None:
        """Whose layer spec it needs, if Megatron-LM does not have one."""
        return next(
            (name for name in (SLIME, BRIDGE) if self.spelling.engine.startswith(name)), None
        )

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

    def misstated(self, model: Model) -> list[tuple[str, Any, Any]]:
        """Return (fact, its value, what Megatron would compute) wherever the two differ.

        So a fact that no argument states is among them, even if it has its family's default.
        """
        stated = {**keys.PLAIN, **self.facts(self.arguments(model), "The megatron layout")}
        maths = {"scoring_func": keys.PLAIN["scoring_func"]} | model.maths
        needed = ("rms_norm_eps", "rope_theta", *(["norm_topk_prob"] if self.family.sparse else []))
        fixed = (
            assumed_facts(self.spelling.assumes, model.facts).keys() - self.family.defaults.keys()
        )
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
                return [(f"rotates.layer_{layer}", False, True)]
        return []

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
    *("gemma3_text", "glm4", "minimax_m2"),
)
# What megatron-core assumes of any family: core/transformer/moe/moe_utils.py, and its YaRN.
ASSUMES: Assumptions = {
    "topk_group": wrong_if(
        lambda f: (
            f.get("topk_group") != f.get("n_group")
            and f["num_experts_per_tok"] // f["topk_group"] != 2
        ),
        "scores a group of experts by its best num_experts_per_tok / topk_group, and transformers "
        "by its best two, so they may choose other experts for this model",
    ),
    "norm_topk_prob": wrong_if(
        lambda f: f.get("scoring_func") == "sigmoid" and f["num_experts_per_tok"] == 1,
        "does not normalise the sigmoid score of a lone expert, and transformers does",
    ),
    "partial_rotary_factor": wrong_if(
        lambda f: rope_type(f.get("rope_scaling")) == "yarn" and f["partial_rotary_factor"] != 1,
        "rotates the whole of a head under YaRN, and transformers only a part",
    ),
}


@cache
def in_megatron(family: Family) -> InMegatron:
    """Return a family in Megatron, or refuse one that has no spelling there."""
    return InMegatron(family, family.spelling("megatron"))
