"""Which family a run is of, and the facts that its arguments state."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from refold.basics.errors import RefoldError
from refold.catalog import family_named
from refold.layouts.common.reconcile import Engine
from refold.layouts.megatron import value_head
from refold.layouts.megatron.arguments import Arguments
from refold.model.config import TIED, Config
from refold.model.facts import SPECIAL_TOKENS, differences
from refold.model.family import Family
from refold.model.keys import as_keys
from refold.model.mapping.config_map import Unsure
from refold.model.model import Model
from refold.model.roles import BIAS, WEIGHT, Key
from refold.model.rows import fill
from refold.spellings import heads
from refold.spellings.megatron.cuts import LABELS
from refold.spellings.megatron.keys import CONTEXT, PLAIN
from refold.spellings.megatron.specs import UNNAMED_RUNS, InMegatron, spellings_of

# What refold adds to the arguments that it writes, since Megatron has no place for it.
HF_CONFIG, HF_KEYS = "hf_config", ("model_type", "attention_bias", "mlp_bias", *SPECIAL_TOKENS)
# Arguments that the tensors show, whatever was saved: the ends of names, and the value then.
_VARIANT = "experimental_attention_variant"
_SHOWN = (
    ("qk_layernorm", ("q_layernorm.weight", "kv_layernorm.weight", ".q_norm.weight"), True),
    ("add_qkv_bias", ("linear_qkv.bias",), True),
    ("multi_latent_attention", ("linear_kv_up_proj.weight", "linear_kv_proj.weight"), True),
    ("softmax_type", (".softmax_offset",), "learnable"),
    (_VARIANT, (".self_attention.A_log", ".linear_attn.A_log"), "gated_delta_net"),
    (_VARIANT, (".indexer.linear_wk.weight", ".self_attention.wk.weight"), "dsa"),
    (_VARIANT, (".linear_kv_proj.weight",), "dsv4_hybrid"),
    ("moe_router_enable_expert_bias", (".router.expert_bias",), True),
    ("moe_shared_expert_gate", (".shared_experts.gate_weight",), True),
    ("post_self_attn_layernorm", (".post_self_attn_layernorm.weight",), True),
    ("post_mlp_layernorm", (".post_mlp_layernorm.weight",), True),
)
# For each role that a switch of a config may give a bias: that bias, and its argument.
_BIASES = {
    "o": ("linear_proj.bias", "add_bias_linear"),
    "down": ("linear_fc2.bias", "add_bias_linear"),
    "q": ("linear_qkv.bias", "add_qkv_bias"),
}
_DEFAULTS = {  # Megatron's own, for arguments that older releases lack
    **dict.fromkeys(("num_query_groups", "kv_channels", "num_moe_experts", "mtp_num_layers")),
    **dict.fromkeys(("experimental_attention_variant", "moe_shared_expert_intermediate_size")),
    **dict.fromkeys(("multi_latent_attention", "moe_router_enable_expert_bias"), False),
    **dict.fromkeys(("post_self_attn_layernorm", "post_mlp_layernorm"), False),
    "moe_shared_expert_gate": False,
}
# A config need not state these where they are its family's defaults too.
_UNSAID = {"hidden_act": "silu", "swiglu_alpha": 1.702, "partial_rotary_factor": 1}
_GUESSES = {"rms_norm_eps": 1e-5, TIED: False, "norm_topk_prob": True, **PLAIN}
_GUESSED_AS_USUAL = ("rope_theta", "num_experts_per_tok")
_VARIED = (*_GUESSED_AS_USUAL, "rms_norm_eps", "norm_topk_prob")  # among the runs of one family
_NUMBER, _STACK = re.compile(r"(?<=\.)\d+(?=\.)"), re.compile(r"(?<=^decoder\.)\w+_(?=layers\.)")


class Unsupported(RefoldError):
    """A sound checkpoint of an architecture that is none of the families."""


def engine_of(spelling: InMegatron) -> Engine:
    return Engine("megatron-core", "megatron", spelling.assumes, keeps_facts=False)


def read_config(
    args: Arguments, stored: Collection[str], base: Model | None, given: Config
) -> tuple[InMegatron, Config, dict[str, Any]]:
    """Return the first family that suits a run, the facts that it states, and guesses at others.

    `base` and `given`, which has the facts of `--set`, supply what the arguments leave out.
    """
    # One name of each kind is enough, and a mixture has 50,000.
    kinds = {_STACK.sub("", _NUMBER.sub("0", name)) for name in stored}
    ours = args.section(HF_CONFIG)
    own = {key: value for key, value in ours.items() if key in HF_KEYS}
    named = given.get("model_type") or (base.config if base else own).get("model_type")
    family = family_named(named) or (heads.variant(base.known_family, None) if base else None)
    args, ending = _as_shown(args, kinds, base is not None), None
    if labels := args.get(LABELS):
        ending = value_head.choose_ending(kinds, ours, base)
        own |= value_head.state_head(labels, ending, kinds, ours, base)
    if not base and "num_attention_heads" in args:  # nothing else can state these
        args = args.with_values(_DEFAULTS | args)
    misfits: list[tuple[list[str], str]] = []
    damage: RefoldError | None = None
    for spelling in _candidates(family, kinds, ending):
        stated = _switches(spelling.family, args, kinds, base is not None) | own
        stated |= {"architectures": [spelling.family.architecture]} if ending else {}
        try:
            stated, keys = _as_family(spelling, args, stated, base, given)
        except RefoldError as error:  # its arguments may have other kinds of values
            damage = damage or (None if misfits else error)
            continue
        if not keys:
            stated |= {"model_type": named} if named in spelling.family.other_names else {}
            return spelling, stated, _guesses(spelling, args)
        misfits.append((keys, spelling.family.name))
    if damage:
        raise damage
    [key, *_], name = min(misfits, key=lambda misfit: len(misfit[0]))
    raise Unsupported(
        f"{args.where}: the run had {key}={args.get(key)!r:.60}, which a {name} model cannot have."
        + ("" if family else " If it is of another family, give that model with --base.")
    )


def with_own_keys(family: Family, stated: Config) -> Config:
    """Return the facts under the family's own keys too, so that those of a base do not win."""
    return stated | {key: stated[fact] for key, fact in family.renamed.items() if fact in stated}


