"""The config.json of an `mlx` output, and whether mlx-lm runs it as the same model.

mlx-lm has other defaults than transformers, and mostly ignores `rope_parameters`. So every fact is
stated, under the keys of transformers 4.
"""

import math

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.layouts.common.hf_folder import DTYPE_KEYS
from refold.layouts.common.reconcile import BEYOND, CONTEXT, Engine, reconcile
from refold.layouts.mlx.names import MLX
from refold.layouts.mlx.reading import without_types
from refold.model.assumptions import DEFAULT
from refold.model.config import TIED, Config, rope_type
from refold.model.facts import SPECIAL_TOKENS
from refold.model.mapping.config_map import ConfigMap
from refold.model.model import Model
from refold.model.multimodal import TEXT
from refold.model.spelling import Spelling
from refold.spellings.assumptions import ONLY_CAUSAL, ROTATES_PAIRS
from refold.spellings.hf import in_hf
from refold.spellings.mlx import find_stray_keys
from refold.tensors.notes import Notes

_ORIGINAL = "original_max_position_embeddings"
_OF_ANY_CLASS = {**ROTATES_PAIRS, **ONLY_CAUSAL, "rope_scaling.truncate": True}
_DERIVED = ("head_dim", "num_key_value_heads", TIED)
_OF_THE_WHOLE = (*SPECIAL_TOKENS, *DTYPE_KEYS, TIED)


def fresh_config(model: Model, spelling: Spelling, kept: Config) -> Document:
    """Return the config for mlx-lm. `kept` has the facts that a mend changed."""
    config = _language_config(model, spelling, kept)
    own = {"model_type": spelling.name or model.known_family.name}
    return config | own if not spelling.prefixes else _nest(config) | own


def config_inside(outer: Document, model: Model, spelling: Spelling, kept: Config) -> Document:
    """Return the config for mlx-vlm, given its wrapper's."""
    config = _language_config(model, spelling, kept)
    del config["architectures"]
    whole = _nest(config) | outer | {TEXT: config | outer.get(TEXT, {})}
    return spelling.respell(whole, model.facts)


def _nest(config: Document) -> Document:
    return {key: config[key] for key in _OF_THE_WHOLE if key in config} | {TEXT: config}


def _language_config(model: Model, spelling: Spelling, kept: Config) -> Document:
    family, facts = model.known_family, _with_scaling_spelled(model)
    names = (*family.defaults, *_DERIVED, *family.renamed.values())
    stated = dict.fromkeys(family.switches, False) | {k: facts[k] for k in names if k in facts}
    stated |= {key: facts[key] for key in family.switches if key in facts}
    config = model.with_facts(**stated).config_as_saved()
    config |= in_hf(family).respell(config, facts) | ConfigMap(spelling.keys).values(facts)
    left_out = {
        "auto_map",
        BEYOND,
        *find_stray_keys(config, family, spelling),
        *(key for key, row in spelling.keys.items() if row is None),
    }
    if "layer_types" not in family.defaults:  # mlx-lm's Llama would act on it
        left_out.add("layer_types")
    config = without_types({key: value for key, value in config.items() if key not in left_out})
    config |= {"architectures": [family.architecture], "model_type": family.name}
    return config | ({BEYOND: kept} if kept else {})


def _with_scaling_spelled(model: Model) -> Config:
    scaling, meant = model.facts.get("rope_scaling"), _find_scaling(model)
    if not scaling or not meant:
        return model.facts
    kind = meant["rope_type"]
    stretched = {_ORIGINAL: meant[_ORIGINAL]} if kind != "dynamic" and _ORIGINAL in meant else {}
    return model.facts | {"rope_scaling": stretched | scaling | {"type": kind, "rope_type": kind}}


def _find_scaling(model: Model) -> Config:
    """Return the rope scaling of the layers that have any."""
    stated = model.maths.get("rope_scaling")
    return next(filter(None, stated if isinstance(stated, list) else [stated]), {})


