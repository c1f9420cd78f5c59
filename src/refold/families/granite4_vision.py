"""Granite 4 Vision: a SigLIP, and projectors that each add to one layer of the language model."""

from typing import NamedTuple

from refold.families.granite import GRANITE, STREAMS
from refold.spellings import (
    INSIDE,
    Config,
    ConfigKey,
    Document,
    Facts,
    Family,
    Multimodal,
    Spelling,
    lookup,
    only_read,
    parts,
    q_former,
    shaped,
    vision,
    written,
    wrong_if,
)

_HIDDEN, _PAIRS = "hidden_size", "deepstack_layer_map"
_SPATIAL_SOURCE, _SPATIAL_TARGETS = "spatial_vision_layer", "spatial_target_layers"
_USUAL_TARGETS, _AVERAGED = [12, 15, 18, 21], -1


class _Projector(NamedTuple):
    target: int  # the layer of the language model
    source: int  # the layer of the tower, whose output it takes
    corner: int  # of each square of four patches, which it starts from; or `_AVERAGED`
    name: str


def _list_projectors(facts: Facts) -> list[_Projector]:
    """Return them by their targets, which is llama.cpp's order."""

    def layer_before(state: int) -> int:
        return state - 1 if state >= 0 else state + int(facts["num_hidden_layers"])

    averaging = (
        _Projector(target, layer_before(state), _AVERAGED, f"layerwise_projectors.{number}")
        for number, (state, target) in enumerate(facts[_PAIRS] or ())
    )
    source = layer_before(facts[_SPATIAL_SOURCE])
    picking = (
        _Projector(target, source, corner, f"spatial_projectors.{corner}")
        for corner, target in enumerate(facts[_SPATIAL_TARGETS])
    )
    return sorted([*averaging, *picking])


def _map_streams(config: Document) -> list[int] | None:
    """Return the language model's `STREAMS`. The first projector gives its embeddings."""
    try:
        targets = [target for _, target in config[_PAIRS]]
        targets = sorted(targets + (config.get(_SPATIAL_TARGETS) or _USUAL_TARGETS))[1:]
        layers = range(min(lookup(config, "text_config.num_hidden_layers", 32), 2**12))
    except (KeyError, TypeError, ValueError):  # the tower is refused, and the text needs none
        return None
    return [targets.index(layer) + 1 if layer in targets else -1 for layer in layers]


def _decode_projectors(corners: list[int], facts: Facts) -> Config:
    """Return the keys of the projectors, whose targets only the language model's file has."""
    targets = [0, *(facts[STREAMS].index(number) for number in range(1, len(corners)))]
    states = [source - facts["num_hidden_layers"] for source in facts["_sources"]]
    found = sorted(zip(corners, states, targets, strict=True))
    picking = [each for each in found if each[0] != _AVERAGED]
    return {
        _PAIRS: [[state, target] for corner, state, target in found if corner == _AVERAGED],
        _SPATIAL_SOURCE: picking[0][1],
        _SPATIAL_TARGETS: [target for _, _, target in picking],
    }


def _misplaces_projectors(facts: Facts) -> bool:
    projectors, streams = _list_projectors(facts), facts.get(STREAMS) or ()
    placed = [0, *(layer for layer, number in enumerate(streams) if number > 0)]
    sources = {each.source for each in projectors}
    within = sources <= set(range(facts["num_hidden_layers"]))
    return [each.target for each in projectors] != placed or len(set(placed)) < 2 or not within


def _side(facts: Facts, which: int) -> int:
    """Return the side of a square of queries (0), or of the window that they attend to (1)."""
    return int(facts["downsample_rate"].split("/")[which])


