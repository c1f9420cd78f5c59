"""From a GGUF's metadata and tensors to a model."""

from dataclasses import replace

from refold.containers.gguf.file import Gguf
from refold.containers.gguf.keys import ARCHITECTURE
from refold.containers.gguf.values import scalar
from refold.job import Job
from refold.layouts.common.resolve_config import describe
from refold.layouts.gguf import rope
from refold.layouts.gguf.hyperparameters import read_config, stored_architecture
from refold.layouts.gguf.metadata import with_settings
from refold.lazy.codec import F32
from refold.mapping.assembly import assemble
from refold.mapping.slots import slots
from refold.model.config import TIED
from refold.model.facts import SPECIAL_TOKENS
from refold.model.model import Model, Origin
from refold.model.roles import BIAS, HEAD, NORM_ROLES, Key
from refold.tokenizers.special_ids import config_ids
from refold.tokenizers.to_files import tokenizer_files


def to_model(gguf: Gguf, job: Job) -> Model:
    """Its origin's details are the GGUF, so that a copy loses nothing."""
    gguf = replace(gguf, metadata=with_settings(gguf.metadata, job))
    metadata, stored = gguf.metadata, gguf.tensors
    files, origin = tokenizer_files(metadata, job.notes), Origin("gguf", details=gguf)
    architecture = stored_architecture(metadata) if stored else None
    if architecture is None:
        name = scalar(metadata, ARCHITECTURE)
        config = {} if name is None else {"model_type": str(name)}
        return Model(None, config, extras=dict(stored), files=files, origin=origin)

    divisors = {name: stored[name] for name in rope.TENSORS if name in stored}
    if divisors and not job.reads_values:
        job.notes.add("open", "The rope scaling is worked out from the values of its tensors.")
    stated = read_config(architecture, metadata, stored, job) | config_ids(metadata)
    model = describe(stated, job, {TIED: False})
    # These ids are the tokenizer's, and the config that it came with often gave others.
    guessed = model.guessed | (set(SPECIAL_TOKENS) - job.options.set.keys())
    model = replace(model, config=dict.fromkeys(SPECIAL_TOKENS) | model.config, guessed=guessed)
    table = architecture.table_for(stored, model)
    found = slots(table, {*model.implied_keys(), HEAD}, model.geometry, model.layers)
    known = {slot.name for slot in found} | divisors.keys()
    extras = {name: tensor for name, tensor in stored.items() if name not in known}
    model = assemble(model, table, [{s.name: stored[s.name] for s in found if s.name in stored}])
    widened = {key for key, t in model.tensors.items() if t.codec == F32 and _always_f32(key)}
    return replace(
        model,
        extras=extras,
        buffers=divisors,
        widened=frozenset(widened),
        files=files,
        origin=origin,
    )


def _always_f32(key: Key) -> bool:
    return key.part == BIAS or key.role in NORM_ROLES or key.role in ("router", "sinks")
