"""Encoders, which MLC runs without a head, and whose first vector it returns."""

from refold.basics.errors import listed
from refold.layouts.mlc.model_config import NAME
from refold.model.model import Model
from refold.model.module_files import modules_of
from refold.spellings import heads
from refold.tensors.notes import Notes

# `mlc_llm compile` puts the same into the library, whatever mlc-chat-config.json says.
TASK = {
    "model_task": "embedding",
    "embedding_metadata": {"model_type": "encoder", "pooling_strategy": "cls", "normalize": True},
}


def as_held(model: Model, notes: Notes) -> Model:
    """Return an encoder without its language head, and refuse the modules that MLC lacks."""
    family = model.known_family
    if not any(spelling.head == "none" for spelling in family.spellings(NAME)):
        return model
    differs = "so its embeddings will differ from those of sentence-transformers"
    if modules := modules_of(model):
        if modules.pooling not in ((), ("cls",)):
            ways = " and ".join(modules.pooling)
            text = f"MLC takes the first token's vector, and this model pools by {ways}, {differs}."
            notes.refuse("pooling", text)
        dense = (name.partition("/")[0] for name in modules.tensors)
        if folders := [*dense, *modules.others, *modules.absent]:
            notes.refuse("modules", f"MLC does not run the module in {listed(folders)}, {differs}.")
    if heads.ending_of(family):
        return model
    notes.add("lossy", "Left out the language head, since MLC runs an encoder without one.")
    return heads.with_variant(model, heads.variants(family)[heads.NONE])
