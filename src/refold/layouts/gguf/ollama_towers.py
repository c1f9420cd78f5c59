"""The towers that one of Ollama's GGUFs holds beside its language model."""

from contextlib import suppress
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.catalog import multimodal_of
from refold.catalog.towers import with_towers, wrapper_for
from refold.layouts.gguf.mmproj_reading import as_text_of, read_tower, with_template_file
from refold.layouts.gguf.ollama import OllamaFile
from refold.model.job import Job
from refold.model.mapping.config_map import ConfigMap
from refold.model.model import Model, Wrapper
from refold.model.multimodal import WIDTH
from refold.tokenizers.added_ids import find_ids

OLLAMA = "ollama"


def with_own_towers(model: Model, source: OllamaFile, job: Job) -> Model:
    """Return the model inside its wrapper. Towers that refold cannot name keep Ollama's names."""
    with suppress(RefoldError):
        if not job.options.text_only and (whole := _read_towers(model, source, job)):
            return whole
    wrapper = Wrapper({"model_type": source.variant.wrapper or OLLAMA}, None, (), OLLAMA)
    return replace(model, wrapper=wrapper, extras=model.extras | source.towers)


def _read_towers(model: Model, source: OllamaFile, job: Job) -> Model | None:
    kind = multimodal_of({"model_type": source.variant.wrapper})
    text = as_text_of(kind, model) if kind else None
    if not (kind and text):
        return None
    stated = source.keys | {name: list(tensor.shape) for name, tensor in source.towers.items()}
    left, towers = dict(source.towers), []
    for family in (family for family in kind.towers if family.spellings(OLLAMA)):
        spelling = family.spelling(OLLAMA)
        keys = ConfigMap(spelling.keys, assumes=spelling.assumes)
        config = keys.read(stated, "The GGUF", family.defaults) | {WIDTH: text.facts["hidden_size"]}
        towers.append(read_tower(Model(family, config), OLLAMA, left, job))
    if left:
        return None
    ids = find_ids(text.files, kind.tokens.values())
    outer, files = wrapper_for(towers, kind, with_template_file(text.files), ids)
    return with_towers(replace(text, files=files), towers, kind, outer)
