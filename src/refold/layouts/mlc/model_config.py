"""The part of mlc-chat-config.json that says which model this is."""

from collections.abc import Iterator
from itertools import chain

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.families.common.mlc import InMlc
from refold.families.dialects import DIALECTS
from refold.layouts.common.resolve_config import require_expressible
from refold.layouts.mlc.model_types import ModelType, model_types, type_named
from refold.model.config import TIED, Config, rope_type
from refold.model.facts import SPECIAL_TOKENS, same_code
from refold.model.job import Job
from refold.model.mapping.table import roles_in
from refold.model.model import Model
from refold.model.parts.positions import WINDOW_FACTS

NAME = "mlc"
CHAT_CONFIG = "mlc-chat-config.json"
# Facts that matter only past the context window. MLC has no fields for them, and ignores this one.
_BEYOND = "beyond_context_window"
_CONTEXT = "max_position_embeddings"
_WINDOWED_CONTEXT = 32768  # that of Mistral's releases, for which MLC stores -1


def read_config(kind: ModelType, chat: Document, where: str) -> tuple[Config, Config]:
    native = chat.get("model_config")
    if not isinstance(native, dict):
        raise RefoldError(f"{where} has no model_config.")
    stated = {key: chat[key] for key in SPECIAL_TOKENS if key in chat}
    context = native.get("context_window_size")
    if type(context) is int and context > 0:
        stated[_CONTEXT] = context
    stated |= {"model_type": kind.family.name} | kind.spelling.config.read(native, where)
    if isinstance(beyond := chat.get(_BEYOND), dict):
        facts = (*WINDOW_FACTS, _CONTEXT, "rope_scaling")
        stated |= {key: beyond[key] for key in facts if key in beyond}
    guesses: Config = {_CONTEXT: _WINDOWED_CONTEXT}
    if kind.spelling.head == "stored":
        stated.pop(TIED, None)
        guesses[TIED] = False
    return stated, guesses


def write_config(model: Model, job: Job) -> tuple[ModelType, Document]:
    """The first of MLC's types that computes this model, and the fields that state it."""
    refusals: list[RefoldError] = []
    for kind in _candidates(model):
        fields = _fields(kind, model)
        try:
            require_expressible(model, *read_config(kind, fields, CHAT_CONFIG), NAME, job.notes)
        except RefoldError as refusal:
            refusals.append(refusal)
            continue
        if refusals:
            text = f"Written as MLC's {kind.name} type, the first that computes this model."
            job.notes.add("info", text)
        if 0 < fields["context_window_size"] < (model.facts[_CONTEXT] or 0):
            job.notes.add(
                "warning",
                f"MLC's {kind.name} has no sliding window, so the context was cut to the "
                f"window's {fields['context_window_size']:,} tokens, where it has no effect.",
            )
        if ignored := _ignored(kind, model):
            job.notes.add(
                "warning",
                f"MLC's {kind.name} ignores {' and '.join(ignored)}, so its logits will differ "
                "from transformers'.",
            )
        return kind, fields
    family = model.known_family.name
    raise refusals[0] if refusals else RefoldError(f"The mlc layout cannot hold a {family} model.")


def _ignored(kind: ModelType, model: Model) -> list[str]:
    """Return the facts that the config stores and the engine does not obey, where that matters."""
    facts = model.facts
    return [
        f"{key}={facts[key]}"
        for key, harmless in kind.spelling.ignores.items()
        if facts[key] not in (None, facts.get(str(harmless)))
    ]


def _candidates(model: Model) -> Iterator[ModelType]:
    """Yield the source's own type, its dialect's, its family's, and then any with its roles."""
    family, origin = model.known_family, model.origin
    stored = (origin.config or {}).get("model_type") if origin.layout == NAME else None
    dialect = DIALECTS.get(origin.layout)
    spellings = (dialect.mlc if dialect else None, family.spelling(InMlc))
    names = (stored, *(spelling.name for spelling in spellings if spelling))
    roles = {key.role for key in model.tensors}
    kinds = model_types() if spellings[1] else ()
    others = (kind.name for kind in kinds if roles_in(kind.table) >= roles)
    tried = set()
    for kind in filter(None, map(type_named, chain(filter(None, names), others))):
        if kind.name not in tried and same_code(kind.family, family):
            tried.add(kind.name)
            yield kind


def _fields(kind: ModelType, model: Model) -> Document:
    facts, native = model.facts, kind.spelling.config.write(model)
    context = facts[_CONTEXT] or kind.family.defaults[_CONTEXT]
    window, beyond = model.maths.get("sliding_window"), {}
    chunk = min(window or context, context, kind.spelling.prefill_chunk)
    if window:
        beyond[_CONTEXT] = context
        if "sliding_window_size" in native:
            context = -1
        else:
            beyond |= {key: facts[key] for key in WINDOW_FACTS if key in facts}
            context = window
    if rope_type(facts["rope_scaling"]) == "dynamic" and context > 0:
        beyond["rope_scaling"] = facts["rope_scaling"]
    sizes = {"context_window_size": context, "prefill_chunk_size": chunk}
    return {
        "model_config": native | sizes | {"tensor_parallel_shards": 1, "max_batch_size": 128},
        "vocab_size": facts["vocab_size"],
        **sizes,
        "sliding_window_size": native.get("sliding_window_size", -1),
        "attention_sink_size": native.get("attention_sink_size", -1),
        "tensor_parallel_shards": 1,
        "pipeline_parallel_stages": 1,
        **({_BEYOND: beyond} if beyond else {}),
    }
