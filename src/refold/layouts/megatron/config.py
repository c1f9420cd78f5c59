"""Which family a run is of, and the facts that its arguments state."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from refold.errors import RefoldError
from refold.families import family_named
from refold.families.dialects.megatron.keys import CONTEXT, PLAIN
from refold.families.dialects.megatron.spellings import OTHER_MATHS, SPECS, Spelling, spelling_of
from refold.layouts.megatron.arguments import Arguments
from refold.mapping.table import fill
from refold.model.config import TIED, Config
from refold.model.facts import SPECIAL_TOKENS, differences
from refold.model.family import Family
from refold.model.model import Model
from refold.model.roles import BIAS, WEIGHT, Key
from refold.notes import Notes

# What refold adds to the arguments that it writes, since Megatron has no place for it.
HF_CONFIG, HF_KEYS = "hf_config", ("model_type", "attention_bias", "mlp_bias", *SPECIAL_TOKENS)
# Arguments that the tensors show, whatever was saved: the end of a name, and the value then.
_SHOWN = {
    "qk_layernorm": (("q_layernorm.weight", "kv_layernorm.weight", ".q_norm.weight"), True),
    "add_qkv_bias": (("linear_qkv.bias",), True),
    "softmax_type": ((".softmax_offset",), "learnable"),
    "experimental_attention_variant": ((".A_log",), "gated_delta_net"),
}
# For each role that a switch of a config may give a bias: that bias, and its argument.
_BIASES = {
    "o": ("linear_proj.bias", "add_bias_linear"),
    "down": ("linear_fc2.bias", "add_bias_linear"),
    "q": ("linear_qkv.bias", "add_qkv_bias"),
}
_GUESSES = {"rms_norm_eps": 1e-5, TIED: False, "norm_topk_prob": True, **PLAIN}
_GUESSED_AS_USUAL = ("rope_theta", "num_experts_per_tok")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Unsupported(RefoldError):
    """A sound checkpoint of an architecture that is none of the families."""


def read_config(
    args: Arguments, stored: Collection[str], base: Model | None, given: Config
) -> tuple[Spelling, Config, dict[str, Any]]:
    """Return the first family that suits a run, the facts that it states, and guesses at others.

    `base` and `given`, which has the facts of `--set`, supply what the arguments leave out.
    """
    own = {key: value for key, value in args.section(HF_CONFIG).items() if key in HF_KEYS}
    named = given.get("model_type") or (base.known_family.name if base else own.get("model_type"))
    family = family_named(named)
    args = _as_shown(args, stored)
    if not base and "num_attention_heads" in args:  # Megatron then works these two out
        args = args.with_values({key: args.get(key) for key in ("num_query_groups", "kv_channels")})
    misfits = []
    for spelling in _candidates(family, stored):
        found = spelling.facts(args, args.where, (base.facts if base else {}) | given)
        stated = config_of(spelling.family, found)
        stated |= _switches(spelling.family, args, stored, base is not None) | own
        stated["model_type"] = spelling.family.name
        config = (base.config if base else {}) | given | spelled(spelling, stated)
        model = Model(spelling.family, config)
        if not (keys := _contradicted(spelling, model, found, stated)):
            return spelling, stated, _guesses(spelling.family, args)
        misfits.append((keys, spelling.family.name))
    [key, *_], name = min(misfits, key=lambda misfit: len(misfit[0]))
    raise Unsupported(
        f"{args.where}: the run had {key}={args.get(key)!r:.60}, which a {name} model cannot have."
        + ("" if family else " If it is of another family, give that model with --base.")
    )


def warn_of_other_maths(model: Model, notes: Notes) -> None:
    """Warn where megatron-core computes something else than transformers from the same facts."""
    for text, applies in OTHER_MATHS.items():
        if applies(model.maths):
            notes.add("warning", text)


def config_of(family: Family, found: Config) -> Config:
    """Return those of a run's facts that a config of this family can state."""
    own = {*family.defaults, *({"head_dim", "num_key_value_heads"} & family.known_facts)}
    return {key: value for key, value in found.items() if key in own}