def reconcile_with_mlx(
    model: Model, spelling: Spelling, engine: str, notes: Notes
) -> tuple[Model, Config]:
    """Return the model that the config must state, and the facts that a mend changed in it."""
    if spelling.head in ("tied", "copied") and not model.facts.get(TIED):
        raise RefoldError(
            f"{engine} ties this family's head to the embedding, and this model's differs."
        )
    scaling = _find_scaling(model)
    assumes: Config = {key: DEFAULT for key in model.known_family.defaults if "hidden_act" in key}
    assumes |= {**_OF_ANY_CLASS, **spelling.assumes}
    if scaling and rope_type(scaling) not in spelling.rope_scalings:
        assumes["rope_scaling"] = None
    elif not all(map(_has_usual_gain, (scaling, model.maths.get("rope_local_scaling")))):
        notes.refuse(
            "attention_factor", f"{engine} works out another attention factor for this YaRN."
        )
    stated = reconcile(model, Engine(engine, MLX, assumes), lambda each: each, notes).model
    if rope_type(scaling) == "longrope" and "rope_scaling" not in assumes:
        # Only a class that is given its attention factors has a key for the first context.
        mend = _mend_stated_gains if _ORIGINAL in spelling.keys else _mend_long_rope
        stated = mend(stated, notes)
    unscaled = rope_type(scaling) == "dynamic" and "rope_scaling" in assumes
    if unscaled:  # it is the same within the context, and some classes stop at the key
        notes.mended("rope_scaling", f"Left out the dynamic rope scaling, which {engine} lacks.")
        stated = stated.with_facts(rope_scaling=None)
    context = stated.facts.get(CONTEXT)
    if unscaled or context != model.facts.get(CONTEXT):
        notes.add(
            "warning",
            f"{engine} does not stop at the context of {context:,} tokens. Keep within it.",
        )
    return stated, {k: v for k, v in model.facts.items() if stated.facts.get(k) != v}


def _has_usual_gain(yarn: Config | None) -> bool:
    if not yarn or rope_type(yarn) != "yarn":
        return True

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(yarn.get("factor", 1), 1))

    theirs = gain(yarn.get("mscale", 1)) / gain(yarn.get("mscale_all_dim", 0))
    both = yarn.get("mscale") and yarn.get("mscale_all_dim")
    ours = yarn.get("attention_factor") or (theirs if both else gain(1))
    return math.isclose(ours, theirs, rel_tol=1e-5)


def _mend_long_rope(model: Model, notes: Notes) -> Model:
    """Return the model with its short factors for all lengths, since mlx-lm has only one set.

    mlx-lm works the attention factor out from two lengths, so those are chosen to give it.
    """
    facts, scaling = model.facts, model.facts["rope_scaling"]
    original = facts.get(_ORIGINAL) or scaling.get(_ORIGINAL) or facts[CONTEXT]

    def squared_gain(stretch: float) -> float:
        return 1 + math.log(max(stretch, 1)) / math.log(original)

    ours = (scaling.get("attention_factor") or 0) ** 2
    ours = ours or squared_gain(scaling.get("factor") or facts[CONTEXT] / original)
    one_set = scaling["short_factor"] == scaling["long_factor"]
    if one_set and math.isclose(ours, squared_gain(facts[CONTEXT] / original), rel_tol=1e-5):
        return model
    longest = facts[CONTEXT] if one_set else min(original, facts[CONTEXT])
    first = math.floor(longest ** (1 / ours) + 1e-9)
    context = round(first**ours)
    cause = "mlx-lm uses LongRoPE's long factors from the first token, and its own attention factor"
    possible = first > 1 and ours >= 1 and abs(math.log(context, first) / ours - 1) < 1e-3
    text = f"{cause}, so it gets the short ones and a context of {context:,} tokens."
    if not (possible and notes.mend("rope_scaling", text)):
        notes.refuse("rope_scaling", f"{cause}, so its logits differ for short texts.")
        return model
    own = {
        key: value for key, value in scaling.items() if key not in ("factor", "attention_factor")
    }
    own |= {"long_factor": scaling["short_factor"], _ORIGINAL: first}
    lengths = {CONTEXT: context} | ({_ORIGINAL: first} if _ORIGINAL in facts else {})
    return model.with_facts(rope_scaling=own, **lengths)


def _mend_stated_gains(model: Model, notes: Notes) -> Model:
    """Return the model with its short factors and its short `mscale` for all lengths."""
    scaling = model.facts["rope_scaling"]
    short = {f"long_{key}": scaling.get(f"short_{key}") for key in ("factor", "mscale")}
    if all(scaling.get(k) == v for k, v in short.items()):
        return model
    context = min(scaling.get(_ORIGINAL) or math.inf, model.facts[CONTEXT])
    cause = "mlx-lm uses LongRoPE's long factors from the first token"
    text = f"{cause}, so it gets the short ones and a context of {context:,} tokens."
    if notes.mend("rope_scaling", text):
        return model.with_facts(rope_scaling=scaling | short, **{CONTEXT: context})
    notes.refuse("rope_scaling", f"{cause}, so its logits differ for short texts.")
    return model
