"""From a GGUF's metadata and tensors to a model."""

import glob
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from refold.basics.errors import RefoldError
from refold.containers.gguf.file import Gguf
from refold.containers.gguf.keys import ARCHITECTURE, from_json
from refold.containers.gguf.values import Metadata, scalar
from refold.layouts.common.constants import stored_constants
from refold.layouts.common.folding import FOLDED, Factors, stored_factors, unfold
from refold.layouts.common.reconcile import CONTEXT, Difference, as_run, find_unmended, with_context
from refold.layouts.common.resolve_config import describe
from refold.layouts.gguf import heads, pooling, rope, scale_tensors
from refold.layouts.gguf.hyperparameters import KEPT, SHORTENED, engine_of, read_config
from refold.layouts.gguf.identifying import stored_architecture
from refold.layouts.gguf.metadata import with_settings
from refold.layouts.gguf.ollama import OllamaFile, find_ollama_file
from refold.layouts.gguf.stored_forms import as_in_table
from refold.model.config import TIED
from refold.model.facts import SPECIAL_TOKENS
from refold.model.job import Job
from refold.model.mapping.assembly import MisfitError, assemble
from refold.model.mapping.widening import with_widened
from refold.model.model import Model, Origin
from refold.model.roles import HEAD
from refold.spellings.gguf.architectures import architecture_of, architectures_of
from refold.storage.blob import Blob
from refold.tokenizers.special_ids import config_ids
from refold.tokenizers.to_files import tokenizer_files


@dataclass(frozen=True)
class GgufOrigin(Origin):
    """The whole file, so that a copy loses nothing."""

    gguf: Gguf | None = None
    files: Mapping[str, Blob] = field(default_factory=dict)  # those made of its tokenizer
    ollama: OllamaFile | None = None  # if Ollama wrote the file, which `gguf` then restates

    @property
    def names(self) -> str:
        return "gguf"


def to_model(gguf: Gguf, job: Job, layout: str = "gguf") -> Model:
    job = job.claiming(glob.escape(key) for key in job.options.set if key in gguf.metadata)
    gguf = replace(gguf, metadata=with_settings(gguf.metadata, job.options))
    ollama = find_ollama_file(gguf)
    if ollama and stored_architecture(ollama.restated.metadata, ollama.restated.tensors):
        gguf = ollama.restated
    else:
        ollama = None
    metadata, stored = gguf.metadata, gguf.tensors
    files = tokenizer_files(metadata, job.notes)
    origin = GgufOrigin(layout, metadata=metadata, gguf=gguf, files=files, ollama=ollama)
    architecture = stored_architecture(metadata, stored) if stored else None
    if architecture is None:
        name = scalar(metadata, ARCHITECTURE)
        if facts := [key for key in job.fact_overrides if not key.endswith("_token_id")]:
            raise RefoldError(
                f"--set {facts[0]}: refold does not know the architecture {name!r:.60}, so give "
                f"the GGUF's own key, as in --set {name!s:.60}.context_length=N."
            )
        known = {} if name is None else {"model_type": str(name)}
        return Model(None, known, extras=dict(stored), files=files, origin=origin)

    divisors = rope.find_divisors(architecture, stored)
    if divisors and not job.reads_values:
        job.notes.add("open", "The rope scaling is worked out from the values of its tensors.")
    stated, untranslated = read_config(architecture, metadata, stored, job)
    model = describe(config_ids(metadata) | stated, job, {TIED: False})
    # These ids are the tokenizer's, and the config that it came with often gave others.
    guessed = model.guessed | (set(SPECIAL_TOKENS) - job.options.set.keys())
    config = dict.fromkeys(SPECIAL_TOKENS) | model.config
    model = replace(model, config=config, guessed=guessed, files=files, origin=origin)
    derived = divisors | stored_constants(architecture.spelling, model, stored, job.reads_values)
    derived |= heads.stored_stand_ins(architecture, stored)
    table = architecture.table_for(stored, model)
    scales = scale_tensors.find_scales(stored, table)
    derived |= scales
    modules = pooling.read_modules(architecture, metadata, stored)
    others = {*derived, *pooling.DENSE[: len(modules.dense) if modules else 0]}
    in_table = as_in_table(architecture, model, gguf, job.reads_values)
    weights = {name: tensor for name, tensor in in_table.items() if name not in others}
    weights = scale_tensors.multiply_weights(weights, scales, job.reads_values)
    model = with_widened(assemble(model, table, [weights], carry=True))
    return replace(
        heads.without_second_label(unfold(model, factors_in_file(metadata, model)), metadata),
        modules=modules,
        buffers=derived | model.buffers,
        untranslated=untranslated,
        origin=replace(origin, stored_head=HEAD in model.tensors),
    )


def as_llama_cpp_runs(gguf: Gguf) -> Model:
    """Return the model that llama.cpp runs, without the facts that only refold reads."""
    metadata = {k: v for k, v in gguf.metadata.items() if k != KEPT and "tokenizer" not in k}
    try:
        return to_model(replace(gguf, metadata=metadata), Job())
    except MisfitError as misfit:
        return misfit.model


def factors_in_file(metadata: Metadata, model: Model) -> Factors:
    """Return the factors by which a file's weights differ from those of its model."""
    name = scalar(metadata, ARCHITECTURE)
    own = next((each for each in architectures_of(model.known_family) if each.name == name), None)
    return stored_factors(own.spelling.assumes, model, from_json(metadata, KEPT)) if own else {}


def find_misread_facts(model: Model) -> list[Difference]:
    """Return where llama.cpp runs a GGUF as another model than refold reads, within its context."""
    assert isinstance(model.origin, GgufOrigin) and model.origin.gguf
    stated = as_llama_cpp_runs(model.origin.gguf)
    if not (stated.family and model.family):
        return []
    engine, meant = engine_of(architecture_of(model), model), model
    kept = from_json(model.origin.gguf.metadata, KEPT)
    if kept.get(SHORTENED):
        meant = with_context(model, stated.facts[CONTEXT])
    run = as_run(meant, stated, engine)
    return [d for d in find_unmended(meant, run, engine) if d.fact not in kept.get(FOLDED, ())]
