"""The heads that llama.cpp runs, where they are not the model's own."""

import re
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.containers.gguf.file import Gguf
from refold.containers.gguf.values import Metadata, scalar
from refold.layouts.gguf.pooling import with_held_modules
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.parts.heads import LABELS, SCORE, label_names
from refold.model.roles import EMBED, HEAD
from refold.model.traits import Trait
from refold.spellings import heads
from refold.spellings.gguf.architectures import Architecture, architecture_of, architectures_of
from refold.storage.blob import Blob
from refold.tensors import ops
from refold.tensors.leaves import Zeros
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors
from refold.tokenizers.from_files import read_files, refusing_damage

SCORES = "cls.output.weight"
ONE_LABEL = "refold.one_label"  # the second row of the scores is not the model's
_STAND_INS = ("output.weight", "output.bias")
_TEMPLATE_FILE = "additional_chat_templates/rerank.jinja"
_CARD_LENGTH = 2**16


def with_held_head(model: Model, notes: Notes) -> Model:
    """Return the model with the head that llama.cpp runs it with."""
    family = model.known_family
    if not architectures_of(family):
        return model
    spelling = architecture_of(model).spelling
    if spelling.head == "none" and heads.ending_of(family) is None:
        kind = f"llama.cpp's {architecture_of(model).name} architecture"
        notes.add("lossy", f"Left out the language head, which {kind} does not hold.")
        return heads.with_variant(model, heads.variants(family)[heads.NONE])
    question = spelling.classifier and spelling.classifier.question
    if not question or not _is_titled(model, question.title):
        return model
    if heads.ending_of(family) is None:
        model = _as_classifier(model, question.answers, notes)
    template = Blob.holding(question.template.encode(), _TEMPLATE_FILE)
    return replace(model, files={_TEMPLATE_FILE: template} | model.files)


def as_held(model: Model, notes: Notes) -> Model:
    """Return the model with the head and the modules that a GGUF has. A copy keeps its own."""
    if model.origin.metadata or not architectures_of(model.known_family):
        return model
    return with_held_modules(with_held_head(model, notes), notes)


def _is_titled(model: Model, title: str) -> bool:
    """Return whether a model is called so. No config says that a language model is a reranker."""
    card = model.files.get("README.md")
    text = card.head(_CARD_LENGTH).decode(errors="replace") if card else ""
    headings = re.findall(r"^# (.*)", text, re.MULTILINE)[:1]
    names = (*headings, model.card.identifier, str(model.config.get("_name_or_path")))
    return any(title.lower() in name.lower() for name in names)


def _as_classifier(model: Model, answers: tuple[str, ...], notes: Notes) -> Model:
    """Return the classifier that has the rows of the language head for these tokens."""
    with refusing_damage():
        tokenizer = read_files(model.files, model.config, model.facts["vocab_size"], Notes(), None)
    tokens, words = tokenizer.tokens if tokenizer else [], " and ".join(map(repr, answers))
    if not set(answers) <= set(tokens):
        raise RefoldError(
            f"This is a reranker, which scores by the tokens {words}, and the source has no "
            "tokenizer with them. Give one with --base."
        )
    ids = [tokens.index(answer) for answer in answers]
    head = model.with_head().tensors[HEAD]
    rows = ops.concat([ops.take(head, 0, range(number, number + 1)) for number in ids], 0)
    text = f"This is a reranker, so it became a classifier with its head's rows for {words}."
    notes.add("lossy" if HEAD in model.tensors else "info", text)
    model = heads.with_variant(
        model, heads.variants(model.known_family)[heads.SEQUENCE], [*answers]
    )
    return replace(model, tensors=model.tensors | {SCORE: rows})


def needs_second_label(model: Model) -> bool:
    """Return whether a lone score needs a row of zeros, so that a softmax gives its sigmoid."""
    ranking = architecture_of(model).spelling.classifier if SCORE in model.tensors else None
    return bool(ranking and ranking.softmax) and model.facts[LABELS] == 1


def with_second_label(model: Model, source: Gguf | None) -> Model:
    """Add that row. A copy takes it from the stored scores, which may be quantized."""
    stored = source.tensors[SCORES] if source and has_second_label(model, source.metadata) else None
    score, [name] = model.tensors[SCORE], label_names(model.facts)
    if stored and stored.codec == score.codec and stored.rows == 2:
        both = ops.concat([score, ops.take(stored, 0, range(1, 2))], 0)
    else:
        both = ops.pad(score, 0, 2)
    model = heads.with_variant(model, model.known_family, [name, f"not {name}"])
    return replace(model, tensors=model.tensors | {SCORE: both})


def has_second_label(model: Model, metadata: Metadata) -> bool:
    return SCORE in model.tensors and bool(scalar(metadata, ONE_LABEL))


def without_second_label(model: Model, metadata: Metadata) -> Model:
    if not has_second_label(model, metadata):
        return model
    score = ops.take(model.tensors[SCORE], 0, range(1))
    model = heads.with_variant(model, model.known_family, label_names(model.facts)[:1])
    return replace(model, tensors=model.tensors | {SCORE: score})


def stand_in_head(model: Model, architecture: Architecture) -> list[Entry]:
    """Return a head for a model that has none, where llama.cpp loads no file without one."""
    if not _needs_stand_in(architecture):
        return []
    embedding, plain = model.tensors[EMBED], heads.variant(architecture.family, None)
    entries = [Entry(_STAND_INS[0], embedding, (), Trait.HEAD)]
    if plain and HEAD.role in plain.required_biases:
        entries.append(Entry(_STAND_INS[1], Zeros((embedding.rows,), model.dtype)))
    return entries


def stored_stand_ins(architecture: Architecture, tensors: Tensors) -> Tensors:
    names = _STAND_INS if _needs_stand_in(architecture) else ()
    return {name: tensors[name] for name in names if name in tensors}


def _needs_stand_in(architecture: Architecture) -> bool:
    return architecture.spelling.head == "stored" and HEAD.role not in architecture.family.roles
