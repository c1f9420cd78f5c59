"""MiniCPM-V 2.5 to 4.5: a SigLIP tower, to whose patches a fixed number of queries attend."""

from refold.spellings import (
    ConfigKey,
    Constant,
    Document,
    Family,
    Multimodal,
    OwnCode,
    Spelling,
    coded,
    join,
    only_read,
    parts,
    shaped,
    transposed,
    vision,
)

_WIDTH = "text_hidden_size"
# For each version, its language model and llama.cpp's number for it.
_VERSIONS = {"2.5": ("llama", 2), "2.6": ("qwen2", 3), "4.0": ("llama", 5), "4.5": ("qwen3", 6)}


def _version(stated: object) -> str:
    """Return a config's version. The first that has this tower stated none."""
    return str(float(stated) if isinstance(stated, int) else stated or 2.5)


def _text_type(config: Document) -> str:
    version = _version(config.get("version"))
    return _VERSIONS[version][0] if version in _VERSIONS else f"minicpmv {version}"


_RESAMPLER = (
    parts.linear("queries", _WIDTH, "query_num", parts.Trait.FLOAT32),
    parts.linear("widen", "hidden_size", _WIDTH),
    *(parts.norm_over(role, _WIDTH) for role in ("queries_norm", "widen_norm", "project_norm")),
    *(parts.linear(f"cross_{role}", _WIDTH, _WIDTH) for role in "qkvo"),
    parts.linear("project", _WIDTH, _WIDTH),
)

TOWER = Family(
    name="siglip_vision_model",
    architecture="SiglipVisionTransformer",
    tower=parts.Tower(
        (parts.PATCHES, parts.patch_positions(), parts.LAYER_NORMS),
        vision.PLAIN_LAYER,
        (parts.FINAL_NORM, _RESAMPLER),
    ),
    defaults={
        **vision.SIGLIP_DEFAULTS,
        "version": "2.5",
        "query_num": 64,
        "drop_vision_last_layer": False,
        "scale_resolution": 448,
        "max_slice_nums": 9,
    },
    biases={
        vision.SIGLIP_BIASES: True,
        "queries_norm widen_norm cross_q cross_k cross_v cross_o project_norm": True,
    },
    section="vision_config",
    hf=Spelling(
        engine="modeling_minicpmv.py",
        rows={
            "vpm.embeddings.patch_embedding": shaped("patch", "hidden | color | row | col"),
            "vpm.embeddings.position_embedding": "positions",
            "vpm.encoder.layers.{layer}.layer_norm1": "attn_norm",
            "vpm.encoder.layers.{layer}.self_attn.q_proj": "q",
            "vpm.encoder.layers.{layer}.self_attn.k_proj": "k",
            "vpm.encoder.layers.{layer}.self_attn.v_proj": "v",
            "vpm.encoder.layers.{layer}.self_attn.out_proj": "o",
            "vpm.encoder.layers.{layer}.layer_norm2": "mlp_norm",
            "vpm.encoder.layers.{layer}.mlp.fc1": "up",
            "vpm.encoder.layers.{layer}.mlp.fc2": "down",
            "vpm.post_layernorm": "final_norm",
            "resampler.query{|}": "queries",
            "resampler.ln_q": "queries_norm",
            "resampler.kv_proj": "widen",
            "resampler.ln_kv": "widen_norm",
            "resampler.attn.in_proj_{weight|bias}": join("cross_q cross_k cross_v"),
            "resampler.attn.out_proj": "cross_o",
            "resampler.ln_post": "project_norm",
            "resampler.proj{|}": transposed("project"),
        },
        keys={
            **vision.PIXEL_KEYS,
            "preprocessor.norm_mean": only_read("image_mean"),
            "preprocessor.norm_std": only_read("image_std"),
            "version": ConfigKey(
                "version",
                encode=lambda facts: float(facts["version"]),
                decode=lambda stated, _: {"version": _version(stated)},
            ),
            "query_num": "query_num",
            "drop_vision_last_layer": "drop_vision_last_layer",
            "image_size": "scale_resolution",
            "slice_config.max_slice_nums": "max_slice_nums",
        },
    ),
    gguf=Spelling(
        name="resampler",
        engine="tools/mtmd/models/minicpmv.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "resampler.query{|}": "queries",
            "resampler.ln_q": "queries_norm",
            "resampler.kv": "widen",
            "resampler.ln_kv": "widen_norm",
            "resampler.attn.q": "cross_q",
            "resampler.attn.k": "cross_k",
            "resampler.attn.v": "cross_v",
            "resampler.attn.out": "cross_o",
            "resampler.ln_post": "project_norm",
            "resampler.proj": "project",
        },
        older=(vision.SWAPPED_MLP,),
        # llama.cpp wants this tensor, and works the positions out itself.
        constants={"resampler.pos_embed_k": Constant(lambda facts: [[0.0] * facts[_WIDTH]])},
        keys={
            **vision.MMPROJ_KEYS,
            **vision.MMPROJ_SLICE_KEYS,
            "minicpmv_version": coded("version", {n: v for v, (_, n) in _VERSIONS.items()}, 2),
            "minicpmv_query_num": vision.repeated("query_num"),
            "resampler.query": vision.dimensions("query_num"),
        },
        signed=("minicpmv_version",),
        assumes={**vision.OBLONG_MLP, **vision.SEVENTY_POSITIONS},
    ),
)

WRAPPERS = [
    Multimodal(
        name="minicpmv",
        architecture="MiniCPMV",
        releases=("MiniCPM-V 2.5", "2.6", "4.0", "4.5"),
        own_code=OwnCode(),
        text="qwen2",
        any_text=True,
        text_key=None,
        prefixes=(("", "llm."),),
        towers=(TOWER,),
        text_facts={"model_type": _text_type},
    ),
]
