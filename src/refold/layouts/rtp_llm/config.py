"""config.json: written in the keys that RTP-LLM reads, and read in those of any dialect."""

import math
from collections.abc import Iterator

from refold.basics.errors import RefoldError
from refold.containers.documents import Document, read_json
from refold.families import family_named, mentioning
from refold.families.common import wrappers
from refold.families.common.rtp_llm import InRtpLlm
from refold.families.dialects import DIALECTS, dialect_of
from refold.layouts.common import hf_folder
from refold.layouts.common.resolve_config import require_expressible
from refold.layouts.rtp_llm.names import EMBEDDING, NAME, QKV, SLOPES
from refold.model.config import TIED, Config, rope_type
from refold.model.facts import SPECIAL_TOKENS, same_code
from refold.model.mapping.config_map import ConfigMap, Facts
from refold.model.model import Model
from refold.model.parts.positions import ALIBI, WINDOW_FACTS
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
_PARAMS = "params.json"
_LENGTH = "max_sequence_length"  # the engine's context, which is 2048 without this key
# The engine drops the factor of dynamic scaling, which acts only past the context. It is kept here.
_BEYOND = "beyond_context_window"


def native_config(source: Source) -> Document | None:
    """RTP-LLM's converter copies the config of its source, whatever that was."""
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
    if isinstance(beyond := stated.pop(_BEYOND, None), dict):
        stated["rope_scaling"] = beyond.get("rope_scaling")
    if dialect:
        stated, offered = dialect.read_config(stated, [], where)
        guesses |= offered
        if stored:  # the engine's loader drops the biases of some dialects
            stated["attention_bias"] = f"layers.0.{QKV}.bias" in stored
    for family in mentioning(str(native.get("model_type"))):
        for spelling in family.spellings:
            if isinstance(spelling, InRtpLlm) and native.get("model_type") in spelling.also_read:
                stated |= {"model_type": family.name, "architectures": None}
    if SLOPES in stored:
        served = (family for family in mentioning() if family.spelling(InRtpLlm))
        stated["model_type"] = next(family.name for family in served if ALIBI in family.parts)
    return stated, guesses


def write_config(model: Model, dtype: Scalar, stored: Tensors, notes: Notes) -> Document:
    """Return config.json. It fails unless the engine would compute this model from it."""
    facts, window, served = model.facts, model.maths["sliding_window"], served_as(model)
    if dialect := DIALECTS.get(served.dialect or ""):
        native = dialect.config.write(model)
    else:
        family = family_named(served.family) or model.known_family
        native = {"architectures": [family.architecture], "model_type": family.name}
        native |= {key: facts[key] for key in WINDOW_FACTS if key in family.defaults}
    # The engine takes a null for a value.
    native |= {key: value for key, value in _CONFIG.write(model).items() if value is not None}
    native |= ConfigMap(served.keys).write(model) | {"torch_dtype": dtype.dtype.name}
    if rope_type(facts.get("rope_scaling")) == "dynamic":
        native[_BEYOND] = {"rope_scaling": facts["rope_scaling"]}
    if context := window or facts["max_position_embeddings"]:
        native[_LENGTH] = context
    stated, guesses = read_config(native, stored, hf_folder.CONFIG)
    if math.isfinite(facts["rope_theta"]):
        stated["rope_theta"] = int(facts["rope_theta"])  # as the engine cuts it
    stated.pop("hidden_act", None)
    require_expressible(model, stated, guesses, NAME, notes)
    for warning in _warnings(model, served):
        notes.add("warning", warning)
    return native


def served_as(model: Model) -> InRtpLlm:
    family = model.known_family
    for spelling in family.spellings:
        if isinstance(spelling, InRtpLlm) and (not spelling.when or spelling.when(model.facts)):
            # A family that was copied from another has its spellings, and may compute otherwise.
            owners = (f for f in mentioning(spelling.model_type) if spelling in f.spellings)
            if same_code(next(owners, family), family):
                return spelling
    raise RefoldError(f"The {NAME} layout cannot hold a {family.name} model.")


def _warnings(model: Model, served: InRtpLlm) -> Iterator[str]:
    if window := model.maths["sliding_window"]:
        yield (
            f"RTP-LLM has no sliding window. Keep MAX_SEQ_LEN at {window} or less, where it "
            "computes the same."
        )
    if rope_type(model.facts.get("rope_scaling")) == "dynamic":
        yield (
            "RTP-LLM miscomputes dynamic rope scaling, so it is turned off. Keep MAX_SEQ_LEN at "
            f"{model.facts['max_position_embeddings']} or less, where the scaling has no effect."
        )
    yield from (text for text, applies in served.warnings.items() if applies(model.facts))
