"""config.json: written in the keys that RTP-LLM reads, and read in those of any dialect."""

import math
from collections.abc import Iterator

from refold.containers.documents import Document, read_json
from refold.errors import RefoldError
from refold.families import all_families
from refold.families.common import wrappers
from refold.families.llama import BAICHUAN_ALIBI
from refold.job import Job
from refold.layouts.common import hf_folder
from refold.layouts.common.resolve_config import require_expressible
from refold.layouts.common.table_layout import Guesses
from refold.layouts.consolidated import meta, mistral
from refold.layouts.dialects import llama as llama_dialects
from refold.layouts.rtp_llm.names import EMBEDDING, NAME, QKV, SLOPES
from refold.lazy.codec import Scalar
from refold.lazy.tensor import Tensors
from refold.mapping.config_map import ConfigMap
from refold.model.config import TIED, Config, rope_type
from refold.model.facts import SPECIAL_TOKENS
from refold.model.model import Model
from refold.model.parts.decoder import NORMALIZED_HEAD
from refold.model.parts.positions import WINDOW_FACTS
from refold.storage.folder import Source

# A family, and the MODEL_TYPE that serves it.
MODEL_TYPES = {
    "llama": "llama",
    "mistral": "mistral",
    "gemma": "gemma",
    "cohere": "cohere",
    "qwen2": "qwen_2",
    "qwen3": "qwen_3",
    "phi3": "llama",
    BAICHUAN_ALIBI.name: "baichuan",
}
_FACTS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "rms_norm_eps", "layer_norm_eps"),
    *("max_position_embeddings", "rope_theta", TIED, *SPECIAL_TOKENS),
    # The engine goes by the tensors, or ignores these. They are here for reading back.
    *("attention_bias", "mlp_bias", "use_qk_norm", "logit_scale"),
)
_CONFIG = ConfigMap({fact: fact for fact in _FACTS})
_LENGTH = "max_sequence_length"  # the engine's context, which is 2048 without this key
_ORIGINAL = "original_max_position_embeddings"
# The engine drops the factor of dynamic scaling, which acts only past the context. It is kept here.
_BEYOND = "beyond_context_window"
_ROPE_KEYS = {  # for its Llama loader; that of Qwen reads none
    "linear": (),
    "yarn": ("beta_fast", "beta_slow"),
    "llama3": ("low_freq_factor", "high_freq_factor"),
}
_DIALECTS = (
    *(llama_dialects.YI, llama_dialects.BAICHUAN),
    *(llama_dialects.INTERNLM, llama_dialects.INTERNLM2),
)
_ALSO_LLAMA = ("xverse", "aquila")
_ALIBI_LAYERS = 40  # by which the engine tells Baichuan-13B


def native_config(source: Source) -> Document | None:
    """RTP-LLM's converter copies the config of its source, whatever that was."""
    if source.folder.has(meta.PARAMS) and not source.folder.has(hf_folder.CONFIG):
        return read_json(source.folder.open(meta.PARAMS))
    return hf_folder.config_of(source)


def read_config(native: Document, stored: Tensors, where: str) -> tuple[Config, Guesses]:
    """`stored` is the first rank, if it is at hand."""
    native = wrappers.language_config(native)
    stated, guesses = dict(native), {}
    if "dim" in native:
        vendor = mistral.LAYOUT if mistral.LAYOUT.claims(native) else meta.LAYOUT
        if native.get("vocab_size", -1) == -1 and EMBEDDING in stored:
            native = native | {"vocab_size": stored[EMBEDDING].rows}
        return vendor.read_config(native, [], where)
    if "max_position_embeddings" in native:
        stated.pop(_LENGTH, None)
    if isinstance(beyond := stated.pop(_BEYOND, None), dict):
        stated["rope_scaling"] = beyond.get("rope_scaling")
    for dialect in _DIALECTS:
        if native.get("model_type") in dialect.model_types:
            stated, offered = dialect.read_config(stated, [], where)
            guesses = dict(offered)
            if stored:  # the engine's loader drops the biases of some dialects
                stated["attention_bias"] = f"layers.0.{QKV}.bias" in stored
    if native.get("model_type") in _ALSO_LLAMA:
        stated |= {"model_type": "llama", "architectures": None}
    if SLOPES in stored:
        stated["model_type"] = BAICHUAN_ALIBI.name
    return stated, guesses


