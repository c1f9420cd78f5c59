"""Where the GGUFs of Ollama's own converter differ from llama.cpp's.

They hold a model's towers in the same file, and have other names for some architectures, keys and
tensors. What a file leaves out is as Ollama runs it: llama/compat/llama-ollama-compat.cpp.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from refold.containers.documents import Document
from refold.model.keys import Keys, float_key, int_key
from refold.spellings import vision
from refold.tensors.tensor import Tensors

TOWER_NAMES = ("v.", "mm.", "a.", "model.vision_tower.")
TOWER_KEYS: Keys = {
    "vision.block_count": int_key("num_hidden_layers", required=True),
    "vision.embedding_length": int_key("hidden_size", required=True),
    "vision.attention.head_count": int_key("num_attention_heads", required=True),
    "vision.patch_size": int_key("patch_size", required=True),
    "vision.image_mean": vision.MMPROJ_KEYS["vision.image_mean"],
    "vision.image_std": vision.MMPROJ_KEYS["vision.image_std"],
}
QWEN_TOWER_KEYS: Keys = {
    **TOWER_KEYS,
    "vision.spatial_merge_size": int_key("spatial_merge_size"),
    "vision.rope.freq_base": float_key("rope_theta"),
}
_SECTIONS, _GAIN = "rope.dimension_sections", "rope.scaling.attn_factor"
_PATTERN = "attention.sliding_window_pattern"


@dataclass(frozen=True)
class Variant:
    """How to restate a file of one of Ollama's architectures as llama.cpp has it."""

    architecture: str = ""  # llama.cpp's, if that is another
    wrapper: str = ""  # the multimodal model, if the file has towers
    marks: tuple[str, ...] = ()  # keys and tensors that only Ollama's files have, besides towers
    keys: Mapping[str, str | None] = field(default_factory=dict)  # llama.cpp's, or None to drop it
    neutral: Document = field(default_factory=dict)  # keys that are dropped if they have this value
    # Given the keys and the tensors, returns the keys to add or to replace.
    derive: Callable[[Document, Tensors], Document] = lambda keys, tensors: {}
    names: Mapping[str, str] = field(default_factory=dict)  # ends of names, and llama.cpp's
    pre_tokenizer: str = ""  # where Ollama states only its default
    tokenizer: str = ""  # where Ollama calls it SentencePiece's


def _fill_sections(keys: Document, *usual: int) -> Document:
    sections = keys.get(_SECTIONS) or keys.get("rope.mrope_section") or usual
    return {_SECTIONS: [*sections, 0][:4]}


def _derive_delta_net(keys: Document, _: Tensors) -> Document:
    """Layers without attention have no key/value heads."""
    heads = keys.get("attention.head_count_kv")
    if not isinstance(heads, list):
        return {}
    period = [*map(bool, heads), True].index(True) + 1
    listed = {"attention.recurrent_layers": [not count for count in heads]}
    return listed | {"attention.head_count_kv": max(heads), "full_attention_interval": period}


def _derive_qwen3_5(keys: Document, tensors: Tensors) -> Document:
    if keys.get("ssm.v_head_reordered") is False:
        raise ValueError("its value heads are not in llama.cpp's order")
    return _derive_delta_net(keys, tensors) | _fill_sections(keys, 11, 11, 10)


def _derive_qwen3_vl(keys: Document, _: Tensors) -> Document:
    taps = len(keys.get("vision.deepstack_visual_indexes") or ())
    return _fill_sections(keys, 24, 20, 20) | {"n_deepstack_layers": taps}


def _derive_gemma3(keys: Document, _: Tensors) -> Document:
    """Return Gemma 3's rope scaling.

    The releases with a long context scale their positions, which no key says.
    """
    usual: Document = {"attention.layer_norm_rms_epsilon": 1e-6}
    usual |= {} if "rope.global.freq_base" in keys else {"rope.freq_base": 1e6}
    if keys.get("context_length", 0) >= 131072:
        usual |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return {key: value for key, value in usual.items() if key not in keys}