def spelled(spelling: Spelling, stated: Config) -> Config:
    """Return the facts under the family's own keys too, so that those of a base do not win."""
    renamed = spelling.family.renamed.items()
    return stated | {key: stated[fact] for key, fact in renamed if fact in stated}


def _holds(stored: Collection[str], endings: str | tuple[str, ...]) -> bool:
    return any(name.endswith(endings) for name in stored)


def _as_shown(args: Arguments, stored: Collection[str]) -> Arguments:
    shown = {key: value for key, (endings, value) in _SHOWN.items() if _holds(stored, endings)}
    if args.get("add_bias_linear") and not _holds(stored, "linear_qkv.bias"):
        shown["add_qkv_bias"] = None  # which then says nothing
    if _holds(stored, ".linear_attn.A_log") and not args.get("linear_attention_freq"):
        # slime takes the delta net from the HF config, and leaves these arguments at their defaults.
        shown |= {key: None for key in args if key.startswith("linear_")}
    return args.with_values(shown)


def _candidates(named: Family | None, stored: Collection[str]) -> Iterator[Spelling]:
    """Yield the named family if it has a place for each tensor, or else those that have most."""
    kinds = {_NUMBER.sub("0", name) for name in stored if ".adapter." not in name}
    own = named and spelling_of(named)
    if named and not own:
        raise Unsupported(f"The megatron layout does not cover the {named.name} family.")
    if own and not _strangers(own, kinds):
        yield own
        return
    families = (family_named(name) for spec in SPECS for name in spec.read_as)
    others = []
    for spelling in filter(None, (family and spelling_of(family) for family in families)):
        others.append((_strangers(spelling, kinds), spelling))
        if not others[-1][0]:
            yield spelling
    if fewest := min(count for count, _ in others):
        yield from [own] if own else (spelling for count, spelling in others if count == fewest)


def _strangers(spelling: Spelling, kinds: set[str]) -> int:
    templates = {*spelling.table(), *spelling.table(slime=True)}
    keys = [Key("", part=part) for part in (WEIGHT, BIAS)]
    known = {fill(template, key, 0) for template in templates for key in keys}
    if not spelling.family.tower.prediction_depth:
        known = {name for name in known if not name.startswith("mtp.")}
    return len(kinds - known)


def _switches(family: Family, args: Arguments, stored: Collection[str], has_base: bool) -> Config:
    """Return the facts that say which tensors there are.

    A bias that the arguments promise and the files lack was frozen, if the base has it.
    """
    switches: Config = {}
    for roles, fact in family.biases.items():
        role = next((role for role in _BIASES if role in roles.split()), None)
        if role and isinstance(fact, str):
            ending, key = _BIASES[role]
            if _holds(stored, ending):
                switches[fact] = True
            elif args.get(key) is not None and not (args[key] and has_base):
                switches[fact] = bool(args[key])
    for roles, fact in family.optional.items():
        if "q_norm" in roles.split() and args.get("qk_layernorm") is not None:
            switches[str(fact)] = bool(args["qk_layernorm"])
    return switches


def _contradicted(spelling: Spelling, model: Model, found: Config, stated: Config) -> list[str]:
    """Return the arguments of a run that are not those of the model that was read from them."""
    ours = {**PLAIN, **spelling.facts(spelling.arguments(model), "Its arguments", model.facts)}
    fixed = found.keys() - stated.keys()
    sides = ({fact: side.get(fact) or None for fact in fixed} for side in (found, ours))
    facts = {path.partition(".")[0] for path, *_ in differences(*sides)}
    keys = [key for key, row in spelling.config.rows.items() if row.fact in facts]
    return keys or sorted(facts)


def _guesses(family: Family, args: Arguments) -> dict[str, Any]:
    usual = {key: family.defaults.get(key) for key in _GUESSED_AS_USUAL}
    guesses = {key: value for key, value in (usual | _GUESSES).items() if key in family.defaults}
    if family.defaults.get("partial_rotary_factor") == 1:
        del guesses["partial_rotary_factor"]
    return guesses | ({CONTEXT: length} if (length := args.count("seq_length")) else {})