def write_config(model: Model, dtype: Scalar, stored: Tensors, job: Job) -> Document:
    """It fails unless the engine would compute this model from it."""
    facts, window = model.facts, model.maths["sliding_window"]
    served = served_as(model)
    if served.startswith("baichuan"):
        native = llama_dialects.BAICHUAN.write_config(model, job) | {"rope_scaling": None}
        native[NORMALIZED_HEAD] = served == "baichuan2"
    else:
        family = all_families()[next(k for k, name in MODEL_TYPES.items() if name == served)]
        native = {"architectures": [family.architecture], "model_type": family.name}
        native["rope_scaling"] = None if served.startswith("qwen") else _rope_scaling(model)
        native |= {key: facts[key] for key in WINDOW_FACTS if key in family.defaults}
    # The engine takes a null for a value.
    native |= {key: value for key, value in _CONFIG.write(model).items() if value is not None}
    native["torch_dtype"] = dtype.dtype.name
    if rope_type(facts["rope_scaling"]) == "dynamic":
        native[_BEYOND] = {"rope_scaling": facts["rope_scaling"]}
    if context := window or facts["max_position_embeddings"]:
        native[_LENGTH] = context
    stated, guesses = read_config(native, stored, hf_folder.CONFIG)
    if math.isfinite(facts["rope_theta"]):
        stated["rope_theta"] = int(facts["rope_theta"])  # as the engine cuts it
    stated.pop("hidden_act", None)
    require_expressible(model, stated, guesses, NAME, job.notes)
    for warning in _warnings(model):
        job.notes.add("warning", warning)
    return native


def served_as(model: Model) -> str:
    family = model.known_family
    if family.name not in MODEL_TYPES:
        raise RefoldError(f"The {NAME} layout cannot hold a {family.name} model.")
    if model.config.get(NORMALIZED_HEAD):
        return "baichuan2"
    windowed = MODEL_TYPES[family.name] == "llama" and model.maths["sliding_window"]
    return "mistral" if windowed else MODEL_TYPES[family.name]


def _rope_scaling(model: Model) -> Config | None:
    """The keys that the engine reads. If any other matters, the model is refused later."""
    scaling = model.facts["rope_scaling"]
    kind = rope_type(scaling)
    if kind not in _ROPE_KEYS:
        return None
    if kind == "yarn" and _ORIGINAL not in scaling:
        raise RefoldError(
            f"RTP-LLM needs a length for yarn. Give --set rope_scaling.{_ORIGINAL}=N."
        )
    keys = ("factor", _ORIGINAL, *_ROPE_KEYS[kind])
    return {"rope_type": kind} | {key: scaling[key] for key in keys if key in scaling}


def _warnings(model: Model) -> Iterator[str]:
    if window := model.maths["sliding_window"]:
        yield (
            f"RTP-LLM has no sliding window. Keep MAX_SEQ_LEN at {window} or less, where it "
            "computes the same."
        )
    if rope_type(model.facts["rope_scaling"]) == "dynamic":
        yield (
            "RTP-LLM miscomputes dynamic rope scaling, so it is turned off. Keep MAX_SEQ_LEN at "
            f"{model.facts['max_position_embeddings']} or less, where the scaling has no effect."
        )
    if model.known_family.name == "cohere":
        yield (
            "RTP-LLM's Cohere class turns rotary positions off and ignores logit_scale, so it "
            "needs correcting before it computes this model."
        )
    if model.family is BAICHUAN_ALIBI and model.layers != _ALIBI_LAYERS:
        yield f"RTP-LLM turns ALiBi on only for a Baichuan of {_ALIBI_LAYERS} layers."
