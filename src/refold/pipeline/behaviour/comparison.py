"""All that changes what two models do, apart from their weights."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from refold.basics.errors import listed
from refold.layouts.gguf.reading import find_misread_facts
from refold.model.config import TIED, Config, lookup, with_version_4_keys
from refold.model.facts import SPECIAL_TOKENS, differences
from refold.model.model import Model
from refold.pipeline.behaviour.settings import (
    Difference,
    differing_facts,
    differing_labels,
    differing_modules,
    differing_tokens,
    towers_by_section,
)
from refold.pipeline.behaviour.stated import stated_config

# Keys that change no output, wherever in a config they stand. Every other key counts.
_HARMLESS = (
    *("_*", "transformers_version", "architectures", "auto_map", "unsloth_*", "tokenizer_class"),
    *("*dtype", "quantization", "quantization_config", "compression_config", "torchscript"),
    *("use_cache", "cache_implementation", "*attn_implementation", "use_flash_attn*"),
    *("output_*s", "return_dict*", "use_bfloat16", "transformers.js_config"),
    *("*dropout*", "*_pdrop", "*layerdrop", "drop_path_rate", "init*_range", "init*_factor"),
    *("init_std", "*loss_coef", "aux_loss_alpha", "gradient_checkpointing", "pretraining_tp"),
    *SPECIAL_TOKENS,  # compared by their own rules
)
_OF_SCALED_ROPE = ("rope_scaling", "rope.scaling.type")  # to leave one out is to state none


@dataclass
class Behaviour:
    differences: list[Difference] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def compare_configs(a: Model, b: Model) -> Behaviour:
    """Compare every fact of known families, and every other key that both spell alike."""
    found = Behaviour()
    known = bool(a.family and b.family)
    if known:
        found.differences += differing_facts(a, b)
        found.differences += [*differing_labels(a, b), *differing_modules(a, b)]
        guessed = sorted((a.guessed | b.guessed) & _flatten_keys(a.maths | b.maths).keys())
        found.not_compared += [f"inferred facts ({listed(guessed, 3)})"] if guessed else []
        found.differences += _misread_by_llama_cpp(a, b)
    ours, theirs = _own_keys(a, b), _own_keys(b, a)
    if ours is not None and theirs is not None:
        if not known or a.origin.names == b.origin.names:
            _compare_keys(ours, theirs, found)
    elif not known:
        found.not_compared.append("config")
        found.warnings.append(
            "The configs were not compared: one is missing, or the architecture is unknown and "
            "the two layouts have other keys for it."
        )
        return found
    found.compared.append("config")
    return found


def _misread_by_llama_cpp(a: Model, b: Model) -> list[Difference]:
    """Return the facts that one side keeps for the way back, and that its engine does not obey."""
    if (a.origin.metadata is None) == (b.origin.metadata is None):
        return []
    if a.origin.metadata is None:
        return [(key, ours, theirs) for key, ours, theirs in find_misread_facts(b)]
    return [(key, theirs, ours) for key, ours, theirs in find_misread_facts(a)]


def _own_keys(model: Model, other: Model) -> Config | None:
    """Return the keys that no known fact stands for; None if the other side cannot have them."""
    in_gguf = model.origin.metadata is not None
    if in_gguf != (other.origin.metadata is not None):
        return None
    if not (model.family and other.family):
        stated = model.wrapper.config if model.wrapper else stated_config(model)
        return _plain(stated) if stated.get("model_type") else None
    explained = {"model_type", "rope_scaling"}
    for side in (model, other):
        explained |= {*side.known_family.known_facts, *side.known_family.synonyms, *side.maths}
    own = (
        {}
        if in_gguf
        else {k: v for k, v in model.config.items() if k not in explained | model.guessed}
    )
    return own | _wrapper_keys(model, other)


def _wrapper_keys(model: Model, other: Model) -> Config:
    """Around towers whose facts are compared, only other sections and ids of tokens remain."""
    if not (model.wrapper and other.wrapper and model.wrapper.text_key):
        return {}
    described = towers_by_section(model).keys() & towers_by_section(other).keys()
    keys = {}
    for key, value in _plain(model.wrapper.config).items():
        if key in (model.wrapper.text_key, TIED, *described):
            continue
        if key.endswith(("_config", "_token_id", "_token_index")):
            keys[key] = value
        elif not described:
            keys[f"wrapper.{key}"] = value
    return keys


def _plain(config: Config) -> Config:
    """Return a config in the spelling of transformers 4, in each section."""
    plain = {
        key: _plain(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in with_version_4_keys(config).items()
    }
    if lookup(config, "rope_parameters.full_attention"):  # the old keys hold only some of these
        plain["rope_parameters"] = config["rope_parameters"]
    scaling = plain.get("rope_scaling")
    if isinstance(scaling, dict) and "type" in scaling:
        plain["rope_scaling"] = {"rope_type" if k == "type" else k: v for k, v in scaling.items()}
    return plain


def _flatten_keys(config: Config, prefix: str = "") -> dict[str, Any]:
    """Return each key that counts, with those of sections and of other dicts spelled out."""
    flat = {}
    for key, value in config.items():
        if not any(fnmatchcase(str(key).rpartition(".")[2], glob) for glob in _HARMLESS):
            flat[f"{prefix}{key}"] = value
            flat |= _flatten_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else {}
    return flat


def _compare_keys(a: Config, b: Config, found: Behaviour) -> None:
    ours, theirs = _flatten_keys(a), _flatten_keys(b)
    known = {key for key, _, _ in found.differences}
    found.differences += [each for each in _unequal(ours, theirs) if each[0] not in known]
    told = tuple(f"{key}." for key, _, _ in found.differences)
    for label, own, other in (("A", ours, theirs), ("B", theirs, ours)):
        alone = [
            key
            for key, value in own.items()
            if key not in other and value is not None and not isinstance(value, dict)
        ]
        if alone := [key for key in alone if not f"{key}.".startswith(told)]:
            found.warnings.append(f"Only {label}'s config states {listed(alone)}.")
            found.not_compared.append(f"keys that only {label} states")


def _unequal(a: Config, b: Config) -> Iterator[Difference]:
    for key in a | b:
        ours, theirs = a.get(key), b.get(key)
        stated = (key in a and key in b) or key.endswith(_OF_SCALED_ROPE)
        if stated and not (isinstance(ours, dict) and isinstance(theirs, dict)):
            yield from differences({key: ours}, {key: theirs})


def compare_tokens(
    a: Model, b: Model, without: Collection[str] = (), *, config_ids: bool
) -> Behaviour:
    """Compare the tokenizers and, with `config_ids`, the special ids that the configs state."""
    from refold.tokenizers.aspects import ASPECTS
    from refold.tokenizers.comparison import compare_tokenizers

    result = compare_tokenizers(a, b, without)
    found = Behaviour([*differing_tokens(a, b)] if config_ids else [], warnings=result.unstated)
    found.differences += [(key, ours, theirs) for key, ours, theirs in result.differences]
    skipped = [aspect for aspect in ASPECTS if aspect not in result.compared]
    if len(skipped) == len(ASPECTS):
        found.not_compared.append("tokenizer")
    else:
        found.not_compared += skipped
    whole = ASPECTS.keys() <= set(result.compared)
    found.compared += ["tokenizer"] * whole
    found.compared += [aspect for aspect in result.compared if not (whole and aspect in ASPECTS)]
    return found