_QUERY_LAYER = q_former.layer(_HIDDEN, _HIDDEN)
_PROJECTOR = (
    parts.norm("project_norm"),
    parts.linear("queries", _HIDDEN, lambda facts: _side(facts, 0) ** 2, parts.Trait.FLOAT32),
    parts.linear("window", _HIDDEN, lambda facts: _side(facts, 1) ** 2, parts.Trait.FLOAT32),
    parts.norm("queries_norm"),
    *(module.part(role) for role, module in _QUERY_LAYER.items()),
    parts.linear("project", _HIDDEN, "text_hidden_size"),
)
_ARRANGEMENT = parts.Part(
    facts=("downsample_rate", "image_grid_pinpoints"),
    restate=lambda facts: {"projectors": [list(each[:3]) for each in _list_projectors(facts)]},
    restated=(_PAIRS, _SPATIAL_SOURCE, _SPATIAL_TARGETS),
)

TOWER = Family(
    name="siglip_vision_model",
    architecture="SiglipVisionModel",
    tower=parts.Tower(
        (parts.PATCHES, parts.patch_positions(), parts.LAYER_NORMS),
        (
            vision.PLAIN_LAYER,
            # They have numbers of their own, so each is listed beside the layer of that number.
            parts.When(
                lambda facts: facts[parts.LAYER] < len(_list_projectors(facts)),
                parts.labelled(lambda f: _list_projectors(f)[f[parts.LAYER]].name, _PROJECTOR),
            ),
        ),
        (parts.FINAL_NORM, parts.norm_over("newline", "text_hidden_size"), _ARRANGEMENT),
    ),
    defaults={
        **vision.SIGLIP_DEFAULTS,
        _PAIRS: None,
        _SPATIAL_SOURCE: -1,
        _SPATIAL_TARGETS: _USUAL_TARGETS,
        "downsample_rate": None,
        "image_grid_pinpoints": [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]],
        "vision_feature_select_strategy": "default",
        q_former.MLP_SIZE: 3072,
        "query_act": "gelu",
        "query_norm_eps": 1e-12,
    },
    biases={
        f"{vision.SIGLIP_BIASES} project_norm queries_norm project": True,
        " ".join(_QUERY_LAYER): True,
    },
    section="vision_config",
    hf=Spelling(
        rows={
            "model.vision_tower.vision_model.embeddings.patch_embedding": shaped(
                "patch", "hidden | color | row | col"
            ),
            "model.vision_tower.vision_model.embeddings.position_embedding": "positions",
            "model.vision_tower.vision_model.encoder.layers.{layer}.layer_norm1": "attn_norm",
            "model.vision_tower.vision_model.encoder.layers.{layer}.self_attn.q_proj": "q",
            "model.vision_tower.vision_model.encoder.layers.{layer}.self_attn.k_proj": "k",
            "model.vision_tower.vision_model.encoder.layers.{layer}.self_attn.v_proj": "v",
            "model.vision_tower.vision_model.encoder.layers.{layer}.self_attn.out_proj": "o",
            "model.vision_tower.vision_model.encoder.layers.{layer}.layer_norm2": "mlp_norm",
            "model.vision_tower.vision_model.encoder.layers.{layer}.mlp.fc1": "up",
            "model.vision_tower.vision_model.encoder.layers.{layer}.mlp.fc2": "down",
            "model.vision_tower.vision_model.post_layernorm": "final_norm",
            "model.image_newline{|}": "newline",
            "model.{label}.norm": "project_norm",
            "model.{label}.query{|}": shaped("queries", "1 | outputs | inputs"),
            "model.{label}.image_positions{|}": shaped("window", "1 | outputs | inputs"),
            "model.{label}.qformer.layernorm": "queries_norm",
            **{
                "model.{label}.qformer.encoder.layer.0." + module.hf: role
                for role, module in _QUERY_LAYER.items()
            },
            "model.{label}.out_linear": "project",
        },
        unused={"vision_tower.head.": {"vision_config.vision_use_head": False}},
        claims=lambda section: section.get("model_type") == "siglip_vision_model",
        keys={
            **vision.PIXEL_KEYS,
            **{key: key for key in (_PAIRS, _SPATIAL_SOURCE, _SPATIAL_TARGETS, "downsample_rate")},
            "image_grid_pinpoints": "image_grid_pinpoints",
            "vision_feature_select_strategy": "vision_feature_select_strategy",
            "qformer_config.intermediate_size": q_former.MLP_SIZE,
            "qformer_config.hidden_act": "query_act",
            "qformer_config.layer_norm_eps": "query_norm_eps",
            "qformer_config.model_type": written("blip_2_qformer"),
            "qformer_config.num_hidden_layers": written(1),
            "qformer_config.cross_attention_frequency": written(1),
            f"text_config.{STREAMS}": only_read(STREAMS),
            "text_config.model_type": only_read("text_type"),
            "preprocessor.size": vision.square("height", "width"),
            "preprocessor.crop_size": vision.square("height", "width"),
            "preprocessor.image_grid_pinpoints": vision.repeated("image_grid_pinpoints"),
            "preprocessor.image_processor_type": written("LlavaNextImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="granite4_vision",
        engine="tools/mtmd/models/granite4-vision.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "v.image_newline{|}": "newline",
            "v.proj_blk.{layer}.norm": "project_norm",
            "v.proj_blk.{layer}.query{|}": shaped("queries", "1 | outputs | inputs"),
            "v.proj_blk.{layer}.img_pos{|}": shaped("window", "1 | outputs | inputs"),
            "v.proj_blk.{layer}.post_norm": "queries_norm",
            **{"v.proj_blk.{layer}." + each.gguf: role for role, each in _QUERY_LAYER.items()},
            "v.proj_blk.{layer}.linear": "project",
        },
        keys={
            **vision.MMPROJ_KEYS,
            "vision.preproc_image_size": vision.repeated("image_size"),
            "vision.projector.query_side": ConfigKey(
                "_queries", int, required=True, encode=lambda facts: _side(facts, 0)
            ),
            "vision.projector.window_side": ConfigKey(
                "downsample_rate",
                int,
                required=True,
                encode=lambda facts: _side(facts, 1),
                decode=lambda side, facts: {"downsample_rate": f"{facts['_queries']}/{side}"},
            ),
            "vision.feature_layer": ConfigKey(
                "_sources",
                list,
                required=True,
                encode=lambda facts: [each.source for each in _list_projectors(facts)],
            ),
            "vision.projector.spatial_offsets": ConfigKey(
                _PAIRS,
                list,
                required=True,
                encode=lambda facts: [each.corner for each in _list_projectors(facts)],
                decode=_decode_projectors,
            ),
            "vision.image_grid_pinpoints": ConfigKey(
                "image_grid_pinpoints",
                list,
                required=True,
                encode=lambda f: [
                    side for size in f["image_grid_pinpoints"] for side in size[::-1]
                ],
                decode=lambda sides, _: {
                    "image_grid_pinpoints": [
                        sides[n : n + 2][::-1] for n in range(0, len(sides), 2)
                    ]
                },
            ),
            "v.proj_blk.0.ffn_up.weight": vision.dimensions(q_former.MLP_SIZE),
            # SigLIP has no class token to leave out.
            "has_vision_encoder": ConfigKey(
                encode=lambda _: True, decode=lambda *_: {"vision_feature_select_strategy": "full"}
            ),
        },
        assumes={
            **vision.OBLONG_MLP,
            "text_type": wrong_if(
                lambda facts: facts.get("text_type") not in (GRANITE.name, *GRANITE.other_names),
                "can add to the layers only of a plain Granite",
            ),
            _PAIRS: wrong_if(
                _misplaces_projectors,
                "needs each projector to take a layer's output and to have a layer of the language "
                "model to itself, and one to have the first",
            ),
            "layer_norm_eps": wrong_if(
                lambda facts: abs(facts["layer_norm_eps"] - 1e-6) > 1e-12,
                "takes the tower's layer_norm_eps for the projectors too, which have 1e-6",
            ),
        },
    ),
)

WRAPPERS = [
    Multimodal(
        name="granite4_vision",
        architecture="Granite4VisionForConditionalGeneration",
        releases=("Granite 4 Vision",),
        text=GRANITE.name,
        any_text=True,
        prefixes=INSIDE,
        towers=(TOWER,),
        tokens={"image_token_index": "<image>"},
        text_facts={STREAMS: _map_streams},
    )
]
