"""The config.json of an `mlx` output, and whether mlx-lm would run it as the same model.

mlx-lm has other defaults than transformers, and mostly ignores `rope_parameters`. So every fact is
stated, under the keys of transformers 4.
"""

import json
import math

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.families.common.hf import in_hf
from refold.families.mlx.spelling import InMlx, evaluated
from refold.layouts.common.hf_folder import DTYPE_KEYS
from refold.layouts.mlx.names import MLX
from refold.layouts.mlx.reading import without_types
from refold.model.config import ABSENT, TIED, Config, rope_type
from refold.model.facts import SPECIAL_TOKENS, differences
from refold.model.model import Model
from refold.tensors.notes import Notes

_ORIGINAL = "original_max_position_embeddings"
_DERIVED = ("head_dim", "num_key_value_heads", TIED)
_OF_THE_WHOLE = (*SPECIAL_TOKENS, *DTYPE_KEYS, TIED)


def fresh_config(model: Model, spelling: InMlx) -> Document:
    family, facts = model.known_family, _with_scaling_spelled(model)
    names = (*family.defaults, *_DERIVED, *family.renamed.values())
    stated = dict.fromkeys(family.switches, False) | {k: facts[k] for k in names if k in facts}
    stated |= {key: facts[key] for key in family.switches if key in facts}
    config = model.with_facts(**stated).config_as_saved()
    config |= in_hf(family).saved(config, facts) | evaluated(spelling.keys, facts)
    config = {key: value for key, value in config.items() if value is not ABSENT}
    if "layer_types" not in family.defaults:  # mlx-lm's Llama would act on it
        config.pop("layer_types", None)
    config = {key: value for key, value in without_types(config).items() if key != "auto_map"}
    config |= {"architectures": [family.architecture], "model_type": family.name}
    own = {"model_type": spelling.model_type or family.name}
    if not spelling.wrapped:
        return config | own
    return (
        {key: config[key] for key in _OF_THE_WHOLE if key in config} | own | {"text_config": config}
    )


def _with_scaling_spelled(model: Model) -> Config:
    scaling, meant = model.facts.get("rope_scaling"), _scaling(model)
    if not scaling or not meant:
        return model.facts
    kind = meant["rope_type"]
    stretched = {_ORIGINAL: meant[_ORIGINAL]} if kind != "dynamic" and _ORIGINAL in meant else {}
    return model.facts | {"rope_scaling": stretched | scaling | {"type": kind, "rope_type": kind}}


def _scaling(model: Model) -> Config:
    """Return that of the layers that have any."""
    stated = model.maths.get("rope_scaling")
    return next(filter(None, stated if isinstance(stated, list) else [stated]), {})


def require_same_run(model: Model, spelling: InMlx, notes: Notes) -> None:
    """Refuse a model that mlx-lm would take for another, and warn where it only comes close."""
    facts, scaling = model.facts, _scaling(model)
    causes = [text for text, applies in spelling.limits.items() if applies(facts)]
    as_run = model.with_facts(**spelling.fixed_facts(model.known_family, facts))
    for key, value, assumed in differences(model.maths, as_run.maths):
        causes.append(
            f"it takes {key} to be {json.dumps(assumed):.80}, not {json.dumps(value):.80}"
        )
    if extra := set(model.implied_keys()) ^ set(as_run.implied_keys()):
        causes.append(f"it disagrees on whether there is {min(map(str, extra))}")
    if spelling.head == "tied" and not facts.get(TIED):
        causes.append("it ties the head to the embedding")
    if scaling and rope_type(scaling) not in spelling.scalings:
        causes.append(f"it has no {rope_type(scaling)} rope scaling for this family")
    elif not _same_attention_factor(scaling):
        causes.append("it works out another attention factor for this rope scaling")
    if causes:
        raise RefoldError(
            f"The {MLX} layout cannot express this model, since mlx-lm would run another: "
            f"{'; '.join(causes)}."
        )
    for text in _warnings(model, spelling, scaling):
        notes.add("warning", text)


def _same_attention_factor(scaling: Config) -> bool:
    stated = scaling.get("attention_factor")
    if rope_type(scaling) != "yarn":
        return stated is None

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(scaling.get("factor", 1), 1))

    theirs = gain(scaling.get("mscale", 1)) / gain(scaling.get("mscale_all_dim", 0))
    both = scaling.get("mscale") and scaling.get("mscale_all_dim")
    return math.isclose(stated or (theirs if both else gain(1)), theirs, rel_tol=1e-5)


def _warnings(model: Model, spelling: InMlx, scaling: Config) -> list[str]:
    texts = [text for text, applies in spelling.warnings.items() if applies(model.facts)]
    if model.maths.get("sliding_window") and not spelling.windows:
        texts.append(
            "mlx-lm ignores this model's sliding window, so its logits differ after "
            f"{model.facts['sliding_window']} tokens."
        )
    if scaling.get("truncate") is False:
        texts.append("mlx-lm truncates YaRN's range of frequencies, so its logits differ slightly.")
    if scaling.get("short_factor") != scaling.get("long_factor"):
        texts.append("mlx-lm uses LongRoPE's long factors for short texts too, so logits differ.")
    return texts