def _derive_olmo3(keys: Document, _: Tensors) -> Document:
    """Ollama states YaRN's whole attention factor, and llama.cpp what it has beyond the usual."""
    gain, stretch = keys.get(_GAIN), keys.get("rope.scaling.factor", 1)
    derived: Document = {_GAIN: gain / (1 + 0.1 * math.log(stretch))} if gain else {}
    slides = keys.get(_PATTERN)
    if isinstance(slides, list):  # llama.cpp takes only a period
        period = [*slides, False].index(False) + 1
        if slides == [(layer + 1) % period > 0 for layer in range(len(slides))]:
            derived[_PATTERN] = period
    return derived


def _derive_gpt_oss(keys: Document, tensors: Tensors) -> Document:
    gates = tensors.get("blk.0.ffn_gate_exps.weight")
    width = {"expert_feed_forward_length": gates.shape[-2]} if gates else {}
    return width | {"rope.scaling.type": "yarn"}


def _derive_latent_sizes(keys: Document, _: Tensors) -> Document:
    """Ollama has the sizes of a head and those of its latent under each other's keys."""
    pairs = [
        (f"attention.{side}_length", f"attention.{side}_length_mla") for side in ("key", "value")
    ]
    swapped = {a: keys.get(b) for pair in pairs for a, b in (pair, pair[::-1])}
    return swapped | {"attention.head_count_kv": 1}


_OF_DELTA_NETS: Mapping[str, None] = dict.fromkeys(
    ("mrope_sections", "rope.mrope_section", "rope.mrope_interleaved", "ssm.v_head_reordered")
)
_NORMALIZED = {"norm_top_k_prob": True}
_DT = {".ssm_dt": ".ssm_dt.bias"}
_NO_SECTIONS = {"rope.mrope_section": None}

VARIANTS: Mapping[str, Variant] = {
    "gemma3": Variant(wrapper="gemma3", derive=_derive_gemma3),
    "gemma4": Variant(
        wrapper="gemma4",
        tokenizer="gemma4",
        names={".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale"},
    ),
    "glm4moelite": Variant("deepseek2", derive=_derive_latent_sizes, pre_tokenizer="glm4"),
    "gptoss": Variant(
        "gpt-oss",
        derive=_derive_gpt_oss,
        names={
            ".attn_out.weight": ".attn_output.weight",
            ".attn_out.bias": ".attn_output.bias",
            ".attn_sinks": ".attn_sinks.weight",
            ".ffn_norm.weight": ".post_attention_norm.weight",
        },
        pre_tokenizer="gpt-4o",
    ),
    "llama4": Variant(),
    "mistral3": Variant(
        wrapper="mistral3",
        marks=("rope.scaling_beta", "rope.scaling.beta_fast", "rope.scaling.mscale"),
        keys={
            "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
            "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
            "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
            "rope.scaling_beta": "attention.temperature_scale",
        },
        neutral={"rope.scaling.mscale": 1},
        pre_tokenizer="tekken",
    ),
    "olmo3": Variant("olmo2", derive=_derive_olmo3),
    "qwen25vl": Variant(
        "qwen2vl",
        "qwen2_5_vl",
        keys=_NO_SECTIONS,
        derive=lambda keys, _: _fill_sections(keys, 16, 24, 24),
    ),
    "qwen3next": Variant(
        marks=("blk.0.ssm_dt",), neutral=_NORMALIZED, derive=_derive_delta_net, names=_DT
    ),
    **{
        name: Variant(
            wrapper=wrapper,
            marks=("ssm.v_head_reordered",),
            keys=_OF_DELTA_NETS,
            neutral=_NORMALIZED,
            derive=_derive_qwen3_5,
            names=_DT,
        )
        for name, wrapper in (("qwen35", "qwen3_5"), ("qwen35moe", "qwen3_5_moe"))
    },
    **{
        name: Variant(
            wrapper=wrapper, keys=_NO_SECTIONS, neutral=_NORMALIZED, derive=_derive_qwen3_vl
        )
        for name, wrapper in (("qwen3vl", "qwen3_vl"), ("qwen3vlmoe", "qwen3_vl_moe"))
    },
}
