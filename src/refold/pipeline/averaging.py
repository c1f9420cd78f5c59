"""`--average`: the weighted mean of several checkpoints of one model, in any layouts."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from refold.basics.errors import RefoldError, TransientError, listed
from refold.catalog.towers import plain_tower_name
from refold.lora.merge import type_of_sum
from refold.model.adapter import Target
from refold.model.config import TIED
from refold.model.job import Job
from refold.model.layer_names import MTP_COUNTS
from refold.model.model import Model
from refold.model.module_files import modules_of, other_tensors, with_modules
from refold.model.parts.decoder import NORMALIZED_HEAD
from refold.model.roles import EMBED, HEAD, Key
from refold.model.traits import Trait
from refold.pipeline.behaviour.comparison import compare_configs, compare_tokens
from refold.pipeline.mtp import find_mtp_by_name
from refold.pipeline.reading import Detected, Opened, detect, open_source
from refold.pipeline.registry import NAMED_BY_THE_USER
from refold.pipeline.steps import bake_head
from refold.pipeline.weighted import locate_with_weight
from refold.storage.folder import Source
from refold.tensors.codec import F32, FLOATS
from refold.tensors.computed import LateCast, same_values
from refold.tensors.mean import Mean, Term
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensor
from refold.tokenizers.side_files import TOKENIZER

FLAG = "--average"
_LEAST_TOTAL = 1e-3


@dataclass(frozen=True)
class _Member:
    name: str
    weight: float
    model: Model


def average_all(model: Model, name: str, job: Job, read: Callable[[Opened], Model]) -> Model:
    """Return the mean of the source, called `name`, and of the models of `--average`.

    It has the source's config, tokenizer and types. `read` reads the others as it did the source.
    """
    members = [_Member(name, 1.0, model)]
    for location in job.options.average:
        source, weight = locate_with_weight(location, FLAG, headers_only=not job.reads_values)
        members.append(_Member(source.name, weight, _load(source, job, read)))
    if (total := sum(member.weight for member in members)) < _LEAST_TOTAL:
        raise RefoldError(f"{FLAG}: with the source's 1, the weights add up to {total:g}.")
    for other in members[1:]:
        _require_same_names(model, other, text_only=job.options.text_only)
        _refuse_other_behaviour(model, other, job.notes)
    members = _with_same_head(members, job.notes)
    shares = listed((f"{m.weight / total:.3g} of {m.name}" for m in members), 8)
    job.notes.add("info", f"The average is {shares}.")
    others = tuple(member.model.card.identifier for member in members[1:])
    mean = _average_modules(_average_tensors(members, job), members, job)
    return replace(mean, card=replace(mean.card, averaged=others))


def _load(source: Source, job: Job, read: Callable[[Opened], Model]) -> Model:
    job = replace(job, options=replace(job.options, mmproj=None))
    try:
        return read(open_source(_detect(source, job), job))
    except TransientError:
        raise
    except RefoldError as error:
        raise RefoldError(f"{FLAG} {source.name}: cannot be read.\n{error}") from error


def _detect(source: Source, job: Job) -> Detected:
    """Take the layout of `--from` only if it recognises this model too."""
    plain = replace(job, options=replace(job.options, from_=None))
    try:
        found = detect(source, job)
    except TransientError:
        raise
    except RefoldError:
        return detect(source, plain)
    return detect(source, plain) if found.evidence == NAMED_BY_THE_USER else found


def _require_same_names(model: Model, other: _Member, *, text_only: bool) -> None:
    """Tensors that have no roles can be paired only where one layout names and orders them."""
    theirs, where = other.model, f"{FLAG} {other.name}"
    if refusal := model.refusal or theirs.refusal:
        if model.origin.names != theirs.origin.names or bool(model.family) != bool(theirs.family):
            raise RefoldError(f"{where}: {refusal}")
    elif bool(model.family) != bool(theirs.family):
        kinds = [each.config.get("model_type") for each in (theirs, model)]
        raise RefoldError(
            f"{where}: has the model_type {kinds[0]!r:.60}, and the source {kinds[1]!r:.60}. "
            "If a config is missing, give it with --base."
        )
    elif not model.family and model.origin.names != theirs.origin.names:
        raise RefoldError(
            f"{where}: refold does not know this architecture, so all must be in one layout."
        )
    towers = {each.wrapper.layout for each in (model, theirs) if each.wrapper and each.towers}
    if len(towers) > 1 and not text_only:
        raise RefoldError(
            f"{where}: its other towers are stored in another layout than the source's. Convert "
            "it to that first, or give --text-only."
        )


def _refuse_other_behaviour(model: Model, other: _Member, notes: Notes) -> None:
    configs = compare_configs(model, other.model)
    tokens = compare_tokens(model, other.model, config_ids=False)
    for key, ours, theirs in (*configs.differences, *tokens.differences):
        if key in MTP_COUNTS:
            continue
        notes.refuse(
            TOKENIZER if key.startswith("tokenizer.") else key.partition(".")[0],
            f"{FLAG} {other.name}: its {key} is {theirs!r:.60}, and the source's {ours!r:.60}, "
            "which the result would have.",
        )


def _with_same_head(members: Sequence[_Member], notes: Notes) -> list[_Member]:
    """Give all a head of their own if one has, and normalise the heads if only some ask for it."""
    models = [member.model for member in members]
    if len({bool(model.config.get(NORMALIZED_HEAD)) for model in models}) > 1:
        models = [bake_head(model, notes) for model in models]
    if any(HEAD in model.tensors for model in models):
        if HEAD not in models[0].tensors and models[0].geometry.get(HEAD):
            notes.add("warning", "One of the models has a head of its own, so the mean is untied.")
            models[0] = models[0].with_facts(**{TIED: False})
        models = [model.with_head() for model in models]
    return [replace(member, model=model) for member, model in zip(members, models, strict=True)]


def _average_tensors(members: Sequence[_Member], job: Job) -> Model:
    model, text_only = members[0].model, job.options.text_only
    held = [_tensors_of(member.model, model, text_only=text_only) for member in members]
    for member, tensors in zip(members[1:], held[1:], strict=True):
        _require_same_tensors(model, held[0], member, tensors, job.notes)
    means = {
        each: _average(_terms(each, members, held), str(each), job, widened=each in model.widened)
        for each in held[0]
        if all(each in tensors for tensors in held)
    }
    return replace(
        model,
        tensors={key: means.get(key, tensor) for key, tensor in model.tensors.items()},
        extras={name: means.get(name, tensor) for name, tensor in model.extras.items()},
    )


def _terms(
    target: Target, members: Sequence[_Member], held: Sequence[Mapping[Any, Tensor]]
) -> list[Term]:
    return [Term(t[target], m.weight, m.name) for m, t in zip(members, held, strict=True)]


def _tensors_of(model: Model, like: Model, *, text_only: bool) -> dict[Target, Tensor]:
    """Return what is to be averaged. Towers take the names that `like` has for them."""
    names, towers = {plain_tower_name(name): name for name in like.towers}, model.towers
    tensors: dict[Target, Tensor] = dict([*model.tensors.items()])
    for name, tensor in model.extras.items():
        if name not in towers or (name in like.extras and not text_only):
            tensors[name] = tensor
        elif not text_only:
            tensors[names.get(plain_tower_name(name), name)] = tensor
    return tensors


def _require_same_tensors(
    model: Model,
    ours: Mapping[Target, Tensor],
    other: _Member,
    theirs: Mapping[Target, Tensor],
    notes: Notes,
) -> None:
    """Require the same tensors in the same shapes, but for those that change no logit."""
    where = f"{FLAG} {other.name}"
    for target, tensor in ours.items():
        if target in theirs and theirs[target].shape != tensor.shape:
            shapes = f"{list(theirs[target].shape)}, and the source's {list(tensor.shape)}"
            remedy = " To pad or trim all to one size, give --set vocab_size=N."
            in_tokens = target in (EMBED, HEAD) and theirs[target].cols == tensor.cols
            raise RefoldError(f"{where}: {target} is {shapes}.{remedy * in_tokens}")
    lacking, more = [t for t in ours if t not in theirs], [t for t in theirs if t not in ours]
    for what, owner, alone in (("lacks", model, lacking), ("also has", other.model, more)):
        if needed := _without_auxiliaries(owner, alone):
            remedy = " For the language models alone, give --text-only." * bool(owner.towers)
            raise RefoldError(f"{where}: unlike the source, it {what} {listed(needed)}.{remedy}")
    for target in lacking:
        text = "Not averaged, since they change no logit and not every model has them"
        notes.add("warning", text, str(target))


def _without_auxiliaries(model: Model, targets: Collection[Target]) -> list[Target]:
    drafting = set(find_mtp_by_name(model)) if model.family and targets else ()
    return [
        target
        for target in targets
        if target not in drafting
        and not (isinstance(target, Key) and model.traits(target) & (Trait.MTP | Trait.AUXILIARY))
    ]


def _average(terms: Sequence[Term], name: str, job: Job, *, widened: bool = False) -> Tensor:
    """Return the mean of one tensor. A `widened` one stays in F32 for a copy of its format."""
    first, options = terms[0].tensor, job.options
    if all(term.tensor is first for term in terms):  # a frozen one, which `--base` supplied
        return first
    if not all(term.tensor.codec in FLOATS or term.tensor.codec.quantized for term in terms):
        if job.reads_values and not all(same_values(first, term.tensor) for term in terms):
            text = f"{FLAG}: these hold no weights and differ, so the source's would be kept"
            job.notes.refuse("indices", text, name)
        return first
    codec = type_of_sum(first.codec, options)
    is_late = codec.dtype.itemsize == 2 and (widened or (options.quantizes and not options.dtype))
    if is_late:
        job.notes.add("lossy", "Averaged in float32 and rounded only to the output's type", name)
        return LateCast(Mean(terms, F32, name), codec, name)
    job.notes.add("lossy", f"Averaged in float32 and rounded to {codec.name}", name)
    return Mean(terms, codec, name)


def _average_modules(model: Model, members: Sequence[_Member], job: Job) -> Model:
    """Return an embedder with the mean of the Dense modules that follow it."""
    own = modules_of(members[0].model)
    if own is None or not job.reads_values:
        return model
    held = [
        modules.tensors | other_tensors(member.model, modules) if modules else {}
        for member in members
        for modules in [modules_of(member.model)]
    ]
    shapes = [{name: tensor.shape for name, tensor in tensors.items()} for tensors in held]
    alike = all(each == shapes[0] for each in shapes)
    if alike and all(same_values(t, each[n]) for n, t in held[0].items() for each in held):
        return model
    if not alike or own.others:
        text = "the models' sentence-transformers modules differ, and the source's would be kept"
        job.notes.refuse("modules", f"{FLAG}: {text}.")
        return model
    dense = (_average(_terms(name, members, held), name, job) for name in own.tensors)
    return with_modules(model, replace(own, dense=tuple(dense)))
