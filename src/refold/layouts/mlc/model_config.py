"""The part of mlc-chat-config.json that says which model this is."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.layouts.common.folding import Factors
from refold.layouts.common.reconcile import (
    BEYOND,
    CONTEXT,
    Engine,
    Reconciled,
    reconcile,
    restore_facts,
)
from refold.layouts.common.resolve_config import describe_stated
from refold.layouts.mlc.model_types import ModelType, model_types, type_named
from refold.model.config import TIED, Config
from refold.model.facts import SPECIAL_TOKENS, same_code
from refold.model.model import Model
from refold.model.parts.positions import WINDOW_FACTS
from refold.model.rows import roles_in
from refold.spellings.dialects import DIALECTS
from refold.spellings.mlc import PREFILL_CHUNK
from refold.tensors.notes import Notes

NAME = "mlc"
CHAT_CONFIG = "mlc-chat-config.json"
_WINDOW, _SINKS = "sliding_window_size", "attention_sink_size"
_LONGEST_CHUNK = 8192
_WINDOWED_CONTEXT = 32768  # that of Mistral's releases, for which MLC stores -1


def read_config(kind: ModelType, chat: Document, where: str) -> tuple[Config, Config]:
    native = chat.get("model_config")
    if not isinstance(native, dict):
        raise RefoldError(f"{where} has no model_config.")
    stated = {key: chat[key] for key in SPECIAL_TOKENS if key in chat}
    context = native.get("context_window_size")
    if type(context) is int and context > 0:
        stated[CONTEXT] = context
    stated |= {"model_type": kind.family.name} | kind.config.read(native, where)
    stated = restore_facts(stated, chat.get(BEYOND), kind.family)
    guesses: Config = {CONTEXT: _WINDOWED_CONTEXT}
    if kind.spelling.head == "none":
        stated["architectures"] = [kind.family.architecture]
    if kind.spelling.head == "stored":
        stated.pop(TIED, None)
        guesses[TIED] = False
    return stated, guesses


def write_config(model: Model, notes: Notes) -> tuple[ModelType, Document, Factors]:
    """Return the first of MLC's types that computes a model, its fields, and any factors."""
    own = ModelType(model.known_family.spelling(NAME), model.known_family)
    kinds = list(_candidates(model)) or [own]
    kind = next((each for each in kinds if _computes(each, model)), kinds[0])
    if kind is not kinds[0]:
        notes.add("info", f"Written as MLC's {kind.name} type, the first that computes this model.")
    result = _reconcile(kind, model, notes)
    return kind, _fields(kind, model, result.model.facts[CONTEXT], result.kept), result.factors


def _computes(kind: ModelType, model: Model) -> bool:
    trial = Notes()
    with suppress(RefoldError):
        _reconcile(kind, model, trial)
        return not trial.names("refused")
    return False


def _reconcile(kind: ModelType, model: Model, notes: Notes) -> Reconciled:
    def read_back(each: Model) -> Model:
        fields = _fields(kind, model, each.facts[CONTEXT], {})
        return describe_stated(*read_config(kind, fields, CHAT_CONFIG)).with_facts(
            **{CONTEXT: each.facts[CONTEXT]}
        )

    assumes = dict(kind.spelling.assumes)
    if model.origin.layout == NAME and (model.origin.config or {}).get(_WINDOW, -1) > 0:
        assumes.pop("sliding_window", None)  # a copy runs as its source does
    return reconcile(model, Engine(f"MLC's {kind.name} type", NAME, assumes), read_back, notes)


def _candidates(model: Model) -> Iterator[ModelType]:
    """Yield the source's own type, its dialect's, its family's, and then any with its roles."""
    family, origin = model.known_family, model.origin
    stored = (origin.config or {}).get("model_type") if origin.layout == NAME else None
    dialect = DIALECTS.get(origin.layout)
    spellings = (dialect.mlc if dialect else None, family.spelling(NAME))
    names = (stored, *(spelling.name for spelling in spellings if spelling))
    roles = {key.role for key in model.tensors}
    others = (kind.name for kind in model_types() if roles_in(kind.table) >= roles)
    tried = set()
    for kind in filter(None, map(type_named, chain(filter(None, names), others))):
        if kind.name not in tried and same_code(kind.family, family):
            tried.add(kind.name)
            yield kind


def _fields(kind: ModelType, model: Model, context: int | None, kept: Config) -> Document:
    facts, native, beyond = model.facts, kind.config.write(model), dict(kept)
    context = context or kind.family.defaults[CONTEXT]
    window, stated = model.maths.get("sliding_window"), model.known_family.defaults
    chunk = min(window or context, context, native.get(PREFILL_CHUNK, _LONGEST_CHUNK))
    rolls = native.get(_SINKS, 0) > 0  # its cache drops old tokens from every layer
    if window and window < context and rolls:
        beyond[CONTEXT], context = context, -1
    elif window:
        native |= {_WINDOW: -1} if rolls else {}
        beyond |= {key: facts[key] for key in WINDOW_FACTS if key in stated and kept}
    sizes = {"context_window_size": context, "prefill_chunk_size": chunk}
    return {
        "model_config": native | sizes | {"tensor_parallel_shards": 1, "max_batch_size": 128},
        "vocab_size": facts["vocab_size"],
        **sizes,
        _WINDOW: native.get(_WINDOW, -1),
        _SINKS: native.get(_SINKS, -1),
        "tensor_parallel_shards": 1,
        "pipeline_parallel_stages": 1,
        **({BEYOND: beyond} if beyond else {}),
    }
