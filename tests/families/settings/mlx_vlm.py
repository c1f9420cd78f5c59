"""The multimodal models that mlx-vlm judges: those of WRAPPED, changed where it needs that."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tests.families.settings.towers import WRAPPED
from tests.families.wrapped import Setup
from tests.support.models import torch


@dataclass
class Case:
    setup: Setup
    tokens: int  # that the sample becomes
    # From the processor's output to the inputs of transformers, and from those to mlx-vlm's.
    inputs: Callable = dict
    for_mlx: Callable = dict
    marks: str | None = None  # the input that tells which tokens are the sample's
    as_run: Callable | None = None  # makes a model compute as mlx-vlm does
    accept: tuple[str, ...] = ()
    as_released: Callable = dict  # changes transformers' tensors to those that mlx-vlm converts


def _changed(name, text=None, **changes):
    setup = WRAPPED[name]
    return replace(setup, text=text or setup.text, text_changes=setup.text_changes | changes)


def _in_eighths(name):
    """On a CPU, mlx-vlm gives some patches a neighbour's position unless a side is a power of 2."""
    setup, tile = _changed(name, head_dim=32), {"longest_edge": 56}
    eyes = setup.config["vision_config"] | {"image_size": 56}
    kind, settings = setup.processor
    return replace(
        setup,
        config=setup.config | {"vision_config": eyes, "scale_factor": 2},
        processor=(kind, settings | {"size": tile, "max_image_size": tile}),
        size=(56, 56),
    )


def _open_images_in_every_layer(model):
    def widen(_, arguments, keywords):
        ends = torch.arange(keywords["inputs_embeds"].shape[1])
        behind, seen = ends[:, None] - ends, (ends >= 3) & (ends < 283)
        reaches = {"full_attention": len(ends), "sliding_attention": 5}
        masks = {k: (behind >= 0) & (behind < n) | seen[:, None] & seen for k, n in reaches.items()}
        return arguments, keywords | {
            "attention_mask": {k: m[None, None] for k, m in masks.items()}
        }

    model.model.language_model.register_forward_pre_hook(widen, with_kwargs=True)


def _kimi_inputs(inputs):
    grid = inputs["pixel_values"][0].unfold(1, 7, 7).unfold(2, 7, 7).permute(1, 2, 0, 3, 4)
    return {"pixel_values": grid.flatten(0, 1), "image_grid_thw": torch.tensor([[1, 6, 6]])}


def _kimi_for_mlx(inputs):
    return {"pixel_values": inputs["pixel_values"], "image_grid_hws": torch.tensor([[6, 6]])}


def _with_vision_model(tensors):
    return {n.replace("vision_tower.", "vision_tower.vision_model."): t for n, t in tensors.items()}


def _with_transposed_experts(tensors):
    return {n: t.swapaxes(1, 2) if ".experts." in n else t for n, t in tensors.items()}


def _quick_gelu(model):
    for module in model.vision_model.modules():
        if hasattr(module, "activation_fn"):
            module.activation_fn.forward = lambda x: x * torch.sigmoid(1.702 * x)


_PLAIN_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
_PLAIN_YARN |= {"rope_theta": 300.0, "llama_4_scaling_beta": 0.4}
_KINDS = "mm_token_type_ids"
_KIMI_IDS = {"vision_start_token_id": 7, "video_token_id": 8}

_MLLAMA_TOWER = {"hidden_size": 48, "intermediate_size": 80, "attention_heads": 4, "patch_size": 7}
_MLLAMA_TOWER |= {"image_size": 21, "num_hidden_layers": 3, "num_global_layers": 2}
_MLLAMA_TOWER |= {"intermediate_layers_indices": [0, 2], "vision_output_dim": 144}
_MLLAMA = Setup(
    "mllama",
    "mllama_text_model",
    {"vision_config": _MLLAMA_TOWER},
    ("MllamaImageProcessor", {"size": {"height": 21, "width": 21}}),
    (21, 42),
    text_changes={"num_hidden_layers": 3, "cross_attention_layers": [1]},
)


def _mllama_inputs(inputs):
    """The tokens from the image on attend to the two of four tiles that it fills."""
    seen = ((torch.arange(7)[:, None] >= 3) & (torch.arange(4) < 2)).long()[None, :, None]
    return {k: v for k, v in inputs.items() if k != "num_tiles"} | {"cross_attention_mask": seen}


MLX_VLM = {
    "mllama": Case(_MLLAMA, 1, _mllama_inputs, accept=("text_prompts",)),
    "qwen2_vl": Case(WRAPPED["qwen2_vl"], 15, marks=_KINDS),
    "qwen2_5_vl": Case(WRAPPED["qwen2_5_vl"], 30, marks=_KINDS),
    **{
        name: Case(WRAPPED[name], 9, marks=_KINDS)
        for name in ("qwen3_vl", "qwen3_5", "qwen3_5_moe")
    },
    "qwen3_vl_moe": Case(
        WRAPPED["qwen3_vl_moe"], 9, marks=_KINDS, as_released=_with_transposed_experts
    ),
    **{name: Case(_in_eighths(name), 16) for name in ("idefics3", "smolvlm")},
    "gemma3": Case(
        _changed("gemma3", tie_word_embeddings=True),
        9,
        marks="token_type_ids",
        as_released=_with_vision_model,
    ),
    "gemma4": Case(WRAPPED["gemma4"], 280, marks=_KINDS),
    "gemma4-clamped": Case(
        _changed("gemma4-clamped", use_bidirectional_attention="vision"),
        280,
        marks=_KINDS,
        as_run=_open_images_in_every_layer,
        accept=("image_attention",),
    ),
    "gemma4-audio": Case(WRAPPED["gemma4-audio"], 50, marks=_KINDS),
    "mistral3": Case(WRAPPED["mistral3"], 15),
    "mistral3-mistral": Case(_changed("mistral3", "mistral", sliding_window=None), 15),
    "mistral3-mistral4": Case(
        _changed("mistral3", "mistral4", n_group=1, topk_group=1, rope_parameters=_PLAIN_YARN), 15
    ),
    "llama4": Case(
        _changed("llama4", num_experts_per_tok=1), 9, as_run=_quick_gelu, accept=("hidden_act",)
    ),
    "kimi_k25": Case(
        replace(WRAPPED["kimi_k25"], config=WRAPPED["kimi_k25"].config | _KIMI_IDS),
        9,
        _kimi_inputs,
        _kimi_for_mlx,
        as_released=lambda tensors: {
            n.replace("model.blocks.", "model.layers.").replace("model.mm_", "mm_"): t
            for n, t in tensors.items()
        },
    ),
}
