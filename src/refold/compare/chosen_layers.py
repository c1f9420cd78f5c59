"""`diff --layers`: the two sides with only some of their layers."""

from collections.abc import Sequence
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.compare.side import Side
from refold.model.model import Model
from refold.model.options import Layers
from refold.pipeline.layer_cuts import only_layers, require_layers
from refold.pipeline.layers import keep_layers, keep_roles, layer_count
from refold.tensors.notes import Notes


def is_cut_to(model: Model, kept: Layers | None) -> bool:
    """Return whether a model is taken to be what `convert --layers` made of the other side."""
    return bool(kept and layer_count(model) == len(kept))


def with_only_layers(
    sides: Sequence[Side], kept: Layers | None, notes: Sequence[Notes]
) -> list[Side]:
    """Return the sides with these layers, which keep their numbers unless a side is cut."""
    models = [side.content for side in sides if isinstance(side.content, Model)]
    if not kept:
        return list(sides)
    if len(models) < len(sides):
        raise RefoldError("--layers applies to models, not to adapters.")
    cut = [is_cut_to(model, kept) for model in models]
    if not any(cut):
        return [
            _filter_layers(side, model, kept) for side, model in zip(sides, models, strict=True)
        ]
    result = []
    for side, model, done, own in zip(sides, models, cut, notes, strict=True):
        if not done:
            misshapen = keep_roles(side.misshapen, kept)
            result.append(replace(side, content=keep_layers(model, kept, own), misshapen=misshapen))
            continue
        if kept[-1] >= len(kept):
            own.add("warning", f"Its {len(kept)} layers are taken to be those of --layers.")
        result.append(side)
    return result


def _filter_layers(side: Side, model: Model, kept: Layers) -> Side:
    require_layers(kept, layer_count(model))
    if not model.family:
        return replace(side, content=replace(model, extras=only_layers(model.extras, kept)))
    tensors, misshapen = (
        {key: tensor for key, tensor in keyed.items() if key.layer in (None, *kept)}
        for keyed in (model.tensors, side.misshapen)
    )
    return replace(side, content=replace(model, tensors=tensors), misshapen=misshapen)
