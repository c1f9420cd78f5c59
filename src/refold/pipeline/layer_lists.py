"""Lists with an item for each layer, which keep their old length when a model is pruned."""

import re
import shlex
from collections.abc import Collection

from refold.lora.merge_config import with_text_facts
from refold.model.layer_names import MTP_COUNTS, stated_count, stated_layers, text_config
from refold.model.model import Model
from refold.tensors.notes import Notes

_BY_LAYER = re.compile(
    r"(mlp_)?layer_types|layers_block_type|no_rope_layers|moe_layer_freq|attn_type_list"
    r"|hybrid_layer_pattern|indexer_types|num_\w+_heads_per_layer"
)


def misfit_lists(model: Model) -> dict[str, str]:
    """Return a sentence for each such list of the wrong length. Some count MTP layers."""
    config, layers = text_config(model.config), _depth(model)
    lengths = (layers, layers + (stated_count(config, MTP_COUNTS) or 0))
    return {
        key: f"{key} has {len(items)} items, and the model has {layers} layer{'s' * (layers > 1)}."
        for key, items in config.items()
        if layers and _BY_LAYER.fullmatch(key) and isinstance(items, list)
        if items and len(items) not in lengths
    }


def fit_lists(model: Model, chosen: Collection[str], notes: Notes) -> Model:
    """Mend each list whose items are all alike, unless `--set` has `chosen` it. Refuse the rest."""
    for key, text in misfit_lists(model).items():
        items = text_config(model.config)[key]
        if key in chosen or items.count(items[0]) < len(items):
            notes.refuse(key, f"{text} Give one for each: --set {shlex.quote(f'{key}=[...]')}")
        else:
            notes.mended(key, f"{text} All were alike, so it now has one for each.")
            model = with_text_facts(model, **{key: items[:1] * _depth(model)})
    return model


def _depth(model: Model) -> int:
    return model.layers if model.family else stated_layers(text_config(model.config)) or 0
