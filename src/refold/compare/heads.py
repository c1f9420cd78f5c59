"""Heads and sentence-transformers' modules, which a GGUF may hold otherwise than its source."""

from dataclasses import replace

from refold.compare.naming import Named
from refold.compare.side import Side
from refold.layouts.gguf.heads import with_held_head
from refold.model.model import Model
from refold.model.module_files import modules_of, other_tensors
from refold.model.roles import EMBED
from refold.model.traits import Trait
from refold.spellings.heads import ending_of, with_variant
from refold.tensors.notes import Notes


def with_same_head(a: Side, b: Side) -> tuple[Side, Side, dict[str, str]]:
    """Return both with the head that a GGUF or MLC among them has, and what that leaves out."""
    ours, theirs = _with_head_of(a, b), _with_head_of(b, a)
    left_out = {}
    for label, before, after in (("A", a.content, ours.content), ("B", b.content, theirs.content)):
        if isinstance(before, Model) and isinstance(after, Model) and _lost_head(before, after):
            holder = "GGUF" if any(map(_is_gguf, (a, b))) else "MLC folder"
            text = f"{label}'s language head was not compared, since the {holder} holds none."
            left_out["language head"] = text
    models = [side.content for side in (a, b) if isinstance(side.content, Model)]
    embedders = [bool(model.family and modules_of(model)) for model in models]
    if embedders.count(True) == 1 and all(model.family for model in models):
        label = "AB"[embedders.index(True)]
        left_out["pooling and Dense modules"] = f"Only {label} states how its vectors are pooled."
    return ours, theirs, left_out


def _is_gguf(side: Side) -> bool:
    return isinstance(side.content, Model) and bool(side.content.origin.metadata)


def _lost_head(before: Model, after: Model) -> bool:
    lost = before.tensors.keys() - after.tensors.keys()
    return before.family is not after.family and any(Trait.HEAD in before.traits(k) for k in lost)


def _with_head_of(side: Side, other: Side) -> Side:
    """Return a side with the head that the other's layout would hold it with."""
    model, held = side.content, other.content
    if not (isinstance(model, Model) and isinstance(held, Model) and model.family and held.family):
        return side
    if held.origin.layout == "mlc" and held.family.plain is model.family:
        return replace(side, content=with_variant(model, held.family))
    return _like_its_gguf(side, model, held)


def _like_its_gguf(side: Side, model: Model, gguf: Model) -> Side:
    if model.origin.metadata or not gguf.origin.metadata or not ending_of(gguf.known_family):
        return side
    held = with_held_head(model, Notes()) if EMBED in model.tensors else model
    if ending_of(held.known_family) != ending_of(gguf.known_family):
        return side
    # llama.cpp's converter leaves out a pooler that nothing uses.
    kept = {
        key: tensor
        for key, tensor in held.tensors.items()
        if key in gguf.tensors or Trait.AUXILIARY not in held.traits(key)
    }
    return replace(side, content=replace(held, tensors=kept))


def module_tensors(a: Model, b: Model) -> tuple[Named, Named]:
    """Return the weights of each side's modules, if both are embedders."""
    ours, theirs = modules_of(a), modules_of(b)
    if not (ours and theirs):
        return {}, {}
    both = (ours.tensors | other_tensors(a, ours), theirs.tensors | other_tensors(b, theirs))
    named_a, named_b = ({name: (t, None) for name, t in each.items()} for each in both)
    return named_a, named_b
