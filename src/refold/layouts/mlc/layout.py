"""`mlc`: the weight folder that MLC LLM and WebLLM load."""

from dataclasses import replace
from fnmatch import fnmatchcase

from refold.basics.errors import RefoldError, listed
from refold.containers.documents import Document, json_file, read_json
from refold.containers.mlc_cache import INDEXES, SHARD, altered_shards, read_cache, write_cache
from refold.containers.output import OutputFile
from refold.layouts.common.folding import fold, stored_factors, unfold
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.common.reconcile import BEYOND
from refold.layouts.common.resolve_config import describe
from refold.layouts.mlc import embedders, generation
from refold.layouts.mlc.model_config import CHAT_CONFIG, NAME, read_config, write_config
from refold.layouts.mlc.model_types import ModelType, model_types, type_named
from refold.layouts.mlc.schemes import SCHEMES, Scheme
from refold.model.facts import same_code
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.assembly import assemble, disassemble, require_roles_only
from refold.model.mapping.slots import Slot, slots
from refold.model.model import Model, Origin
from refold.model.spelling import Spelling
from refold.quantize.policy import TypePolicy
from refold.storage.folder import Source
from refold.tensors.codec import BF16
from refold.tensors.notes import Notes
from refold.tensors.packed import size_in_bytes
from refold.tokenizers.side_files import carried_files, side_files

_OWN_FILES = (CHAT_CONFIG, "tensor-cache*.json", "ndarray-cache*.json")
_SHARDS = SHARD.format("*")


class Mlc(Layout[Model]):
    name = NAME
    summary = "the weight folder of MLC LLM and WebLLM"
    flags = ("max_shard_size",)
    companion_files = INDEXES
    quants = tuple(SCHEMES)
    settings = generation.SETTINGS

    def holds(self, family: Family) -> bool:
        return bool(family.spellings(NAME))

    def spellings(self, family: Family) -> list[Spelling]:
        return [replace(s, rows=ModelType(s, family).table) for s in family.spellings(NAME)]

    def as_held(self, model: Model, notes: Notes) -> Model:
        return embedders.as_held(model, notes)

    def detect(self, source: Source) -> str | None:
        named = source.file
        if named and named not in (CHAT_CONFIG, *INDEXES) and not fnmatchcase(named, _SHARDS):
            return None
        found = next(filter(source.folder.has, (*INDEXES, CHAT_CONFIG)), None)
        return found and f"it has {found}"

    def open(self, source: Source, job: Job) -> Checkpoint:
        return Checkpoint(source, [read_cache(source.folder, _index(source))], _chat_config(source))

    def checksum_problems(self, checkpoint: Checkpoint, threads: int) -> list[str]:
        altered = altered_shards(checkpoint.source.folder, _index(checkpoint.source), threads)
        return [f"Not the MD5 sum that the index states: {listed(altered)}."] if altered else []

    def describe(self, source: Source, job: Job) -> Model:
        chat = _chat_config(source)
        model = Model(None, {})
        if chat is None and job.base and job.base.described:
            model = describe({}, job, {"tie_word_embeddings": False})
        elif chat is not None and (kind := type_named(chat.get("model_type"))):
            stated, guesses = read_config(kind, chat, f"{source.folder.name}/{CHAT_CONFIG}")
            if scheme := SCHEMES.get(str(chat.get("quantization"))):
                stated["torch_dtype"] = scheme.dtype.dtype.name
            model = describe(stated, job, guesses, complete=True)
        elif chat is not None:
            model = Model(None, {"model_type": f"{chat.get('model_type')} in MLC's names"})
        files = side_files(source, own=_OWN_FILES)
        return replace(model, files=files, origin=Origin(NAME, chat))

    def read(self, checkpoint: Checkpoint, job: Job) -> Model:
        model, chat = self.describe(checkpoint.source, job), checkpoint.config
        [stored] = checkpoint.ranks
        if model.family is None:
            return replace(model, extras=stored)
        kind = type_named(chat.get("model_type")) if chat else None
        if chat is None or kind is None:
            kind = max(
                model_types(),
                key=lambda kind: (
                    same_code(kind.family, model.known_family),
                    sum(slot.name in stored for slot in _slots(kind, model)),
                ),
            )
            return assemble(model, kind.table, [stored])
        scheme = SCHEMES.get(str(chat.get("quantization")))
        if scheme is None:
            raise RefoldError(
                f"{checkpoint.source.name}: refold does not know MLC's quantization "
                f"{chat.get('quantization')!r:.60}. It reads {listed(SCHEMES, len(SCHEMES))}."
            )
        model = assemble(model, kind.table, [scheme.unpack(stored, _slots(kind, model))])
        kept = chat[BEYOND] if isinstance(chat.get(BEYOND), dict) else {}
        return unfold(model, stored_factors(kind.spelling.assumes, model, kept))

    def write(self, content: Model, job: Job) -> Draft:
        require_roles_only(content, NAME)
        scheme = _scheme(content, job)
        kind, model_fields, factors = write_config(content, job.notes)
        model = content.with_head() if kind.spelling.head == "stored" else content
        [entries] = disassemble(fold(model, factors), kind.table, NAME)
        tensors = scheme.pack(entries, TypePolicy(model, job, NAME), kind.spelling.types)

        def files() -> list[OutputFile]:
            identity = {"version": "0.1.0", "model_type": kind.name, "quantization": scheme.name}
            chat = identity | model_fields | generation.generation_fields(model, job)
            chat |= embedders.TASK if kind.spelling.head == "none" else {}
            size = float(sum(map(size_in_bytes, tensors.values())))
            bits = 8 * size / model.parameters
            metadata = {"ParamSize": len(tensors), "ParamBytes": size, "BitsPerParam": bits}
            cache = write_cache(tensors, metadata, job.options.max_shard_size)
            return [*cache, json_file(CHAT_CONFIG, chat), *carried_files(model, NAME, job)]

        return Draft([tensors], files)


def _index(source: Source) -> str:
    if source.file and source.file in INDEXES:
        return source.file
    return next(filter(source.folder.has, INDEXES), INDEXES[0])


def _chat_config(source: Source) -> Document | None:
    return read_json(source.folder.open(CHAT_CONFIG)) if source.folder.has(CHAT_CONFIG) else None


def _slots(kind: ModelType, model: Model) -> list[Slot]:
    return slots(kind.table, model.possible_keys(), model.geometry, model.layers)


def _scheme(model: Model, job: Job) -> Scheme:
    """Return the scheme of `--quant`, or of an MLC source, or else of the float type."""
    options = job.options
    if job.precision:
        raise RefoldError("MLC compiles a model for one scheme, so give --quant, not --precision.")
    if options.quant:
        scheme = SCHEMES[options.quant]
        if options.dtype not in (None, scheme.dtype):
            raise RefoldError(
                f"--quant {scheme.name} keeps its floats in {scheme.dtype.name}. Leave out --dtype."
            )
        return scheme
    quantized = model.main_codec.quantized
    stored = (
        (model.origin.config or {}).get("quantization") if model.origin.layout == NAME else None
    )
    if stored and not options.dtype and not (quantized and options.changes_weights):
        return SCHEMES[stored]
    dtype = options.dtype or (BF16 if quantized else model.dtype)
    return SCHEMES.get(f"q0{dtype.name.lower()}", SCHEMES["q0f32"])


LAYOUT = Mlc()
