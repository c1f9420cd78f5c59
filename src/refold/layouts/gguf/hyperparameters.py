"""A model's facts as an architecture's keys, and what llama.cpp makes of those keys."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from refold.basics.errors import RefoldError
from refold.catalog import family_named
from refold.containers.gguf.keys import ARCHITECTURE, Section, all_typed, as_json, from_json
from refold.containers.gguf.values import Metadata, scalar
from refold.layouts.common.constants import facts_in_constants, missing_constants
from refold.layouts.common.folding import Factors
from refold.layouts.common.reconcile import CONTEXT, Engine, reconcile, restore_facts
from refold.layouts.common.resolve_config import describe_stated
from refold.layouts.gguf import rope
from refold.layouts.gguf.identifying import stored_architecture
from refold.model.assumptions import Assumption, as_assumptions
from refold.model.config import TIED, Config
from refold.model.facts import resolve
from refold.model.family import Family
from refold.model.job import Job
from refold.model.model import Model
from refold.model.parts.positions import WINDOW_FACTS
from refold.model.roles import BIAS, WEIGHT, Key
from refold.model.rows import as_row, fill
from refold.spellings import heads
from refold.spellings.assumptions import ROTATES_PAIRS
from refold.spellings.gguf.architectures import (
    HEADLESS,
    Architecture,
    architectures_of,
    own_keys,
    shown_keys,
)
from refold.spellings.gguf.keys import TENSORS
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors

KEPT = "refold.config"  # the facts that llama.cpp has no key for, as JSON
EMBEDDING = "token_embd.weight"

SHORTENED = "shortened_to"  # among the kept facts: the context that a mend stated
# Keys that converters write for any model, and that llama.cpp obeys only where a table has them.
_UNREAD = (
    *("vocab_size", "tensor_data_layout", "use_parallel_residual", "attention.causal"),
    *("attention.sliding_window", "attention.sliding_window_pattern", "attention.layer_norm_"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length", "attn_logit_softcapping"),
    *("ssm.", "pooling_type", "dense_2_feat_", "dense_3_feat_", "classifier.output_labels"),
    *("attention.key_length", "attention.head_count_kv", "rope.freq_base", "rope.dimension_count"),
    *("attention.head_dim", "max_position_embeddings"),  # Ollama's, which repeat others
)
_BY_FLAG = "The file is right only if llama.cpp is started with this model's value for --yarn-{}."
_OF_ANY_ARCHITECTURE = {
    **ROTATES_PAIRS,
    "rope_scaling.truncate": True,
    "rope_scaling.beta_fast": Assumption(remedy=_BY_FLAG.format("beta-fast")),
    "rope_scaling.beta_slow": Assumption(remedy=_BY_FLAG.format("beta-slow")),
}


def read_config(
    architecture: Architecture, metadata: Metadata, tensors: Tensors, job: Job
) -> tuple[Config, Config]:
    """Return the model's config, and the keys of the architecture that it does not account for."""
    run = _stated_config(architecture, metadata, tensors, job.reads_values)
    kept, base = from_json(metadata, KEPT), job.base.described if job.base else None
    name = kept.get("model_type") or (base and base.family and base.family.name)
    kin = family_named(name) if name else None
    kin = kin and heads.variant(kin, heads.ending_of(architecture.family))
    config = dict(run)
    family = architecture.family
    for borrower in architectures_of(kin) if kin else ():
        if borrower.spelling.borrowed and borrower.name == architecture.name:
            family = borrower.family
            config |= _identity(family)
            if base and "model_type" not in kept:
                assumptions = as_assumptions(borrower.spelling.assumes).items()
                config |= {name: base.facts[name] for name, each in assumptions if each.kept}
    if kept.get(SHORTENED, run.get(CONTEXT)) != run.get(CONTEXT):  # the file was edited since
        kept = {key: value for key, value in kept.items() if key != CONTEXT}
    config = restore_facts(config, kept, family)
    return config, _find_untranslated(architecture, metadata, run)


def _identity(family: Family) -> Config:
    classes = {"architectures": [family.architecture]} if heads.ending_of(family) else {}
    return {"model_type": family.name, **classes}


def _find_untranslated(architecture: Architecture, metadata: Metadata, run: Config) -> Config:
    keys, table = own_keys(metadata), architecture.config
    known = table.names | rope.keys_read(run.get("rope_scaling"))
    strange = [k for k, v in keys.items() if v and k not in known and not k.startswith(_UNREAD)]
    with suppress(RefoldError):  # it is reported later, unless --set corrects it
        strange += table.contradicted(keys, resolve(architecture.family, run).facts)
    return {f"{architecture.name}.{k}": keys[k] for k in strange if not _is_neutral(k, keys[k])}


def _is_neutral(key: str, value: Any) -> bool:
    """Return whether a key states what llama.cpp would assume without it."""
    if key == "attention.rope_pattern" and isinstance(value, list):
        return value == [(layer + 1) % 4 > 0 for layer in range(len(value))]
    return key in (f"{rope.PREFIX}attn_factor", "expert_weights_scale") and bool(value == 1)


