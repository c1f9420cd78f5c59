"""Gemma 3n's MobileNetV5, whose blocks are fixed. llama.cpp does not run the model's audio tower."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from refold.spellings import (
    INSIDE,
    Config,
    Facts,
    Family,
    Multimodal,
    Row,
    Spelling,
    as_row,
    computed,
    int_key,
    parts,
    roles_in,
    shaped,
    vision,
    written,
    wrong_if,
)


class _Block(NamedTuple):
    kind: str  # `edge` and `inverted` residuals, or `attention`
    width: int = 0  # of its output, if that is not its input's
    expansion: int = 0
    kernels: tuple[int, int] = (0, 0)  # of the depthwise convolutions before and after it expands
    heads: tuple[int, int] = (0, 0)  # their number and size
    strided: bool = False  # keys and values come from every second pixel


_MLP = _Block("inverted", expansion=2)
# timm's mobilenetv5_300m_enc, stage by stage.
_STAGES = (
    [_Block("edge", 128, 4)] * 3,
    [_Block("inverted", 256, 6, (3, 5)), *(_Block("inverted", 0, 4, (k, 0)) for k in (5, 3, 5, 3))],
    [
        _Block("inverted", 640, 6, (5, 5)),
        *[_Block("inverted", 0, 4, (5, 0))] * 7,
        _Block("inverted", expansion=1),
        *[_Block("attention", heads=(12, 64), strided=True), _MLP] * 14,
    ],
    [_Block("inverted", 1280, 6, (5, 5)), *[_Block("attention", heads=(16, 96)), _MLP] * 19],
)
_STARTS = [sum(map(len, _STAGES[:stage])) for stage in range(len(_STAGES))]
_DEPTHWISE = ("dw_start_conv", "dw_mid_conv", "down_conv")  # llama.cpp takes these only in F16
_STEM, _OUTPUT = 64, 2048
Shapes = dict[str, tuple[parts.Size, ...]]


def _scale_width(width: int) -> parts.Size:
    """Return the size of a stage, which timm can narrow by one factor. No release does."""
    return lambda facts: int(width * (facts["model_args"] or {}).get("channel_multiplier", 1))


def _modules(block: _Block, inputs: int, size: Callable[[int], parts.Size]) -> Shapes:
    """Return a block's modules, each with its outputs, and a convolution's inputs and kernel."""
    narrow, wide = size(inputs), size(inputs * block.expansion)
    outputs, (start, mid) = _scale_width(block.width or inputs), block.kernels
    if block.kind == "edge":
        return {
            "conv_exp": (wide, narrow, 3),
            "bn1": (wide,),
            "conv_pwl": (outputs, wide, 1),
            "bn2": (outputs,),
        }
    found: Shapes = {"layer_scale.gamma": (outputs,)}
    if block.kind == "inverted":
        found |= {"dw_start.conv": (narrow, 1, start), "dw_start.bn": (narrow,)} if start else {}
        found |= {"pw_exp.conv": (wide, narrow, 1), "pw_exp.bn": (wide,)}
        found |= {"dw_mid.conv": (wide, 1, mid), "dw_mid.bn": (wide,)} if mid else {}
        return found | {"pw_proj.conv": (outputs, wide, 1), "pw_proj.bn": (outputs,)}
    heads, head = block.heads
    found |= {"norm": (narrow,), "attn.query.proj": (heads * head, narrow, 1)}
    for name in ("attn.key", "attn.value"):
        found |= (
            {f"{name}.down_conv": (narrow, 1, 3), f"{name}.norm": (narrow,)}
            if block.strided
            else {}
        )
        found[f"{name}.proj"] = (head, narrow, 1)
    return found | {"attn.output.proj": (outputs, heads * head, 1)}


def _part(
    role: str, outputs: parts.Size, inputs: parts.Size = 0, kernel: parts.Size = 0
) -> parts.Part:
    """Return a convolution, or without inputs a vector. Its states are too large for F16."""
    if not inputs:
        return parts.norm_over(role, outputs)
    axes = {"outputs": outputs, "inputs": inputs, "row": kernel, "col": kernel}
    return parts.Part(parts.roles(parts.Trait.FLOAT32, **{role: "outputs | inputs row col"}), axes)


def _convolution(role: str) -> Row:
    return shaped(role, "outputs | inputs | row | col")


def _blocks() -> tuple[parts.Parts, dict[str, Row | str], dict[str, Row | str]]:
    """Return the parts of all blocks, and their rows in `hf` and in the mmproj file."""
    layers, in_hf, in_gguf, inputs = [], {}, {}, _STEM
    for stage, (start, blocks) in enumerate(zip(_STARTS, _STAGES, strict=True)):
        for layer, block in enumerate(blocks, start):
            own = []
            for module, sizes in _modules(block, inputs, _scale_width if layer else int).items():
                role, name = (
                    f"stage_{stage}_{module.replace('.', '_')}",
                    f"{stage}.{{layer-{start}}}.{module}",
                )
                own.append(_part(role, *sizes))
                row: Row | str = _convolution(role) if sizes[1:] else role
                name += "{|}" * (is_scale := module == "layer_scale.gamma")
                in_hf[f"model.vision_tower.timm_model.blocks.{name}"] = row
                in_gguf[f"v.blk.{name}"] = shaped(role, "1 | channel | 1 | 1") if is_scale else row
            layers.append(parts.When(partial(_is_layer, layer), tuple(own)))
            inputs = block.width or inputs
    return tuple(layers), in_hf, in_gguf


def _is_layer(layer: int, facts: Config) -> bool:
    return bool(facts[parts.LAYER] == layer)


def _multiplier(shape: list[int], _: Facts) -> Config | None:
    return None if shape[0] == 128 else {"channel_multiplier": shape[0] / 128}


_LAYERS, _HF_BLOCKS, _GGUF_BLOCKS = _blocks()
_JOINED, _FUSED = (
    _scale_width(640 + 1280),
    _scale_width(2 * (640 + 1280)),
)  # the last two stages, together

TOWER = Family(
    name="gemma3n_vision",
    architecture="TimmWrapperModel",
    tower=parts.Tower(
        (_part("stem", _STEM, 3, 3), _part("stem_bias", _STEM), _part("stem_norm", _STEM)),
        _LAYERS,
        (
            (_part("fuse_up", _FUSED, _JOINED, 1), _part("fuse_up_norm", _FUSED)),
            (_part("fuse", _OUTPUT, _FUSED, 1), _part("fuse_norm", _OUTPUT)),
            (_part("final_norm", _OUTPUT), _part("project_norm", _OUTPUT)),
            parts.linear("project", _OUTPUT, "text_hidden_size"),
            # transformers embeds the tokens around an image with these.
            (parts.linear("marks", _OUTPUT, "vocab_size"), _part("marks_norm", _OUTPUT)),
        ),
    ),
    defaults={
        "num_hidden_layers": sum(map(len, _STAGES)),
        "architecture": "mobilenetv5_300m_enc",
        "model_args": None,
        "vocab_size": 128,
        "rms_norm_eps": 1e-06,
        "image_size": 768,
        "vision_soft_tokens_per_image": 256,
    },
    section="vision_config",
    hf=Spelling(
        rows={
            "model.vision_tower.timm_model.conv_stem.conv": _convolution("stem"),
            "model.vision_tower.timm_model.conv_stem.conv.bias{|}": "stem_bias",
            "model.vision_tower.timm_model.conv_stem.bn": "stem_norm",
            "model.vision_tower.timm_model.msfa.ffn.pw_exp.conv": _convolution("fuse_up"),
            "model.vision_tower.timm_model.msfa.ffn.pw_exp.bn": "fuse_up_norm",
            "model.vision_tower.timm_model.msfa.ffn.pw_proj.conv": _convolution("fuse"),
            "model.vision_tower.timm_model.msfa.ffn.pw_proj.bn": "fuse_norm",
            "model.vision_tower.timm_model.msfa.norm": "final_norm",
            "model.embed_vision.soft_embedding_norm": "project_norm",
            "model.embed_vision.embedding_projection": "project",
            "model.embed_vision.embedding": "marks",
            "model.embed_vision.hard_embedding_norm": "marks_norm",
            **_HF_BLOCKS,
        },
        keys={
            "vision_soft_tokens_per_image": "vision_soft_tokens_per_image",
            "preprocessor.size.height": "image_size",
            "preprocessor.size.width": vision.repeated("image_size"),
            "preprocessor.do_normalize": written(False),
            "preprocessor.image_processor_type": written("SiglipImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="gemma3nv",
        engine="tools/mtmd/models/mobilenetv5.cpp",
        rows={
            "v.conv_stem.conv": _convolution("stem"),
            "v.conv_stem.conv.bias{|}": shaped("stem_bias", "1 | channel | 1 | 1"),
            "v.conv_stem.bn": "stem_norm",
            "v.msfa.ffn.pw_exp.conv": _convolution("fuse_up"),
            "v.msfa.ffn.pw_exp.bn": "fuse_up_norm",
            "v.msfa.ffn.pw_proj.conv": _convolution("fuse"),
            "v.msfa.ffn.pw_proj.bn": "fuse_norm",
            "v.msfa.norm": "final_norm",
            "mm.soft_emb_norm": "project_norm",
            "mm.input_projection": "project",
            "mm.embedding": "marks",
            "mm.hard_emb_norm": "marks_norm",
            **_GGUF_BLOCKS,
        },
        # llama.cpp's converter leaves the scales as plain vectors, which llama.cpp cannot apply.
        older=(
            {name: as_row(row).roles[0] for name, row in _GGUF_BLOCKS.items() if "gamma" in name},
        ),
        types={role: "f16" for role in roles_in(_GGUF_BLOCKS) if role.endswith(_DEPTHWISE)},
        keys={
            "has_vision_encoder": computed(True, bool),
            "vision.projection_dim": vision.repeated("text_hidden_size"),
            "vision.image_size": int_key("image_size", required=True),
            # llama.cpp takes the ratio of the two sizes for the number of an image's tokens.
            "vision.patch_size": written(lambda facts: facts["image_size"] // 256),
            "vision.image_mean": written([0.0] * 3),
            "vision.image_std": written([1.0] * 3),
            "vision.attention.layer_norm_epsilon": written(1e-6),
            # It wants these, and takes every size from the tensors.
            "vision.embedding_length": written(_OUTPUT),
            "vision.feed_forward_length": written(4 * _OUTPUT),
            "vision.block_count": written(128),
            "vision.attention.head_count": written(8),
            "v.blk.0.0.bn2.weight": vision.measured("model_args", _multiplier),
            "mm.embedding.weight": vision.dimensions("vocab_size"),
        },
        assumes={
            "hidden_size": wrong_if(
                lambda facts: facts["text_hidden_size"] != _OUTPUT,
                "needs a language model as wide as this tower",
            ),
            "image_size": wrong_if(
                lambda facts: facts["image_size"] % 256,
                "needs an image whose side is a multiple of 256",
            ),
        },
    ),
)

WRAPPERS = [
    Multimodal(
        name="gemma3n",
        architecture="Gemma3nForConditionalGeneration",
        releases=("Gemma 3n",),
        text="gemma3n_text",
        prefixes=INSIDE,
        towers=(TOWER,),
        not_run={"audio_config": ("audio_tower.", "embed_audio.")},
        tokens={
            "boi_token_id": "<start_of_image>",
            "eoi_token_id": "<end_of_image>",
            "image_token_id": "<image_soft_token>",
            "boa_token_id": "<start_of_audio>",
            "eoa_token_id": "<end_of_audio>",
            "audio_token_id": "<audio_soft_token>",
        },
    ),
]