def _holds(stored: Collection[str], endings: str | tuple[str, ...]) -> bool:
    return any(name.endswith(endings) for name in stored)


def _as_shown(args: Arguments, stored: Collection[str], has_base: bool) -> Arguments:
    shown: Config = {key: value for key, endings, value in _SHOWN if _holds(stored, endings)}
    if args.get("add_bias_linear") and not _holds(stored, "linear_qkv.bias"):
        shown["add_qkv_bias"] = None  # which then says nothing
    # slime takes its own modules' sizes from the HF config, and leaves these at their defaults.
    if _holds(stored, ".linear_attn.A_log") and not args.get("linear_attention_freq"):
        shown |= {key: None for key in args if key.startswith("linear_")}
    if _holds(stored, ".self_attention.wk.weight") and not args.get("dsa_indexer_topk"):
        shown |= {key: None for key in args if key.startswith("dsa_")}
        shown["dsa_indexer_rope_interleaved"] = None if has_base else True
    return args.with_values(shown)


def _candidates(named: Family | None, kinds: set[str], ending: str | None) -> Iterator[InMegatron]:
    """Yield the named family if it has a place for each tensor, or else those that have most."""

    def spellings(plain: Family | None) -> list[InMegatron]:
        family = plain and heads.variant(plain, ending)
        return spellings_of(family) if family and family.spellings("megatron") else []

    weights = {name for name in kinds if ".adapter." not in name}
    own = sorted(spellings(named), key=lambda spelling: _count_strangers(spelling, weights))
    if named and not own:
        what = "value heads of " * bool(ending and named.spellings("megatron"))
        raise Unsupported(f"The megatron layout does not cover {what}the {named.name} family.")
    if fitting := [spelling for spelling in own if not _count_strangers(spelling, weights)]:
        yield from fitting
        return
    others = []
    for spelling in (each for name in UNNAMED_RUNS for each in spellings(family_named(name))):
        others.append((_count_strangers(spelling, weights), spelling))
        if not others[-1][0]:
            yield spelling
    if fewest := min(count for count, _ in others):
        yield from own[:1] or (spelling for count, spelling in others if count == fewest)


def _count_strangers(spelling: InMegatron, kinds: set[str]) -> int:
    templates = {*spelling.table(), *spelling.table(slime=True)}
    keys = [Key("", part=part) for part in (WEIGHT, BIAS)]
    known = {fill(template, key, 0) for template in templates for key in keys}
    if spelling.family.tower.mtp_depth:
        return len(kinds - known)
    return sum(not name.startswith("mtp.") for name in kinds - known)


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


def _as_family(
    spelling: InMegatron, args: Arguments, switches: Config, base: Model | None, given: Config
) -> tuple[Config, list[str]]:
    """Return a run's config as one of this family, and the arguments that such a model lacks."""
    family = spelling.family
    found = spelling.facts(args, args.where, (base.facts if base else {}) | given)
    settable = {*family.defaults, *({"head_dim", "num_key_value_heads"} & family.known_facts)}
    if base:  # it may state a fact under a key of the release's own, which would win
        settable |= {str(row.fact) for row in as_keys(spelling.spelling.keys).values()} & {
            *base.config
        }
    stated = {key: value for key, value in found.items() if key in settable}
    if base and "rope_scaling" in stated:  # trainers take these from the HF config
        scaling = (base.facts.get("rope_scaling") or {}).items()
        if sections := {key: value for key, value in scaling if key.startswith("mrope_")}:
            stated["rope_scaling"] = sections | (stated["rope_scaling"] or {})
    for key, plain in _UNSAID.items():
        if stated.get(key) == plain == family.defaults.get(key) and not (
            base and key in base.config
        ):
            del stated[key]
    stated |= switches | {"model_type": family.name}
    model = Model(family, (base.config if base else {}) | given | with_own_keys(family, stated))
    ours = {**PLAIN, **spelling.facts(spelling.arguments(model), "Its arguments", model.facts)}
    fixed = found.keys() - stated.keys()
    sides = ({fact: side.get(fact) or None for fact in fixed} for side in (found, ours))
    facts = {path.partition(".")[0] for path, *_ in differences(*sides)}
    keys = [key for key, row in spelling.config.rows.items() if row.fact in facts]
    return stated, keys or sorted(facts)


def _guesses(spelling: InMegatron, args: Arguments) -> dict[str, Any]:
    family, stated = spelling.family, {row.fact for row in spelling.config.rows.values()}
    usual = {key: family.defaults.get(key) for key in _GUESSED_AS_USUAL} | _GUESSES
    guesses = {key: value for key, value in usual.items() if key in family.defaults.keys() & stated}
    if family.defaults.get("partial_rotary_factor") == 1:
        guesses.pop("partial_rotary_factor", None)
    # A run that saved its arguments without one of these is older than that argument.
    is_old = bool(args.count("num_layers"))
    guesses |= {key: Unsure(guesses[key], is_old) for key in _VARIED if key in guesses}
    return guesses | ({CONTEXT: length} if (length := args.count("seq_length")) else {})
