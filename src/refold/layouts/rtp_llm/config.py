"""config.json: written in the keys that RTP-LLM reads, and read in those of any dialect."""

import math

from refold.catalog import families_called, family_named, wrappers
from refold.containers.documents import Document, read_json
from refold.layouts.common import hf_folder
from refold.layouts.common.reconcile import BEYOND, CONTEXT, Engine, reconcile
from refold.layouts.common.resolve_config import describe_stated
from refold.layouts.rtp_llm.names import EMBEDDING, NAME, QKV, SLOPES
from refold.model.config import TIED, Config, Facts, rope_type
from refold.model.facts import SPECIAL_TOKENS
from refold.model.mapping.config_map import ConfigMap
from refold.model.model import Model
from refold.model.parts.positions import ALIBI, WINDOW_FACTS
from refold.model.spelling import Spelling
from refold.spellings.dialects import dialect_of
from refold.storage.folder import Source
from refold.tensors.codec import Scalar
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors

_FACTS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "rms_norm_eps", "layer_norm_eps"),
    *("max_position_embeddings", "rope_theta", TIED, *SPECIAL_TOKENS),
    *("attention_bias", "mlp_bias"),  # the engine goes by the tensors; these are for reading back
)
_CONFIG = ConfigMap({fact: fact for fact in _FACTS})
_KEPT = ("rope_scaling", "rope_theta", "hidden_act")  # what the engine may read otherwise
_PARAMS = "params.json"
_LENGTH = "max_sequence_length"  # the engine's context, which is 2048 without this key


def native_config(source: Source) -> Document | None:
    """Return the source's config, which RTP-LLM's converter copies whatever it was."""
    if source.folder.has(_PARAMS) and not source.folder.has(hf_folder.CONFIG):
        return read_json(source.folder.open(_PARAMS))
    return hf_folder.config_of(source)


def read_config(native: Document, stored: Tensors, where: str) -> tuple[Config, Facts]:
    """Return what a config states, and guesses. `stored` is the first rank, or empty."""
    native = wrappers.language_config(native)
    dialect = dialect_of(native)
    if dialect and not dialect.config.carries_others:
        if native.get("vocab_size", -1) == -1 and EMBEDDING in stored:
            native = native | {"vocab_size": stored[EMBEDDING].rows}
        return dialect.read_config(native, [], where)
    stated, guesses = dict(native), dict[str, object]()
    if "max_position_embeddings" in native:
        stated.pop(_LENGTH, None)
    if isinstance(beyond := stated.pop(BEYOND, None), dict):
        stated |= {key: value for key, value in beyond.items() if key in _KEPT}
    if dialect:
        stated, offered = dialect.read_config(stated, [], where)
        guesses |= offered
        if stored:  # the engine's loader drops the biases of some dialects
            stated["attention_bias"] = f"layers.0.{QKV}.bias" in stored
    for family in families_called("rtp-llm"):
        if any(each.claims and each.claims(native) for each in family.spellings("rtp_llm")):
            stated |= {"model_type": family.name, "architectures": None}
        if SLOPES in stored and ALIBI in family.parts:
            stated["model_type"] = family.name
    return stated, guesses


def write_config(model: Model, dtype: Scalar, stored: Tensors, notes: Notes) -> Document:
    """Return config.json. What the engine would not compute from it is refused."""
    served = served_as(model)
    native = _spell(model, served) | {"torch_dtype": dtype.dtype.name}

    def read_back(each: Model) -> Model:
        stated, guesses = read_config(native, stored, hf_folder.CONFIG)
        if math.isfinite(model.facts["rope_theta"]):
            stated["rope_theta"] = int(model.facts["rope_theta"])  # as the engine cuts it
        stated.pop("hidden_act", None)
        run = describe_stated(stated | {CONTEXT: each.facts[CONTEXT]}, guesses)
        return run.with_facts(sliding_window=None)

    result = reconcile(model, Engine("RTP-LLM", NAME, served.assumes), read_back, notes)
    if context := result.model.facts[CONTEXT]:
        native[_LENGTH] = context
    if rope_type(model.facts.get("rope_scaling")) == "dynamic":
        native[BEYOND] = {"rope_scaling": model.facts["rope_scaling"]}  # the engine miscomputes it
    elif result.kept.keys() - set(WINDOW_FACTS) - {CONTEXT}:
        native[BEYOND] = result.kept
    return native


def _spell(model: Model, served: Spelling) -> Document:
    """Return the config of the dialect or the family that the serving class loads."""
    own = ConfigMap(served.keys).write(model)
    if dialect := dialect_of({"model_type": own.get("model_type")}):
        native = dialect.config.write(model)
    else:
        family = family_named(own.get("model_type")) or model.known_family
        native = {"architectures": [family.architecture], "model_type": family.name}
        native |= {key: model.facts[key] for key in WINDOW_FACTS if key in family.defaults}
    # The engine takes a null for a value.
    return (
        native
        | {key: value for key, value in _CONFIG.write(model).items() if value is not None}
        | own
    )


def served_as(model: Model) -> Spelling:
    """Return the first of a model's spellings that applies to it."""
    family = model.known_family
    family.spelling("rtp_llm")  # refuses a family that has none
    return next(s for s in family.spellings("rtp_llm") if not s.when or s.when(model.facts))