def _stated_config(
    architecture: Architecture, metadata: Metadata, tensors: Tensors, reads_values: bool
) -> Config:
    """Return the config that a file's own keys and tensors state."""
    family, keys = architecture.family, own_keys(metadata) | shown_keys(tensors)
    keys |= {"vocab_size": tensors[EMBEDDING].rows} if EMBEDDING in tensors else {}
    native, prefix = keys | {TENSORS: tensors}, f"{architecture.name}."
    config = _identity(family) | architecture.config.read(
        native, "The GGUF", family.defaults, prefix
    )
    config |= facts_in_constants(architecture.spelling, tensors) if reads_values else {}
    if depth := family.tower.mtp_depth:
        config.setdefault(depth, 0)
    if "rope_scaling" in family.defaults:
        size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        pairs = (keys.get("rope.dimension_count") or size) // 2
        divisors = rope.read_divisors(
            rope.find_divisors(architecture, tensors), pairs, reads_values
        )
        used = max(int(pairs * rope.rotated_share(architecture)), 1)
        divisors = {name: values[:used] for name, values in divisors.items()}
        scaling = rope.read_scaling(family, Section(metadata, architecture.name), divisors, config)
        more = config.get("rope_scaling")
        config["rope_scaling"] = (
            {"rope_type": "default", **more, **(scaling or {})} if more else scaling
        )
    return _switches(architecture, tensors, config[family.tower.depth]) | config


def _switches(architecture: Architecture, tensors: Tensors, layers: int) -> Config:
    """Return the facts that say which biases and optional roles there are, from the tensors."""
    family = architecture.family
    switches: Config = {}
    for part, by_roles in ((BIAS, family.biases), (WEIGHT, family.optional)):
        for roles, switch in by_roles.items():
            if isinstance(switch, str) and not switches.get(switch):
                switches[switch] = any(
                    fill(name, Key("", layer, 0, part), layers) in tensors
                    for table in (architecture.table, *architecture.spelling.older)
                    for name, row in table.items()
                    if as_row(row).roles[0] in roles.split()
                    for layer in range(layers)
                )
    return switches


@dataclass(frozen=True)
class WrittenConfig:
    keys: Metadata
    tensors: Tensors  # those that are made of facts
    factors: Factors  # by which the weights must be multiplied


def engine_of(architecture: Architecture, model: Model, layout: str = "gguf") -> Engine:
    """Return llama.cpp, as it runs a model of this architecture."""
    # Divisors state a scaling exactly, and do not say which formula gave them.
    exact = ("rope_scaling",) if rope.needs_divisors(architecture, model) else ()
    assumes = {**_OF_ANY_ARCHITECTURE, **architecture.spelling.assumes}
    return Engine(f"llama.cpp's {architecture.name} architecture", layout, assumes, exact=exact)


def write_config(
    architecture: Architecture, model: Model, tensors: Tensors, layout: str, notes: Notes
) -> WrittenConfig:
    """Return the keys that make llama.cpp compute this model. What none can is refused."""

    def read_back(each: Model) -> Model:
        metadata, derived = _spell(architecture, each, tensors)
        read_as = stored_architecture(metadata, tensors)
        if read_as is None or not (
            read_as.family is model.family or architecture.spelling.borrowed
        ):
            raise RefoldError(
                f"llama.cpp would not take a {architecture.name} GGUF of {model.layers} layers to "
                f"be a {model.known_family.name} model."
            )
        return describe_stated(
            _stated_config(read_as, metadata, tensors | derived, True), {TIED: False}
        )

    result = reconcile(model, engine_of(architecture, model, layout), read_back, notes)
    kept, family = dict(result.kept), model.known_family
    if architecture.spelling.borrowed:
        kept |= {"model_type": family.name}
        kept |= {key: model.facts[key] for key in WINDOW_FACTS if key in family.defaults}
    metadata, derived = _spell(architecture, result.model, tensors)
    if result.model is not model:
        kept[SHORTENED] = scalar(metadata, f"{architecture.name}.context_length")
    return WrittenConfig(metadata | all_typed({KEPT: as_json(kept)}), derived, result.factors)


def _spell(architecture: Architecture, model: Model, tensors: Tensors) -> tuple[Metadata, Tensors]:
    """Return a model's facts as keys and as tensors."""
    scaling, derived = rope.write_scaling(architecture, model)
    derived |= missing_constants(architecture.spelling, model, tensors)
    keys = architecture.config.values(model.facts)
    keys |= {rope.PREFIX + key: value for key, value in scaling.items()}
    metadata = all_typed({ARCHITECTURE: architecture.name})
    metadata |= all_typed(keys, f"{architecture.name}.")
    if heads.ending_of(architecture.family) == heads.NONE and architecture.spelling.head != "none":
        metadata |= all_typed({HEADLESS: True})
    return metadata, derived
