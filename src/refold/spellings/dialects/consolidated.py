"""Meta's and Mistral's own releases, whose config is params.json."""

import json

from refold.containers.documents import Document
from refold.model.assumptions import wrong_if
from refold.model.config import ABSENT, TIED, Config, Facts, rope_type
from refold.model.keys import ConfigKey, Keys, int_key, only_read
from refold.model.mapping.config_map import ConfigMap, Unsure
from refold.model.parts.positions import WINDOW
from refold.model.rows import Table, interleaved
from refold.model.spelling import Spelling
from refold.spellings.dialects.dialect import Dialect
from refold.tensors.tensor import Tensors

EMBEDDING = "tok_embeddings.weight"
TABLE: Table = {
    "tok_embeddings": "embed",
    "layers.{layer}.attention_norm": "attn_norm",
    "layers.{layer}.attention.wq": interleaved("q"),
    "layers.{layer}.attention.wk": interleaved("k"),
    "layers.{layer}.attention.wv": "v",
    "layers.{layer}.attention.wo": "o",
    "layers.{layer}.ffn_norm": "mlp_norm",
    "layers.{layer}.feed_forward.w1": "gate",
    "layers.{layer}.feed_forward.w3": "up",
    "layers.{layer}.feed_forward.w2": "down",
    "norm": "final_norm",
    "output": "head",
}
_KEYS: Keys = {
    "dim": int_key("hidden_size", required=True),
    "n_layers": int_key("num_hidden_layers", required=True),
    "n_heads": int_key("num_attention_heads", required=True),
    "n_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}
_SCALED_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_SMALL_LLAMA_3_2 = ((2048, 16), (3072, 28))  # (dim, layers) of the models whose rope factor is 32


def _is_mistrals(params: Document) -> bool:
    return "head_dim" in params and "hidden_dim" in params


def _stored_vocabulary(native: Document, stated: Config, ranks: list[Tensors]) -> Document:
    embedding = ranks[0].get(EMBEDDING)
    if stated.get("vocab_size", -1) != -1 or not embedding:
        return {}
    by_rows = embedding.cols == stated["hidden_size"]
    return {"vocab_size": embedding.rows * (len(ranks) if by_rows else 1)}


def _stored_sizes(native: Document, stated: Config, ranks: list[Tensors]) -> Document:
    """Take the size of a head from the queries too, unless a rank seems to be missing."""
    sizes = _stored_vocabulary(native, stated, ranks)
    queries, gate = (
        ranks[0].get(f"layers.0.{n}.weight") for n in ("attention.wq", "feed_forward.w1")
    )
    if queries and gate and gate.rows * len(ranks) == stated["intermediate_size"]:
        size = queries.rows * len(ranks) // stated["num_attention_heads"]
        sizes["head_dim"] = native.get("head_dim", size)
    return sizes


def _feed_forward_size(dim: int, multiple: int, multiplier: float) -> int:
    return multiple * -(-int(multiplier * (8 * dim // 3)) // multiple)


def _feed_forward_keys(facts: Facts) -> tuple[int, object]:
    """Return `multiple_of` and `ffn_dim_multiplier`: round numbers, if any give the size."""
    dim, size = facts["hidden_size"], facts["intermediate_size"]
    multiples = [2**power for power in (8, 10, 12, 9, 11, 7, 6, 5) if size % 2**power == 0]
    for multiplier in (1, *(tenths / 10 for tenths in range(11, 21))):
        for multiple in multiples:
            if _feed_forward_size(dim, multiple, multiplier) == size:
                return multiple, ABSENT if multiplier == 1 else multiplier
    return size, ABSENT if size >= 8 * dim // 3 else (size + 0.5) / (8 * dim // 3)


def _own_head_size(facts: Facts) -> bool:
    return bool(facts["head_dim"] * facts["num_attention_heads"] != facts["hidden_size"])


def _is_llama_3(facts: Facts) -> bool:
    return facts.get("vocab_size") == 128256


def _context(facts: Facts) -> int:
    if facts["rope_scaling"] or _is_llama_3(facts):
        return 131072 if facts["rope_scaling"] else 8192
    if facts["rope_theta"] == 1e6:  # Code Llama
        return 16384
    return 2048 if facts["rms_norm_eps"] == 1e-6 else 4096


def _rope_factor(facts: Facts) -> object:
    small = (facts["hidden_size"], facts["num_hidden_layers"]) in _SMALL_LLAMA_3_2
    return (32.0 if small else 8.0) if facts["rope_scaling"] else ABSENT


_META_KEYS: Keys = {
    **_KEYS,
    "multiple_of": ConfigKey("_multiple", int, 256, encode=lambda f: _feed_forward_keys(f)[0]),
    "ffn_dim_multiplier": ConfigKey(
        "intermediate_size",
        float,
        1,
        encode=lambda facts: _feed_forward_keys(facts)[1],
        decode=lambda multiplier, f: {
            "intermediate_size": _feed_forward_size(
                f["hidden_size"], f["_multiple"], multiplier or 1
            )
        },
    ),
    "head_dim": ConfigKey(
        "head_dim",
        default=None,
        encode=lambda facts: facts["head_dim"] if _own_head_size(facts) else ABSENT,
        decode=lambda size, f: {"head_dim": size or f["hidden_size"] // f["num_attention_heads"]},
    ),
    "use_scaled_rope": ConfigKey(
        "rope_scaling",
        default=False,
        encode=lambda facts: rope_type(facts["rope_scaling"]) == "llama3" or ABSENT,
        decode=lambda scaled, _: {"rope_scaling": dict(_SCALED_ROPE) if scaled else None},
    ),
}
META = Dialect(
    spelling=Spelling(
        name="meta",
        engine="llama_models/llama3/model.py",
        claims=lambda params: "dim" in params and not _is_mistrals(params),
        rows=TABLE,
        keys=_META_KEYS,
        assumes={
            "hidden_act": "silu",
            "attention_bias": False,
            "mlp_bias": False,
            "head_dim": wrong_if(
                _own_head_size, "takes head_dim to be dim / n_heads, so it cannot load this model"
            ),
        },
        head="stored",
    ),
    summary="Meta's Llama releases: params.json and consolidated.NN.pth",
    family="llama",
    reading=ConfigMap(
        defaults={"rope_theta": 10000.0, "rms_norm_eps": 1e-5},
        guesses={
            TIED: False,
            "max_position_embeddings": _context,
            "rope_scaling.factor": _rope_factor,
            "bos_token_id": lambda facts: 128000 if _is_llama_3(facts) else 1,
            "eos_token_id": lambda facts: 128001 if _is_llama_3(facts) else 2,
        },
        foreign=("vision_chunk_size", "quantization_args", "lora_args", "moe_args", "moe"),
    ),
    measured=_stored_sizes,
)


def _one_window(stated: object, _: Facts) -> Config:
    """Return the window, whose size params.json may give as text or repeat for each layer."""
    value = json.loads(stated[:4096]) if isinstance(stated, str) else stated
    sizes = (value or [None]) if isinstance(value, list) else [value]
    if any(size != sizes[0] for size in sizes):
        raise ValueError("sliding_window differs between layers, unlike a stock Mistral's")
    return {"sliding_window": sizes[0]}


def _mistral_base(facts: Facts) -> object:
    """Return mistral-inference's default. With a window, that depends on its version."""
    if not facts["sliding_window"]:
        return 1e6
    first_release = (facts["hidden_size"], facts["num_hidden_layers"]) == (4096, 32)
    return 1e4 if first_release else Unsure(1e4)


_MISTRAL_KEYS: Keys = {
    **_KEYS,
    "head_dim": "head_dim",
    "hidden_dim": "intermediate_size",
    "max_position_embeddings": ConfigKey("max_position_embeddings", older=("max_seq_len",)),
    "sliding_window": ConfigKey(
        "sliding_window",
        default=None,
        older=("_sliding_window",),
        encode=lambda facts: WINDOW.maths(dict(facts))["sliding_window"] or ABSENT,
        decode=_one_window,
    ),
    # vLLM obeys it and mistral-inference does not, so a model that needs it is not written.
    "activation": only_read(ConfigKey("hidden_act", str, "silu")),
}
MISTRAL = Dialect(
    spelling=Spelling(
        name="mistral",
        engine="mistral_inference/transformer.py",
        claims=_is_mistrals,
        rows=TABLE,
        keys=_MISTRAL_KEYS,
        assumes={"rope_scaling": None},
        head="stored",
    ),
    summary="Mistral's releases: params.json and consolidated.safetensors",
    family="mistral",
    reading=ConfigMap(
        required=("head_dim", "hidden_dim", "n_kv_heads", "norm_eps"),
        guesses={
            TIED: False,
            "rope_theta": _mistral_base,
            "max_position_embeddings": 32768,
        },
        foreign=(
            *("moe", "lora", "vision_encoder", "multimodal", "quantization"),
            *("yarn", "llama_4_scaling", "kv_lora_rank"),
        ),
    ),
    measured=_stored_vocabulary,
)
