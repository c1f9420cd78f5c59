"""`gguf`: one file, or a numbered set, that holds weights, config and tokenizer."""

import re
from collections.abc import Collection
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.basics.sizes import SIZE_IN_NAMES
from refold.containers.gguf.file import MMPROJ, PART_NAME, SUFFIX
from refold.containers.gguf.keys import ARCHITECTURE, TYPE
from refold.containers.gguf.parts import write_gguf
from refold.containers.gguf.reader import find_gguf, open_gguf
from refold.containers.gguf.values import scalar
from refold.containers.output import OutputFile
from refold.containers.shards import WEIGHT_SUFFIXES
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.gguf.heads import as_held
from refold.layouts.gguf.metadata import SETTINGS
from refold.layouts.gguf.ollama import OllamaFile, in_ollamas_form
from refold.layouts.gguf.reading import GgufOrigin, to_model
from refold.layouts.gguf.writing import weights_and_config, with_tokenizer
from refold.model.cache import IN_LLAMA_CPP, Cache, find_cache
from refold.model.family import Family
from refold.model.job import Job
from refold.model.model import Model
from refold.model.rows import roles_in
from refold.model.spelling import Spelling
from refold.quantize import presets
from refold.spellings.gguf.architectures import architectures_of
from refold.storage.folder import Source
from refold.storage.locate import locate
from refold.tensors.codec import Scalar
from refold.tensors.tensor import Tensors

# A name in which a preset or a size took the place of `{quant}`.
_LABELS = "|".join([*map(str.upper, sorted(presets.QUANTS, key=len, reverse=True)), SIZE_IN_NAMES])
_LABELLED = re.compile(rf"(.*?[-._])(?:{_LABELS})([-.](?:.*\.)?gguf)")


class GgufLayout(Layout[Model]):
    name = "gguf"
    summary = "llama.cpp's file: weights, config and tokenizer together"
    flags = ("max_shard_size", "imatrix", "fit")
    quants = presets.QUANTS
    fit_candidates = staticmethod(presets.fit_candidates)
    as_held = staticmethod(as_held)
    settings = SETTINGS
    holds_towers = True
    library = "gguf"

    def holds(self, family: Family) -> bool:
        return bool(architectures_of(family))

    def spellings(self, family: Family) -> list[Spelling]:
        return [
            replace(each.spelling, name=each.name, rows=each.table, keys=each.config.keys)
            for each in architectures_of(family)
        ]

    def find_cache(self, model: Model, dtype: Scalar | None = None) -> Cache | None:
        kinds = architectures_of(model.family) if model.family else ()
        suited = (replace(each.spelling, rows=each.table) for each in kinds if each.suits(model))
        return find_cache(model, next(suited, None), IN_LLAMA_CPP)

    def quant_in_names(self, quant: str) -> str:
        return quant.upper()

    def auxiliary_roles(self, family: Family) -> Collection[str]:
        return {role for each in architectures_of(family) for role in roles_in(each.table)}

    def why_no_mtp(self, model: Model) -> str:
        suited = (each for each in architectures_of(model.known_family) if each.suits(model))
        return next((each.spelling.mtp_if_asked for each in suited), "")

    def detect(self, source: Source) -> str | None:
        # A GGUF often lies beside the weights that it was made from.
        beside = not source.file and any(n.endswith(WEIGHT_SUFFIXES) for n in source.folder.names())
        if beside or not find_gguf(source):
            return None
        metadata = source.once(open_gguf).metadata
        if scalar(metadata, TYPE) == "adapter":
            return None
        return f"it is a GGUF with the architecture {scalar(metadata, ARCHITECTURE)!r:.60}"

    def open(self, source: Source, job: Job) -> Checkpoint:
        gguf = source.once(open_gguf)
        return Checkpoint(source, [gguf.tensors], details=gguf)

    def read(self, checkpoint: Checkpoint, job: Job) -> Model:
        model = to_model(checkpoint.details, job)
        if (ollama := _ollama_file(model)) and ollama.towers:
            from refold.layouts.gguf.ollama_towers import with_own_towers

            return with_own_towers(model, ollama, job)
        found = _towers_file(checkpoint.source, job)
        if found is None:
            return model
        from refold.layouts.gguf.mmproj_reading import with_towers_from

        return with_towers_from(found, model, job)

    def joined(self, checkpoint: Checkpoint, job: Job) -> Tensors:
        """Return the tensors of both files, whose names differ."""
        towers = _towers_file(checkpoint.source, job)
        return checkpoint.ranks[0] | (open_gguf(towers).tensors if towers else {})

    def describe(self, source: Source, job: Job) -> Model:
        """Part of the config is a few hundred bytes of rope tensors."""
        return super().describe(source, replace(job, reads_values=True))

    def write(self, content: Model, job: Job) -> Draft:
        text, towers = content, None
        names_file = job.output_name.lower().endswith(SUFFIX)
        alone = names_file and job.output_name.startswith(MMPROJ) and bool(content.family)
        copied = None if _changes_model(job) or alone else _ollama_file(content)
        draft = Draft([], list, in_folder=not names_file, content=content)
        if copied:
            extras = {name: content.extras[name] for name in content.strays} | copied.towers
            text = replace(content, wrapper=None, extras=extras, strays=tuple(extras))
        elif content.towers and content.family:
            from refold.layouts.gguf import halves
            from refold.layouts.gguf.mmproj import language_model, write_towers

            if alone:
                return halves.draft_towers(content, job)
            if job.towers_apart and names_file:
                text, draft = halves.leave_towers_out(content, job)
            else:
                draft.content, towers = write_towers(content, job)
                text = language_model(draft.content)
        elif alone:
            raise RefoldError(
                f"{job.output_name}: is named as an mmproj file, and the model has no towers for "
                "one. Choose another name."
            )
        gguf = weights_and_config(text, job)
        gguf = in_ollamas_form(gguf, copied) if copied else gguf

        def files() -> list[OutputFile]:
            name, limit = (
                job.output_name if names_file else f"model{SUFFIX}",
                job.options.max_shard_size,
            )
            own = write_gguf(name, with_tokenizer(gguf, text, job), limit)
            for file in (file for file in own if limit and file.size > limit):
                cause = "since neither a tensor nor the tokenizer can be split"
                job.notes.add("warning", f"Larger than --max-shard-size, {cause}", file.name)
            return [*own, *(write_gguf(_towers_name(name), towers) if towers else ())]

        tensors = gguf.tensors | (towers.tensors if towers else {})
        return replace(draft, ranks=[tensors], files=files)


def _ollama_file(model: Model) -> OllamaFile | None:
    return model.origin.ollama if isinstance(model.origin, GgufOrigin) else None


def _changes_model(job: Job) -> bool:
    options = job.options
    edits = (options.text_only, options.lora, options.layers, options.average, job.fact_overrides)
    return any(edits)


def _towers_file(source: Source, job: Job) -> Source | None:
    """Return `--mmproj`, or else the source's own file beside it, or else that of its set."""
    if job.options.text_only:
        return None
    if job.options.mmproj:
        return locate(job.options.mmproj, headers_only=not job.reads_values)
    names = [_towers_name(name) for name in find_gguf(source)[:1]]
    if labelled := names and _LABELLED.fullmatch(names[0]):
        names += [f"{labelled[1]}{kind}{labelled[2]}" for kind in ("F32", "BF16", "F16", "Q8_0")]
    return next((Source(source.folder, name) for name in names if source.folder.has(name)), None)


def _towers_name(name: str) -> str:
    return MMPROJ + PART_NAME.sub(rf"\1{SUFFIX}", name)


LAYOUT = GgufLayout()
